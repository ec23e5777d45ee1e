"""The address and path rules, as functions. No connection is made."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strongroom_host.gateway.addresses import may_connect, normalise, split_url

NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 168.63.129.16 169.254.169.254 172.16.0.1
    192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1
    64:ff9b::a00:1 64:ff9b:1::1 2001::1 2002:7f00:1:: fc00::1
    fd00:ec2::254 fe80::1%eth0 fec0::1 ff02::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_name_may_not_lead_inside(address):
    assert not may_connect(address, "api.example.com")
    assert not may_connect(address, "api.example.com", ["10.9.0.0/16"])


@pytest.mark.parametrize(
    ("address", "host", "networks", "allowed"),
    [
        ("93.184.215.14", "api.example.com", [], True),
        ("2606:4700::1", "api.example.com", [], True),
        ("64:ff9b::5db8:d70e", "api.example.com", [], True),
        ("10.9.1.1", "api.example.com", ["10.9.0.0/16"], True),
        ("93.184.215.14", "api.example.com", ["10.9.0.0/16"], False),
        ("10.0.0.1", "10.0.0.1", [], True),
        ("10.0.0.2", "10.0.0.1", [], False),
        ("::1", "localhost", [], True),
        ("10.0.0.1", "localhost", [], False),
        ("93.184.215.14", "localhost", [], False),
    ],
)
def test_only_the_url_or_the_operator_opens_a_network(address, host, networks, allowed):
    assert may_connect(address, host, networks) is allowed


@pytest.mark.parametrize(
    "url",
    [
        "ftp://a.example",
        "http://",
        "http://127.1",
        "http://2130706433",
        "http://0x7f000001",
        "http://010.0.0.1",
        "http://a@b.example",
        "http://a.example:0",
        "http://a.example:x",
        "http://a.example/?a",
        "http://a.example/#",
        "http://[fe80::1%25eth0]",
        "http://a.example\\@b",
        "http://bücher.example",
        "a.example",
    ],
)
def test_url_that_could_be_read_two_ways_is_refused(url):
    with pytest.raises(ValueError, match=r"."):
        split_url(url)


def test_url_has_one_spelling():
    origin, path = split_url("HTTPS://API.Example.com.:443/v1/%7ea/../%c3%a9//b/.")
    assert f"{origin}{path}" == "https://api.example.com/v1/%C3%A9/b/"


@given(
    st.lists(st.sampled_from([*"/.a%;\\?# é", "%2e", "%2F", "%25", "%32", "..", "%00", "%2b", "+"]))
)
def test_normal_path_stays_normal(pieces):
    try:
        path = normalise("/" + "".join(pieces))
    except ValueError:
        return
    assert normalise(path) == path
    assert normalise("/" + "".join(pieces), to_send=True).replace("%2B", "+") == path
    assert not any(it in f"{path}/".replace("//", "/") for it in ("/../", "/./", "?", "#", "%2E"))
