"""Quotes and collateral for the broker's own enclave. In simulation this plays the processor."""

from datetime import UTC, datetime
from pathlib import Path

from strongroom_attestation.dcap.collateral import Collateral, Piece, names_claimed_by
from strongroom_attestation.dcap.collateral_files import collateral_for
from strongroom_host.broker.app.installation import collateral_source
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.sealed import SIMULATION
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.launcher.collateral_cache import CollateralCache
from strongroom_host.worker.enclave import simulated_report
from strongroom_proto.errors import Code, StrongroomError

COLLATERAL = "collateral.json"


class Hardware:
    def __init__(self, folder: Path, settings: Settings, simulated: bool) -> None:
        self._folder, self.source = folder, collateral_source(folder, settings)
        self.simulation = Simulation.read((folder / SIMULATION).read_bytes()) if simulated else None
        self._cache = CollateralCache(folder, self.source) if self.source else None

    def simulated_quote(self, mrenclave: bytes, sigstruct: bytes, report_data: bytes) -> bytes:
        if not self.simulation:
            raise StrongroomError(Code.UNSUPPORTED, "This broker is not simulated.")
        processor = self.simulation.processor("launcher", datetime.now(UTC))
        return processor.quote(simulated_report(mrenclave, sigstruct, report_data))

    def collateral_for(self, quote: bytes) -> Collateral:
        """Stewards verify it."""
        now = datetime.now(UTC)
        if self.simulation:
            return self.simulation.vendor(now).collateral(now)
        if self._cache:
            return Collateral.of(self._cache.usable(names_claimed_by(quote)))
        if not (self._folder / COLLATERAL).exists():
            message = "The launcher has no collateral for the broker's own machine."
            hint = f"Set `collateral_source`, or put {COLLATERAL} in the broker's folder."
            raise StrongroomError(Code.COLLATERAL_UNAVAILABLE, message, hint)
        return collateral_for({COLLATERAL: (self._folder / COLLATERAL).read_bytes()}, quote)

    def piece(self, name: str) -> Piece:
        """For the broker itself, which has its own last copy and can wait for a newer one."""
        if not self._cache:
            raise StrongroomError(Code.COLLATERAL_UNAVAILABLE, "No `collateral_source` is set.")
        return self._cache.latest(name)
