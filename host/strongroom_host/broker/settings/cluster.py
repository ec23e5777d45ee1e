"""The [database] and [s3] tables of broker.toml. They name where credentials are, and hold none."""

import re
from typing import Annotated, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, Field, model_validator

from strongroom_host.custody.credential import Credential
from strongroom_host.documents import File, Table, is_loopback, secure_url
from strongroom_proto.errors import Code, StrongroomError


def _database_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("postgresql", "postgres") or not parts.path.strip("/"):
        raise ValueError("expected postgresql://USER@HOST/DATABASE?sslmode=verify-full")
    options = {name: values[-1] for name, values in parse_qs(parts.query).items()}
    user, _, named = parts.netloc.rpartition("@")
    if ":" in user or options.keys() & {"password", "sslpassword"}:
        raise ValueError("expected no password in the URL: put it in a file, and set password_file")
    hosts = [unquote(re.sub(r":\d*$", "", host)).strip("[]") for host in named.split(",") if host]
    for name in ("host", "hostaddr"):
        hosts += filter(None, options.get(name, "").split(","))
    if not hosts:
        raise ValueError("expected a host, or ?host=/the/folder/of/its/socket")
    local = all(host.startswith("/") or is_loopback(host) for host in hosts)
    if not local and options.get("sslmode") != "verify-full":
        raise ValueError(
            "expected ?sslmode=verify-full, because policies and the log are sent over this "
            "connection"
        )
    return url


class DatabaseSettings(Table):
    url: Annotated[str, AfterValidator(_database_url)]
    """A libpq URL with no password.

    It needs `sslmode=verify-full`, unless the host is loopback or a socket. If it lists several
    hosts, the primary is used.
    """
    password_file: File = ""
    """The absolute path of a file with the password.

    It is read for each connection, so you can replace it while the broker runs.
    """


class BucketSettings(Table):
    bucket: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")]
    """The bucket's name."""
    prefix: Annotated[str, Field(pattern=r"^([A-Za-z0-9_-]+(/[A-Za-z0-9_-]+)*/?)?$")] = ""
    """The prefix of this installation's objects.

    A prefix that another installation uses is refused.
    """
    region: Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?$")] = "us-east-1"
    """The bucket's region."""
    endpoint: Annotated[str, AfterValidator(lambda value: value and secure_url(value))] = ""
    """The URL of a store other than AWS S3. It must be `https`, or `http` on loopback."""
    ca: File = ""
    """The absolute path of a PEM file of CAs to trust for the endpoint."""
    access_key_file: File = ""
    """The absolute path of a file with the access key id. It is read at start."""
    secret_key_file: File = ""
    """The absolute path of a file with the secret access key. It is read at start."""
    ambient_credentials: bool = False
    """Let the AWS SDK find credentials, such as a pod's role, instead of using the two files.

    It is off by default, because the SDK's last resort is to contact the machine's metadata
    service.
    """

    @model_validator(mode="after")
    def _whole(self) -> Self:
        files = self.access_key_file, self.secret_key_file
        if any(files) if self.ambient_credentials else not all(files):
            raise ValueError("expected access_key_file and secret_key_file, or ambient_credentials")
        return self


class Stores(Table):
    database: DatabaseSettings
    s3: BucketSettings


def read_credential(file: str, what: str) -> str:
    try:
        return Credential(what, file, "").read()
    except StrongroomError as error:
        raise StrongroomError(Code.STORAGE_FAILED, error.message, error.hint) from None
