"""Starts today's broker on a state that an earlier commit wrote."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.bases import lend_to_broker
from tests.shared import program
from tests.site import free_port


def load_cluster(site, request, dump, bucket):
    """Gives the site a database from that SQL, and a bucket with the files of that folder."""
    postgres, s3 = request.getfixturevalue("postgres"), request.getfixturevalue("s3")
    site.postgres, site.database = postgres, postgres.new_database()
    subprocess.run(
        [program("psql"), "--quiet", "--set=ON_ERROR_STOP=1", postgres.url(site.database)],
        input=dump,
        env=os.environ | {"PGPASSWORD": postgres.password_file.read_text().strip()},
        check=True,
    )
    for path in filter(Path.is_file, bucket.rglob("*")):
        key = f"{site.database}/{path.relative_to(bucket)}"
        s3.client.put_object(Bucket=s3.BUCKET, Key=key, Body=path.read_bytes())
    site.configure(database=postgres.settings(site.database), s3=s3.settings(site.database))


@contextmanager
def serving(site, template, users_home):
    """With the profiles that its users had, and a base that can run, as its own cannot."""
    site.address = f"127.0.0.1:{free_port()}"
    site.configure(listen=site.address)
    lend_to_broker(site, template)
    site.take_profiles(SimpleNamespace(home=users_home))
    try:
        yield site.start()
    finally:
        site.stop()
