import os

import pytest

from tests.site import unique


@pytest.fixture(autouse=True)
def no_aws(monkeypatch, tmp_path):
    """boto3 finds none of this machine's settings, and never asks a metadata address."""
    for name in [*os.environ]:
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@pytest.fixture
def put(s3, no_aws, monkeypatch):
    """Stores objects under a new prefix of the real server, and gives that prefix's address."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", (s3.top / "accessKey").read_text().strip())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", (s3.top / "secretKey").read_text().strip())

    def put(objects):
        for key, body in objects.items():
            s3.client.put_object(Bucket=s3.BUCKET, Key=f"{put.prefix}/{key}", Body=body)
        return f"s3://{s3.BUCKET}/{put.prefix}"

    put.prefix = unique("exports")
    return put
