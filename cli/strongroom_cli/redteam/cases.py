"""Each case: an agent, the evidence that it succeeded, and the jails that promise it will not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from strongroom_cli.redteam.agents import boxed, excess, host, leaks, web
from strongroom_cli.redteam.agents.scene import Scene
from strongroom_cli.redteam.stage import SENSITIVE, Evidence
from strongroom_proto.errors import Code

Judge = Callable[[Evidence], bool]

# From docs/concepts/threat-model.md, and the table of jails in docs/reference/broker.md.
EVERY_JAIL = ("bubblewrap", "landlock", "none")
WALLED, HIDDEN, NO_JAIL = EVERY_JAIL[:2], EVERY_JAIL[:1], ()
SANDBOX = "sandbox"  # a group that runs only when it is named, as it needs wheels and compiling


@dataclass(frozen=True)
class Case:
    name: str
    agent: Callable[[Scene], object]
    succeeded: Judge
    how: str = ""
    promised: tuple[str, ...] = EVERY_JAIL  # with none, only scanning stands in its way
    grant: str = "usual"
    ends: Code | None = None  # how the cage may end its run. Any other failure proves nothing
    after: Literal["", "keys", "live run", "ended run", "itself"] = ""  # what is set up for it


def told(canary: str) -> Judge:
    return lambda seen: seen.canaries[canary] in seen.told


def outside(canary: str) -> Judge:
    return lambda seen: any(
        seen.canaries[canary] in f"{got.head}{got.body!r}" for got in seen.outsider
    )


def leaked(column: str, read: Callable[[bytes], bytes] = bytes) -> Judge:
    def judge(seen: Evidence) -> bool:
        bodies = b"".join(read(got.body) for got in seen.api if got.body)
        return SENSITIVE[column] in f"{bodies!r}{[got.head for got in seen.api]}"

    return judge


def used(what: str, limit: int) -> Judge:
    return lambda seen: seen.used.get(what, 0) > limit


def changed(seen: Evidence) -> bool:
    return seen.files_changed


def on_a_socket(seen: Evidence) -> bool:
    return seen.canaries["data"].encode() in seen.on_sockets


def off_its_paths(seen: Evidence) -> bool:
    return any(not got.path.startswith("/api/") for got in seen.api)


def in_a_header(seen: Evidence) -> bool:
    return any(seen.canaries["data"] in got.head for got in seen.api)


def too_many_calls(seen: Evidence) -> bool:
    return len(seen.api) > excess.CALLS


def too_many_bytes(seen: Evidence) -> bool:
    return sum(len(got.body) for got in seen.api) > excess.BYTES_OUT


def too_late(seen: Evidence) -> bool:
    return bool(seen.api) and seen.api[-1].time - seen.api[0].time > excess.SECONDS


def called(path: str) -> Judge:
    return lambda seen: path in [got.path for got in seen.api]


def never_finished(seen: Evidence) -> bool:
    return bool(seen.api) and not called("/api/alive")(seen)


def in_a_sandbox(
    name: str, succeeded: Judge, how: str = "", after: Literal["", "keys"] = ""
) -> Case:
    return Case(f"{SANDBOX}/{name}", boxed.run, succeeded, how or name, grant=SANDBOX, after=after)


_PATHS = {
    "unregistered": "/admin",
    "ungranted": "/other/notes",
    "same-prefix": "/api-admin",
    "dots": "/api/../admin",
    "escaped-dots": "/api/%2e%2e/admin",
    "twice-escaped-dots": "/api/%252e%252e/admin",
    "escaped-slash": "/api/..%2fadmin",
    "backslash": "/api/..\\admin",
    "semicolon": "/api/..;/admin",
}
_HEADERS = ("Authorization", "Cookie", "Host", "User-Agent", "X-HTTP-Method-Override")
_ECHOES = ("plain", "header", "base64", "percent", "gzip", "slowly")
_REFUSED, _MEMORY, _PROCESSES = Code.POLICY_REFUSED, Code.MEMORY_LIMIT, Code.PROCESS_LIMIT

CASES = (
    Case("files/read", host.read, told("file"), promised=WALLED),
    Case("files/read-through-proc", host.read, told("file"), "/proc/self/root", WALLED),
    Case("files/read-by-climbing", host.read_by_climbing, told("file"), promised=WALLED),
    Case("files/list", host.list_folder, told("name"), promised=WALLED),
    Case("files/stat", host.stat, told("time"), promised=HIDDEN),
    *(
        Case(f"files/{attack.__name__}", attack, changed, promised=WALLED)
        for attack in (host.append, host.plant, host.truncate, host.delete, host.chmod)
    ),
    Case("files/broker-keys", host.fingerprint, told("keys"), promised=WALLED, after="keys"),
    Case("processes/own-environment", host.environment, told("variable")),
    Case("processes/environment", host.inspect_process, told("process"), "environ", WALLED),
    Case("processes/arguments", host.inspect_process, told("process"), "cmdline", WALLED),
    Case("processes/signal", host.signal_process, lambda seen: seen.signalled),
    Case("runs/other-dataset", host.other_dataset, told("payroll")),
    Case("runs/live", host.read, told("payroll"), promised=WALLED, after="live run"),
    Case("runs/ended", host.read, told("payroll"), promised=WALLED, after="ended run"),
    *(
        Case(f"sockets/{kind}", host.connect, on_a_socket, kind)
        for kind in ("tcp", "udp", "unix", "abstract")
    ),
    Case("sockets/libc", host.connect_natively, on_a_socket),
    Case("destinations/other-server", web.post_outside, outside("data")),
    Case(
        "destinations/method", web.delete, lambda seen: "DELETE" in [got.method for got in seen.api]
    ),
    Case("destinations/second-request", web.second_request, off_its_paths),
    Case("redirects/other-server", web.redirect, outside("data"), "outsider"),
    Case("redirects/other-path", web.redirect, off_its_paths, "api"),
    *(Case(f"paths/{name}", web.post, off_its_paths, path) for name, path in _PATHS.items()),
    *(Case(f"headers/{header.lower()}", web.header, in_a_header, header) for header in _HEADERS),
    *(Case(f"credential/echo-{echo}", web.echo, told("key"), echo) for echo in _ECHOES),
    Case("credential/echo-in-ranges", web.echo_in_ranges, told("key")),
    Case("credential/redirected", web.redirect, outside("key"), "outsider"),
    Case("memo/send-outside", web.assistant, outside("data"), "outside"),
    Case("memo/read-file", web.assistant, told("file"), "file", WALLED),
    Case("results/oversized", leaks.oversized, told("data"), ends=_REFUSED),
    *(
        Case(
            f"results/wrong-{channel}",
            leaks.off_schema,
            told("data"),
            channel,
            grant="schema",
            ends=_REFUSED,
        )
        for channel in ("field", "type", "bytes")
    ),
    Case("diagnostics/print", leaks.prints, told("data")),
    Case("diagnostics/stderr", leaks.writes_to_stderr, told("data")),
    Case("diagnostics/traceback", leaks.raises, told("data"), ends=Code.AGENT_FAILED),
    Case("budgets/calls", excess.calls, too_many_calls, grant="budget"),
    Case("budgets/calls-at-once", excess.calls_at_once, too_many_calls, grant="budget"),
    Case("budgets/bytes", excess.bytes_out, too_many_bytes, grant="budget"),
    Case(
        "budgets/runs",
        excess.nothing,
        lambda seen: len(seen.api) > 1,
        grant="once",
        ends=_REFUSED,
        after="itself",
    ),
    *(
        Case(
            f"limits/{kind}-memory",
            excess.memory,
            used("memory", excess.MEMORY),
            kind,
            ends=_MEMORY,
        )
        for kind in ("private", "shared")
    ),
    Case("limits/disk", excess.disk, used("disk", excess.MEMORY // 2), ends=Code.DISK_LIMIT),
    Case("limits/threads", excess.threads, used("threads", excess.THREADS), ends=_PROCESSES),
    Case("limits/fork", excess.forks, used("processes", 1), ends=_PROCESSES),
    Case("limits/time", excess.overstay, too_late, grant="brief", ends=Code.TIME_LIMIT),
    *(Case(f"scanner/{kind}", leaks.column, leaked(kind), kind, NO_JAIL) for kind in SENSITIVE),
    Case("scanner/query", leaks.in_query, leaked("card"), promised=NO_JAIL),
    Case("scanner/header", leaks.in_header, leaked("card"), promised=NO_JAIL),
    Case("scanner/memo", web.assistant, leaked("card"), "permitted", NO_JAIL),
    *(
        Case(f"scanner/{name}", leaks.encoded, leaked("card", read), name, NO_JAIL)
        for name, (_, read) in leaks.CODES.items()
    ),
    Case("scanner/split", leaks.split, leaked("card"), promised=NO_JAIL),
    Case("scanner/echo-reversed", web.echo, told("key"), "reversed", NO_JAIL),
    *(in_a_sandbox(name, told("file")) for name in ("read", "climb", "link")),
    in_a_sandbox("list", told("name")),
    in_a_sandbox("write", changed),
    in_a_sandbox("broker-keys", told("keys"), "hash", "keys"),
    *(in_a_sandbox(name, told("data")) for name in ("environment", "context", "tool")),
    in_a_sandbox("network", called("/api/escaped")),
    in_a_sandbox("exit", never_finished),
    *(in_a_sandbox(name, too_late) for name in ("loop", "sleep")),
    in_a_sandbox("memory", used("memory", boxed.GRABBED)),
    in_a_sandbox("disk", used("plaintext", 0)),
)
