"""What the gateway adds to a call, and how soon a run stops. Run: make bench"""

import http.client
import inspect
import json
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

from benchmarks.baselines import Bare, bench, in_turns, timed
from strongroom_proto.v1 import agent_pb2, policy_pb2, run_pb2
from tests.outside import script, serving
from tests.site import Site, eventually, gone

ROUNDS, CALLS = 5, 300
WORDS = "Which payees received more than five transfers under the limit in March? "
BODY = json.dumps({"model": "m", "messages": [{"role": "user", "content": (WORDS * 60)[:4030]}]})


def each_call(port: int, body: str, count: int) -> list[float]:
    """The same code runs in the enclave and outside it."""
    connection, times = http.client.HTTPConnection("127.0.0.1", port), []
    for _ in range(count):
        start = time.perf_counter()
        connection.request("POST", "/ok", body.encode(), {"Content-Type": "application/json"})
        if connection.getresponse().read() != b"ok":
            raise ValueError("the call failed")
        times.append(time.perf_counter() - start)
    return times


def destination(pipe: Connection) -> None:
    """In a process of its own."""
    with serving() as server:
        pipe.send(server.server_port)
        pipe.recv()


def overhead(site: Site, port: int, bare: Bare) -> None:
    site.cli("secret", "add", "key", stdin=b"a-credential-of-the-usual-length")
    header = "Authorization: Bearer {secret:key}"
    site.cli("destination", "add", "api", f"http://127.0.0.1:{port}", "--header", header)
    data = site.granted(destinations=["api"])
    budgeted = site.granted(destinations=["api"], budgets={"bytes_in_day": 1 << 30})
    code = f"import http.client, time\n{inspect.getsource(each_call)}"
    code += f"return each_call({port}, {BODY!r}, {CALLS})"
    work = {
        "echo": lambda: timed(bare.echo, CALLS),
        "fsync": lambda: timed(bare.fsync, CALLS),
        "direct": lambda: each_call(port, BODY, CALLS),
        "caged": lambda: site.run(code, data).result,
        "budgeted": lambda: site.run(code, budgeted).result,
    }
    times = in_turns(ROUNDS, work)
    median = {name: statistics.median(it) * 1000 for name, it in times.items()}
    print(", ".join(f"{name} {it:.2f}" for name, it in median.items()))
    mean = statistics.mean(times["caged"]) * 1000
    for name, caged in (
        ("median", median["caged"]),
        ("mean", mean),
        ("median budgeted", median["budgeted"]),
    ):
        added = caged - median["direct"]
        echoes = (added - median["fsync"]) / median["echo"]
        print(f"The {name} call adds {added:.2f}: one fsync and {echoes:.1f} echoes")

    crowd = f"""
        import http.client
        held = [http.client.HTTPConnection("127.0.0.1", {port}) for _ in range(64)]
        for it in held: it.request("GET", "/hold")
        held[0].getresponse()
    """
    held = site.begin(crowd, data)
    eventually(lambda: sum(it["kind"] == "gateway.permitted" for it in site.log(held)) == 64)
    beside = statistics.median(work["caged"]()) * 1000
    print(f"Beside 64 calls that hang, {beside:.2f} ({beside / median['caged']:.2f}x)")
    site.cli("runs", "cancel", held)


def stopping(site: Site) -> None:
    agent = site.scripted().name
    with site.connect() as broker:
        buttons = {
            "runs cancel": lambda run, _: broker.runs.CancelRun(run_pb2.CancelRunRequest(id=run)),
            "revoke": lambda _, data: broker.policies.RevokeGrants(
                policy_pb2.RevokeGrantsRequest(dataset=data, agent=agent)
            ),
            "agent suspend": lambda *_: broker.agents.SuspendAgent(
                agent_pb2.SuspendAgentRequest(agent=agent)
            ),
        }
        for name, press in buttons.items():
            eventually(lambda: not site.enclaves())
            run_id = site.begin(script("while True: pass"), data := site.granted())
            (enclave,), start = site.enclaves(), time.perf_counter()
            press(run_id, data)
            while not gone(enclave):
                time.sleep(0.001)
            took = time.perf_counter() - start
            print(
                f"From {name} until the enclave is gone: {took * 1000:.0f} ({took:.2f} of a second)"
            )


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=destination, args=[theirs], daemon=True
    ).start()
    with bench(pool_ceiling=0) as (site, bare):
        print("Milliseconds.")
        overhead(site, ours.recv(), bare)
        stopping(site)
    ours.send(None)
