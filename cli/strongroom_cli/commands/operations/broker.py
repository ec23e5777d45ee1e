"""Making, serving and asking after a broker."""

import json
import logging
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom._profiles import Profiles
from strongroom._witness import Witness
from strongroom_cli import machine, output, progress
from strongroom_cli.arguments.inputs import read_bytes
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, dial
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import fingerprint, pem, read_certificates
from strongroom_proto.text import format_size
from strongroom_proto.v1.broker_pb2 import GetStatusRequest, GetStatusResponse

_MOST_NAMES = 10


@command(JSON)
def init(
    simulation: Annotated[
        bool,
        typer.Option(
            "--simulation",
            help="Trust a simulated root instead of Intel's. This cannot be changed later.",
        ),
    ] = False,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address that the broker will serve on.")
    ] = "127.0.0.1:7443",
    host: Annotated[
        list[str] | None,
        typer.Option(
            help="A host name that other machines use to reach this one. May be repeated."
        ),
    ] = None,
    profile: Annotated[
        str, typer.Option("--as", metavar="NAME", help="The first identity's name.")
    ] = "admin",
    gramine: machine.WithGramine = None,
    custody: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file whose [custody] table says where to keep the master key.",
        ),
    ] = None,
    stewards: Annotated[
        str,
        typer.Option(
            metavar="KEY,KEY",
            help="Create a sealed broker with these stewards' keys. This cannot be changed later.",
        ),
    ] = "",
    threshold: Annotated[
        int | None,
        typer.Option(metavar="M", help="How many of the stewards must answer. [default: all]"),
    ] = None,
    destination_ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --stewards: a file of the private CAs that destinations may use.",
        ),
    ] = None,
    jail: machine.BestJail = None,
) -> None:
    """Create a broker, and a first profile that has every role except worker.

    Examples:
        strongroom init --simulation
        strongroom init --listen 0.0.0.0:7443 --host broker.example.com --custody custody.toml
        strongroom init --simulation --stewards KEY_A,KEY_B --threshold 2
    """
    machine.require_linux()
    from strongroom_cli.commands.operations import sealing
    from strongroom_host.blobs import Blobs
    from strongroom_host.broker.app.initialise import initialise
    from strongroom_host.custody.settings import read_custody
    from strongroom_host.image.capture import capture_base

    if not (found := machine.chosen_gramine(gramine)) and not simulation:
        output.notice(
            "Gramine is not installed, so this broker has no base that it can use. Install "
            "Gramine, then see `strongroom base make`."
        )
    folder, profiles = machine.broker_folder(), Profiles()
    if not folder.exists():
        profiles.reserve(profile)
    if host and listen.startswith(("127.", "localhost:", "[::1]")):
        output.notice(f"Other machines cannot reach {listen}: change `listen` in broker.toml.")

    def make_base(images: Path) -> str:
        return capture_base(Blobs(images), found)

    options: dict[str, Any] = {"listen": listen, "hosts": host or [], "simulation": simulation}
    if stewards and custody:
        raise wrong_usage(
            "--custody cannot be used with --stewards: a sealed broker's stewards protect its "
            "master key.",
            "Leave out --custody.",
        )
    if destination_ca and not stewards:
        raise wrong_usage("--destination-ca is for a sealed broker.", "Give --stewards too.")
    if destination_ca:
        options["destination_cas"] = "".join(map(pem, read_certificates(destination_ca)))
    if stewards:
        sealing.init(make_base, stewards, threshold, jail, profile, options)
        return
    if threshold is not None:
        raise wrong_usage("--threshold is for a sealed broker.", "Give --stewards too.")
    if custody:
        options["custody"] = read_custody(read_bytes(custody), str(custody))
    with progress.bar("Making keys and a base"):
        credentials = initialise(folder, make_base, first_identity=profile, **options)
    profiles.save(profile, credentials)
    document = {
        "folder": str(folder),
        "address": credentials.address,
        "profile": profile,
        "simulated": simulation,
        "ca_fingerprint": fingerprint(credentials.ca),
    }
    kind = "a simulated broker" if simulation else "a broker that trusts Intel's root"
    text = f"Made {kind} in {folder}, and the profile '{profile}'.\nNext: strongroom serve"
    output.answer(document, text)


@command(JSON)
def serve(
    backend: machine.Backend = None,
    jail: machine.Jail = machine.JailName.BUBBLEWRAP,
    slots: machine.Slots = None,
    memory: machine.Memory = "",
    with_worker: Annotated[
        bool, typer.Option("--worker/--no-worker", help="Run a worker on this machine too.")
    ] = True,
    advertise: Annotated[
        str,
        typer.Option(
            envvar="STRONGROOM_ADVERTISE",
            metavar="HOST:PORT",
            help="In a cluster: the address at which other brokers reach this one. [default: "
            "`listen` in broker.toml]",
        ),
    ] = "",
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Also serve the API as HTTP and JSON at this address, with the same mutual TLS. "
            "[default: `http` in broker.toml]",
        ),
    ] = None,
    monitor: machine.Monitor = "",
    log_format: machine.LogFormat = machine.LogFormatName.TEXT,
) -> None:
    """Run the broker in the foreground, until SIGTERM or Ctrl-C.

    Examples:
        strongroom serve
        strongroom serve --http 127.0.0.1:8443
        strongroom serve --no-worker --monitor 127.0.0.1:9464 --log-format json
    """
    machine.require_linux()
    from strongroom_host.broker.app import serve as host
    from strongroom_host.broker.settings.broker import Settings
    from strongroom_host.telemetry.process import observed

    def announce(address: str, simulated: bool) -> None:
        if output.as_json:
            output.say(json.dumps({"address": address, "simulated": simulated} | also))
        else:
            where = f"{address}, and for HTTP on {how.http}" if how.http else address
            text = output.marked(f"Listening on {where}.", simulated)
            logging.getLogger("strongroom.broker").info("%s", text)

    options = machine.worker_options("embedded-worker", backend, jail, slots, memory)
    http = Settings.load(folder := machine.broker_folder()).http_address(http)
    how = host.Serving(options, with_worker, advertise, monitor, http)
    also = {"http": http} if http else {}
    if machine.is_sealed():
        from strongroom_host.launcher.service import launch

        with observed("launcher", log_format):
            launch(folder, how, announce)
    else:
        with observed("broker", log_format):
            host.serve(folder, how, announce)


@command(PROFILE, JSON)
def status(
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Keep trying for this long.")
    ] = 0,
) -> None:
    """Check that the broker and a worker are ready. The exit code is 0 if they are.

    Examples:
        strongroom status --wait 30
        strongroom status --as reports --json
    """
    give_up = time.monotonic() + wait
    while True:
        try:
            address, found = _ready()
            break
        except StrongroomError as error:
            if error.code.exit_code != 1 or time.monotonic() > give_up:
                raise
        time.sleep(0.1)
    lines = [output.marked(f"The broker at {address} is ready.", found.simulated)]
    lines += [f"It is one of {found.brokers} brokers."] * (found.brokers > 1)
    if found.sealed:
        names = (steward.name + " (missing)" * steward.missing for steward in found.stewards)
        lines.append(f"It is sealed, with the measurement {found.measurement}.")
        lines.append(f"It needs {found.threshold} of its stewards: {', '.join(names)}.")
    for worker in found.workers:
        lines.append(
            f"Worker {worker.name}: backend {worker.backend}, jail {worker.jail}, "
            f"{worker.busy_slots} of {worker.slots} slots in use, "
            f"{output.counted(worker.warm_enclaves, 'warm enclave')}, "
            f"{output.counted(worker.sessions, 'session')}, "
            f"{format_size(worker.reserved_bytes)} of {format_size(worker.memory_bytes)} reserved."
        )
        lines += ["  It is draining: it finishes its runs and takes no new ones."] * worker.draining
        lines += [
            "  It is benched: other workers are preferred, because it kept failing."
        ] * worker.benched
        lines += [f"  Weaker here: {weakness}." for weakness in worker.weaknesses]
    for base in found.stale_bases:
        agents = ", ".join(base.agents[:_MOST_NAMES])
        agents += f" and {len(more)} more" if (more := base.agents[_MOST_NAMES:]) else ""
        lines.append(f"The base {base.digest[:16]} is stale. These agents are on it: {agents}.")
    if found.stale_bases:
        lines.append("To move them to the default base: strongroom agent rebuild --stale")
    lines += [f"Warning: {warning}" for warning in found.warnings]
    output.answer({"address": address, **output.plain(found)}, "\n".join(lines))


def _ready() -> tuple[str, GetStatusResponse]:
    with dial() as broker:
        found = broker.broker.GetStatus(GetStatusRequest(), timeout=10)
        Witness(broker).look()
    if found.custody_unavailable:
        message = "The broker is up, but cannot get its master key from custody."
        raise StrongroomError(Code.CUSTODY_UNAVAILABLE, message)
    if all(worker.draining for worker in found.workers):
        message = "The broker is up, but has no worker."
        hint = "See the output of `strongroom serve`, or start one with `strongroom worker`."
        raise StrongroomError(Code.NO_WORKER, message, hint)
    if found.unready:
        message = f"The broker is up, but not ready. {' '.join(found.unready)}"
        raise StrongroomError(Code.BUSY, message, "See the output of `strongroom serve`.")
    return broker.credentials.address, found


@command(JSON)
def upgrade(jail: machine.BestJail = None) -> None:
    """Upgrade a cluster's database, or a sealed broker, to this release.

    For a cluster, stop every broker first, and run this once. It trusts the tables as they are, so
    run it only when you upgrade. A broker with an embedded database upgrades itself when it starts.

    A sealed broker can keep serving. This builds its next release from this installation and
    broker.toml. After the stewards approve that release, the next start launches it.

    Examples:
        strongroom upgrade
    """
    machine.require_linux()
    from strongroom_cli.commands.operations import sealing
    from strongroom_host.broker.app.installation import open_installation
    from strongroom_host.broker.core.records.installation import Tail

    if machine.is_sealed():
        sealing.upgrade(jail)
        return
    with (
        progress.bar("Upgrading"),
        open_installation(machine.broker_folder(), may_upgrade=True) as opened,
    ):
        tail = opened.store.last_seen.get(Tail)
    text = f"The database is up to date, with {tail.size} log entries. Start the brokers."
    output.answer({"log_size": tail.size, "log_root": tail.root.hex()}, text)
