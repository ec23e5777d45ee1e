"""What streaming costs an agent, its caller and the log, in a session's warm enclave."""

import json
import statistics
import time

from benchmarks.baselines import bench
from strongroom import Client, Session
from tests.site import Site, pinned

FLOOD = """
import time
start = time.perf_counter()
for n in range(20_000): ctx.emit("word ")
return (time.perf_counter() - start) / 20_000
"""
MODEL = """
import time
for n in range(300): ctx.emit({"text": " word", "at": time.monotonic()}), time.sleep(0.01)
"""


def commits(site: Site, run_id: str) -> int:
    return sum(entry["kind"] == "pieces.released" for entry in site.log(run_id))


def flood(site: Site, session: Session) -> None:
    start, stream = time.perf_counter(), session.stream({"code": FLOOD})
    count, each = sum(1 for _ in stream), stream.wait().result
    took = time.perf_counter() - start
    print(f"{count:,} tokens with no pause: {each * 1e6:.0f} us for each emit, {took:.2f} s in all")
    print(f"  in {commits(site, stream.run_id)} commits")
    print(f"  with no stream, {session.call({'code': FLOOD}).result * 1e6:.0f} us for each emit")


def model(site: Site, session: Session) -> None:
    """Under `process`, the enclave's monotonic clock is this machine's."""
    start, stream = time.perf_counter(), session.stream({"code": MODEL})
    delays = [(time.monotonic() - piece["at"]) * 1000 for piece in stream]
    rate = commits(site, stream.run_id) / (time.perf_counter() - start)
    entries = json.loads(receipt := stream.wait().receipt)["entries"]
    print(f"A token each 10 ms: median {statistics.median(delays):.0f} ms from emit to the caller")
    print(f"  {rate:.1f} commits a second; receipt: {len(receipt):,} bytes, {len(entries)} entries")


if __name__ == "__main__":
    with (
        bench(pool_ceiling=0) as (site, _),
        Client(home=site.home) as client,
        client.session(pinned(site.scripted()), inputs={"data": site.granted()}) as session,
    ):
        flood(site, session)
        model(site, session)
