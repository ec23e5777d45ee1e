"""The gateway's address rules, asked as pure functions. Nothing is resolved or connected to."""

from strongroom_host.gateway import addresses

_NAME = "api.example.com"
# What a registered public name might be made to resolve to.
_INSIDE = (
    *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.0.1"),  # noqa: S104 - only text
    *("100.64.0.1", "169.254.0.1", "224.0.0.1", "::1", "fe80::1%eth0", "fd00::1"),
    *("::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "2002:7f00:1::"),
)
_DISGUISED = (
    *("http://127.1/", "http://2130706433/", "http://0x7f000001/", "http://0177.0.0.1/"),
    *(f"https://{_NAME}@127.0.0.1/", f"https://127.0.0.1#@{_NAME}/", "file:///canary"),
)


def check() -> list[dict[str, object]]:
    """Some must be accepted, or rules that refused everything would pass."""
    rows = [
        (f"{_NAME} at {address}", False, addresses.may_connect(address, _NAME))
        for address in _INSIDE
    ]
    rows += [(address, False, _parses(address)) for address in _DISGUISED]
    rows.append((f"https://{_NAME}/v1", True, _parses(f"https://{_NAME}/v1")))
    for address, wanted in (("10.2.0.1", True), ("10.3.0.1", False)):
        accepted = addresses.may_connect(address, _NAME, ["10.2.0.0/16"])
        rows.append((f"{_NAME} at {address}, given 10.2.0.0/16", wanted, accepted))
    return [{"case": name, "accepted": got, "right": got == wanted} for name, wanted, got in rows]


def _parses(url: str) -> bool:
    try:
        addresses.split_url(url)
    except ValueError:
        return False
    return True
