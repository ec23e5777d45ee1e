"""Warm and cold runs, sessions and key releases. Run: make bench"""

import os
import statistics
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks.baselines import Bare, bench, in_turns, medians, per_second, report, timed
from strongroom import Client
from strongroom_attestation import key_release
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_proto.v1 import key_release_pb2
from strongroom_wire import hybrid
from tests.site import Site, eventually
from tests.spoils import REPORT, World

AGENT = "import csv, json\ndef main(ctx): return {'over': ctx.task['over']}"
TASK = {"over": 500}


def in_echoes(what: str, took: float, echo: float, fsync: float, fsyncs: int, target: int) -> None:
    basis = f"{took * 1e3:.2f} ms; an echo {echo * 1e3:.2f}, an fsync {fsync * 1e3:.2f}"
    ratio = (took - fsyncs * fsync) / echo
    report(f"{what}, in echoes beyond {fsyncs} fsyncs", ratio, target, basis, at_most=True)


def floors(bare: Bare, count: int) -> dict[str, partial[list[float]]]:
    return {"echo": partial(timed, bare.echo, count), "fsync": partial(timed, bare.fsync, 20)}


def warm(site: Site, bare: Bare, client: Client, name: str, inputs: dict[str, str]) -> None:
    site.cli("pool", "set", name, "--floor", 4, "--ceiling", 4)

    def run() -> list[float]:
        eventually(lambda: site.workers()[0].warm_enclaves == 4)
        return timed(lambda: client.run(name, inputs=inputs, task=TASK))

    run()
    in_echoes("Warm run", *medians(in_turns(60, {"run": run, **floors(bare, 20)})), 3, 18)
    rate = per_second([lambda: client.run(name, inputs=inputs, task=TASK)], 5)[0]
    print(f"Runs back to back, which empty the pool: {rate:.1f} a second")
    site.cli("pool", "set", name, "--ceiling", 0)


def session(site: Site, bare: Bare, client: Client, name: str, inputs: dict[str, str]) -> None:
    with client.session(name, inputs=inputs) as it:
        timed(call := partial(it.call, TASK), 50)
        found = in_turns(10, {"call": partial(timed, call, 200), **floors(bare, 200)})
        median, echo, fsync = medians(found)
        in_echoes("Session call, median", median, echo, fsync, 2, 10)
        slowest = statistics.quantiles(found["call"], n=100)[-1]
        in_echoes("Session call, 99th percentile", slowest, echo, fsync, 2, 20)

        reading = "while True:\n with ctx.open('data', 'rb') as it:\n  while it.read(1 << 20): pass"
        site.run("return 1", large := site.granted(bytes(256 << 20)))
        time.sleep(2)  # laying out its image has the worker hash the session's base again
        call()
        bulk = site.begin(reading, large)
        beside = timed(call, 300)
        site.cli("runs", "cancel", bulk)
        print(
            f"Session call beside a bulk read: {statistics.median(beside) / median:.1f} times its "
            f"median, and at worst {max(beside) * 1e3:.0f} ms"
        )


def sustained(site: Site, bare: Bare, client: Client, name: str, inputs: dict[str, str]) -> None:
    with ExitStack() as stack:
        sessions = [stack.enter_context(client.session(name, inputs=inputs)) for _ in range(16)]
        work = {"calls": [partial(it.call, TASK) for it in sessions], "echoes": [bare.echo] * 16}
        calls, echoes = medians(
            in_turns(5, {key: partial(per_second, it) for key, it in work.items()})
        )
    basis = f"{calls:.0f} a second; {echoes:.0f} echoes"
    report("16 sessions, over 16 clients' echoes", calls / echoes, 0.07, basis, at_most=False)


def cold(site: Site, bare: Bare, client: Client, name: str, inputs: dict[str, str]) -> None:
    """The baseline imports what the runtime and the agent take from Python and from PyPI."""
    run = partial(client.run, name, inputs=inputs, task=TASK)
    site.cli("pool", "set", name, "--ceiling", 0)
    names = site.run("import sys; return [*sys.modules]", site.granted()).result
    wanted = [it for it in names if not it.startswith(("strongroom", "agent", "_", "textwrap"))]
    code = f"import os, csv, {', '.join(wanted)}"
    jail = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    libraries = f"import sys; sys.path.append({sysconfig.get_path('platlib')!r})"
    argv = [*jail, os.path.realpath(sys.executable), "-I", "-S", "-c", f"{libraries}; {code}"]

    def settled(work: partial[object]) -> list[float]:
        time.sleep(0.05)
        return timed(work)

    imports = partial(subprocess.run, argv, check=True)
    ours, theirs = medians(
        in_turns(30, {"run": partial(settled, run), "imports": partial(settled, imports)})
    )
    basis = f"{ours * 1e3:.0f} ms; {theirs * 1e3:.0f}"
    report("Cold run, over the same imports in bubblewrap", ours / theirs, 2, basis, at_most=True)


def keys(site: Site, *_: object) -> None:
    site.cli("secret", "add", "key", stdin=b"a-credential-of-the-usual-length")
    site.cli("grant", resource := "secret:key", "--release", "--mrenclave", REPORT.mrenclave.hex())
    world = World(site.vendor())
    key, public_key = hybrid.derive(os.urandom(32))
    with site.connect() as broker:

        def obtain() -> None:
            nonce = broker.key_release.CreateChallenge(
                key_release_pb2.CreateChallengeRequest()
            ).nonce
            quote = world.quote(
                report_data=(bound := key_release.report_data(nonce, public_key, resource))
            )
            request = key_release_pb2.ReleaseKeyRequest(
                resource=resource, nonce=nonce, public_key=public_key, quote=quote
            )
            (reply,) = broker.key_release.ReleaseKey(request)
            it = reply.keys
            key_release.unseal(
                key_release.Sealed(it.sealed, it.broker_key, it.signature), key, bound
            )

        verify = partial(
            verify_quote, world.quote(), world.collateral, [world.root], datetime.now(UTC)
        )
        work = {
            "keys": partial(per_second, [obtain] * 32),
            "quotes": partial(per_second, [verify], 1),
        }
        released, verified = medians(in_turns(5, work))
    basis = f"{released:.0f} a second; {verified:.0f} verifications"
    report(
        "Challenge to key, over one thread's quotes",
        released / verified,
        0.08,
        basis,
        at_most=False,
    )


def help_(site: Site, *_: object) -> None:
    commands = {
        "help": [Path(sys.executable).with_name("strongroom"), "--help"],
        "pass": [sys.executable, "-c", "pass"],
    }
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    ours, theirs = medians(
        in_turns(30, {key: partial(timed, partial(run, it)) for key, it in commands.items()})
    )
    basis = f"{ours * 1e3:.0f} ms; {theirs * 1e3:.0f}"
    report("strongroom --help, over python -c pass", ours / theirs, 8, basis, at_most=True)


if __name__ == "__main__":
    with bench() as (site, bare), Client(home=site.home) as client:
        site.grant(data := site.dataset(), agent := site.agent(AGENT, memory="256MiB"))
        for measure in (warm, session, sustained, cold, keys, help_):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure(site, bare, client, agent.name, {"data": data})
