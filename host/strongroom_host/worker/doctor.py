"""Whether this machine can run enclaves, and what to do where it cannot."""

import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import hashes

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.appraisal import Expectations, appraise
from strongroom_attestation.dcap.collateral_files import Files, collateral_for
from strongroom_attestation.dcap.verify import platform_of, verify_quote
from strongroom_attestation.measurement import require_known
from strongroom_attestation.simulation.vendor import Signer, Vendor
from strongroom_host.gramine import INSTALL, find_gramine
from strongroom_host.image.base import FORMAT
from strongroom_host.image.build import build
from strongroom_host.image.project import Limits
from strongroom_host.image.store import Store
from strongroom_host.jail import cgroup, landlock, memory, walls
from strongroom_host.worker import backends
from strongroom_host.worker.enclave import Enclave
from strongroom_host.worker.images import Images
from strongroom_manifests.memory import sizes
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import new_key
from strongroom_proto.text import format_size
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_wire import handshake
from strongroom_wire.frames import Kind

_AGENT = {
    "pyproject.toml": b'[project]\nname = "doctor"\n[tool.strongroom]\nentrypoint = "agent:main"\n',
    "agent.py": b"def main(ctx): pass\n",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # "ok"; "failed"; or "absent", for what the chosen backend can do without
    detail: str
    remedy: str = ""


def examine(
    backend: str, jail: walls.JailKind, store: Store, collateral: Files
) -> Iterator[Finding]:
    sgx, ready = backend == "sgx", True
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("processor", _processor, sgx),
        ("driver", _driver, sgx),
        ("device", _device, sgx),
        ("AESM", _aesm, sgx),
        ("Gramine", _gramine, backend != "process"),
        ("seccomp", lambda: _jail(walls.JailKind.NONE), True),
        ("namespaces", lambda: _jail(walls.JailKind.BUBBLEWRAP), sgx or jail == "bubblewrap"),
        ("Landlock", _landlock, jail == "landlock"),
        ("cgroup", _cgroup, False),
        ("memory", lambda: _memory(backend), False),
        ("open files", _open_files, True),
    ]
    for name, check, needed in checks:
        yield (finding := _finding(name, check, needed))
        ready &= finding.status != "failed"
    if ready:
        yield _finding("enclave", lambda: _launch(backend, jail, store, collateral), True)


def _finding(name: str, check: Callable[[], str], needed: bool) -> Finding:
    try:
        return Finding(name, "ok", check())
    except StrongroomError as error:
        return Finding(name, "failed" if needed else "absent", error.message, error.hint)


def _require(condition: object, problem: str, remedy: str) -> None:
    if not condition:
        raise StrongroomError(Code.UNSUPPORTED, problem, remedy)


def _processor() -> str:
    missing = {"sgx", "sgx_lc", "fsgsbase", "aes"} - set(Path("/proc/cpuinfo").read_text().split())
    remedy = "Use a machine with SGX and flexible launch control, and enable them in its firmware."
    _require(not missing, f"The processor does not report {', '.join(sorted(missing))}.", remedy)
    return "It reports SGX with flexible launch control."


def _driver() -> str:
    remedy = "Use Linux 5.11 or later. In a container, pass the device in."
    _require(os.path.exists(backends.DEVICE), f"There is no {backends.DEVICE}.", remedy)
    return f"{backends.DEVICE} is there."


def _device() -> str:
    remedy = "Once the device exists, add this user to its group (usually sgx) and log in again."
    usable = os.access(backends.DEVICE, os.R_OK | os.W_OK)
    _require(usable, f"This user cannot open {backends.DEVICE}.", remedy)
    backends.require_executable(backends.DEVICE)
    return "This user can open it."


def _aesm() -> str:
    remedy = "Install sgx-aesm-service with its ECDSA plugins, and start aesmd."
    _require(os.access(backends.AESM, os.W_OK), f"This user cannot reach {backends.AESM}.", remedy)
    return "Its socket is there."


def _gramine() -> str:
    if not (gramine := find_gramine()):
        raise StrongroomError(Code.UNSUPPORTED, "It is not installed.", INSTALL)
    require_known(gramine.version)
    return f"Version {gramine.version}, {'with' if gramine.glibc else 'without'} its patched glibc."


def _jail(kind: walls.JailKind) -> str:
    walls.check(kind)
    return "It works."


def _landlock() -> str:
    walls.check(walls.JailKind.LANDLOCK)
    return f"The kernel has ABI {landlock.abi()}."


def _cgroup() -> str:
    remedy = "Delegate a cgroup to the worker, for example with systemd's Delegate=yes."
    _require(cgroup.find_parents(), "None is writable, so only a watchdog limits memory.", remedy)
    return "One is writable."


def _memory(backend: str) -> str:
    usual, available = Limits(), memory.for_jails(memory.of_machine())
    needed = sizes(usual.memory, usual.threads, False, FORMAT).footprints[backend]
    found = f"Enclaves can have {format_size(available)}"
    problem = f"{found}, and an agent with the default `memory` needs {format_size(needed)}."
    _require(needed <= available, problem, "Add memory, or give agents a lower `memory`.")
    return f"{found} in all."


def _open_files() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    _require(not 0 <= limit < 1024, f"The limit is {limit}.", "Raise `ulimit -n` to 1024 or more.")
    return "The limit is high enough."


def _launch(name: str, kind: walls.JailKind, store: Store, collateral: Files) -> str:
    """Through the worker's own code, with this function standing in for the broker."""
    backend, jail, now = backends.prepare(name, kind), walls.Jail.prepare(kind), datetime.now(UTC)
    base = store.own_base(find_gramine() if name != "process" else None)
    image = build(
        {path: store.blobs.put(text) for path, text in _AGENT.items()}, base, store.blobs, jail
    )
    manifest = store.blobs.read(image.digest)
    signed = sigstruct.sign(sigstruct.generate_key(), image.mrenclave, manifest, now.date())
    root, processor = pki.INTEL_ROOT, None
    if name != "sgx":
        vendor = Vendor.under(Signer.issue(pki.ROOT_CA, None, now), new_key(), now)
        root = vendor.root.certificate.fingerprint(hashes.SHA256())
        collateral = {"simulated": vendor.collateral(now).to_json().encode()}
        processor = vendor.processor(bytes(16), now)

    challenger: Any = _Challenger()
    with tempfile.TemporaryDirectory(dir=store.folder) as folder:
        images = Images(Path(folder), lambda _, digest: [store.blobs.read(digest)])
        Enclave(
            pb.Launch(image=image.digest, sigstruct=signed), backend, jail, images, processor
        ).serve(challenger)
    remedy = "See the lines above. Under SGX, check AESM's log and its PCCS settings."
    _require(challenger.evidence, f"No enclave gave a quote under {name}.", remedy)
    evidence = challenger.evidence
    if not collateral:
        raise lacking_collateral(evidence.quote, root)
    verified = verify_quote(evidence.quote, collateral_for(collateral, evidence.quote), [root], now)
    bound = handshake.report_data(challenger.nonce, evidence.kem_key, evidence.signing_key)
    expected = {"mrenclave": image.mrenclave.hex(), "report_data": bound.hex()}
    appraise(verified, Expectations(statuses=["any"], equal=expected))
    quote = "simulated quote" if verified.simulated else "quote"
    return f"It launched under {name}, and its {quote} verifies as {verified.tcb.status}."


def lacking_collateral(quote: bytes, root: bytes) -> StrongroomError:
    _, platform = platform_of(quote, [root])
    fmspc = platform.fmspc.hex()
    return StrongroomError(
        Code.UNSUPPORTED,
        f"It launched, but its quote cannot be verified without collateral for {fmspc}.",
        f"Run `strongroom collateral fetch --from intel --fmspc {fmspc} --pck-ca {platform.ca} "
        "--out collateral.json`, and pass that file as --collateral.",
    )


class _Challenger:
    def __init__(self) -> None:
        self.nonce = handshake.new_nonce(datetime.now(UTC).timestamp())
        self.evidence: handshake.Evidence | None = None

    def Relay(self, events: Iterator[pb.RelayRequest]) -> "_Challenger":
        self._events = events
        return self

    def add_done_callback(self, callback: object) -> None:
        """The stream ends only when `__iter__` does."""

    def __iter__(self) -> Iterator[pb.RelayResponse]:
        for event in self._events:
            if event.frame.kind == Kind.HELLO:
                yield pb.RelayResponse(frame=pb.Frame(kind=Kind.CHALLENGE, body=self.nonce))
            elif event.frame.kind == Kind.EVIDENCE:
                self.evidence = handshake.Evidence.decode(event.frame.body)
                return
