"""Time and peak memory of adding a dataset from each kind of source. Run: make bench"""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from boto3.s3.transfer import TransferConfig

from benchmarks.baselines import MIB, bench
from tests.cluster.services import S3
from tests.site import Site, unique

SIZE, OBJECTS = 512, 1100  # the first in MiB. S3 lists 1,000 objects on a page
# Each upload has a process of its own. Its peak is counted from when the source is ready.
ADD = """
import re, sys, time
from pathlib import Path
from strongroom import Client

def mebibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

def frame(size):
    import numpy, pandas, pyarrow.parquet
    chance = numpy.random.default_rng(1)
    return pandas.DataFrame({{name: chance.random(size << 14) for name in "abcdefgh"}}, copy=False)

with Client() as client:
    given = dict({arguments})
    Path("/proc/self/clear_refs").write_text("5")
    before, start = mebibytes("VmRSS"), time.perf_counter()
    added = client.add_dataset(sys.argv[1], **given)
    took, grew = time.perf_counter() - start, mebibytes("VmHWM") - before
size = f"{{added.uploaded_files}} files, {{added.uploaded_bytes >> 20}} MiB"
print(f"{{size}}, in {{took:.2f}} s, with {{grew}} MiB more memory")
"""


def measure(site: Site, s3: S3) -> None:
    with (path := site.folder / "random").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(SIZE))
    # A new SeaweedFS can fail parts that arrive together.
    s3.client.upload_file(str(path), s3.BUCKET, "large", Config=TransferConfig(use_threads=False))

    def put(number: int) -> None:
        s3.client.put_object(Bucket=s3.BUCKET, Key=f"small/{number}", Body=os.urandom(1000))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(put, range(OBJECTS)))
    env = {name: value for name, value in site.env.items() if not name.startswith("AWS_")} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.port}",
        "AWS_ACCESS_KEY_ID": (s3.top / "accessKey").read_text().strip(),
        "AWS_SECRET_ACCESS_KEY": (s3.top / "secretKey").read_text().strip(),
    }
    for what, arguments in {
        "A local file": f"source={str(path)!r}",
        "A command": f"from_command={shlex.join(['cat', str(path)])!r}",
        "An S3 object": f"source='s3://{s3.BUCKET}/large'",
        "An S3 prefix": f"source='s3://{s3.BUCKET}/small'",
        "A DataFrame": f"source=frame({SIZE})",
    }.items():
        argv = [sys.executable, "-c", ADD.format(arguments=arguments), unique("data")]
        print(f"{what}: {subprocess.check_output(argv, env=env, text=True)}", end="", flush=True)


if __name__ == "__main__":
    with bench() as (site, _), closing(S3()) as server:
        measure(site, server.start())
