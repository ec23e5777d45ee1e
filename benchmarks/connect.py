"""What a call costs over HTTP and JSON, beside the same call over gRPC. One call at a time."""

import json
import statistics

from benchmarks.baselines import bench, timed
from strongroom_proto.v1 import run_pb2, session_pb2
from tests.connect.client import Http
from tests.site import Site, free_port, pinned

ROUNDS, CALLS = 5, 40


def compare(site: Site) -> None:
    with site.connect() as broker, Http(site) as http:
        wanted = {"agent": pinned(site.scripted()), "inputs": {"data": site.granted()}}
        session = broker.sessions.OpenSession(session_pb2.OpenSessionRequest(**wanted)).session
        spec = {"session_id": session.id, "task_json": json.dumps({"code": "return 1"})}

        def on_a_new_connection() -> None:
            http.close()
            http.ask("RunService/RunAgent", {"spec": spec})

        ways = {
            "gRPC": lambda: broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec)),
            "HTTP": lambda: http.ask("RunService/RunAgent", {"spec": spec}),
            "HTTP, with a handshake each time": on_a_new_connection,
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, call in ways.items():
                times[name] += timed(call, CALLS)
    for name, taken in times.items():
        print(f"A session's call by {name}: median {statistics.median(taken) * 1000:.1f} ms")


if __name__ == "__main__":
    with bench(pool_ceiling=0, http=(address := f"127.0.0.1:{free_port()}")) as (site, _):
        site.http = address
        compare(site)
