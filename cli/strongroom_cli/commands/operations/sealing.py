"""What `init` and `upgrade` do for a sealed broker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from strongroom._broker.profiles import Profiles
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.council import Council
from strongroom_cli import machine, output, progress
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.jail.walls import Jail
from strongroom_host.launcher import releases
from strongroom_host.steward.home import Token


def init(
    make_base: Callable[[Path], str],
    stewards: str,
    threshold: int | None,
    jail: machine.JailName | None,
    profile: str,
    options: dict[str, Any],
) -> None:
    keys = tuple(map(StewardKey.parse, stewards.split(",")))
    council = Council(keys, len(keys) if threshold is None else threshold)
    folder, walls = machine.broker_folder(), Jail.prepare(machine.chosen_jail(jail))
    with progress.bar("Building the broker's image"):
        made = releases.initialise(
            folder, make_base, walls, council, first_identity=profile, **options
        )
    sealed, address = releases.sealed_in(made.settings), made.settings.local_address
    Profiles().save_first(profile, address, made.first_key, sealed.release, sealed.root)
    fields = {"folder": str(folder), "address": address, "profile": profile}
    fields |= (release := _release(made.settings))
    text = (
        f"{output.marked(f'Made a sealed broker in {folder}.', release['simulated'])}\n"
        f"The profile '{profile}' works once its stewards have unlocked it.\n"
        "Next: strongroom serve\n"
        f"Then each steward: strongroom steward approve {sealed.release} "
        f"--token {release['steward_token']}\n"
        "And then: strongroom steward serve"
    )
    output.answer(fields, text)


def upgrade(jail: machine.JailName | None) -> None:
    walls = Jail.prepare(machine.chosen_jail(jail))
    with progress.bar("Building the broker's image"):
        release = _release(releases.upgrade(machine.broker_folder(), walls))
    text = (
        f"{output.marked('Built the next release.', release['simulated'])}\n"
        "If the broker is stopped, start it now: strongroom serve\n"
        f"Then each steward: strongroom steward approve {release['measurement']}\n"
        "If the broker is still running the earlier release, restart it after that."
    )
    output.answer(release, text)


def _release(settings: Settings) -> dict[str, Any]:
    sealed = releases.sealed_in(settings)
    simulated = sealed.root != INTEL_ROOT.hex()
    return {
        "sealed": True,
        "simulated": simulated,
        "measurement": sealed.release,
        "image": str(machine.broker_folder() / releases.RELEASES / sealed.release),
        "steward_token": str(Token(settings.public_address, sealed.root * simulated)),
    }
