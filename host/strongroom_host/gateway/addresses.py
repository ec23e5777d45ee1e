"""Which URLs and addresses the gateway will go to. These functions make no connection."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

_PORTS = {"http": 80, "https": 443}
# A last label of digits would be read as an address by some resolvers: 127.1, 0x7f000001.
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*(?!\d+$|0x)[a-z0-9_-]{1,63}")
_IN_A_PATH = "!$&'()*+,=:@"
# IPv6 prefixes that carry an IPv4 address in their last 32 bits (RFC 4291, RFC 6052).
_CARRIERS = [ip_network(network) for network in ("::ffff:0:0/96", "64:ff9b::/96")]
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, though some Pythons or the registries say so. The last is Azure's host agent.
_SPECIAL = [
    ip_network(network)
    for network in ("192.0.0.0/24", "2001::/23", "2002::/16", "168.63.129.16/32")
]
MAX_URL = 2000


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + f":{self.port}" * (self.port != _PORTS[self.scheme])


def split_url(url: str) -> tuple[Origin, str]:
    """Its origin and its normalised path. Raises ValueError."""
    if not re.fullmatch(f"[!-~]{{1,{MAX_URL}}}", url):
        raise ValueError("it is empty or too long, or has a space or a letter outside ASCII")
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname or parts.port == 0:
        raise ValueError("it should be like https://api.example.com/v1")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("it should have no user name, query or fragment")
    host = parts.hostname.removesuffix(".")
    if not _NAME.fullmatch(host):
        if not (address := _literal(host)) or "%" in host:
            raise ValueError("its host is neither a name nor an address in the usual form")
        host = str(address)
    return Origin(parts.scheme, host, parts.port or _PORTS[parts.scheme]), normalise(parts.path)


def normalise(path: str, *, to_send: bool = False) -> str:
    """The one spelling that policy sees. Raises ValueError.

    What servers disagree about is refused, as some would serve another path than was decided.
    The server gets the same, except that `%2B` stays escaped, because S3 reads `+` as a space.
    """
    kept: list[str] = []
    for written in (segments := path.split("/")):
        segment = unquote_to_bytes(written)
        if re.search(rb"[\x00-\x1f\x7f/\\;]|%[0-9a-fA-F]{2}", segment):
            raise ValueError(
                "its path has a ';', a control character, an escaped slash or a double escape"
            )
        if segment == b"..":
            del kept[-1:]
        elif segment not in (b"", b"."):
            parts = re.split("%2[Bb]", written) if to_send else [written]
            kept.append("%2B".join(quote(unquote_to_bytes(part), _IN_A_PATH) for part in parts))
    return "/" + "/".join(kept + [""] * (segments[-1] in ("", ".", "..")))


def may_connect(address: str, host: str, networks: Iterable[str] = ()) -> bool:
    """Whether `host`, as registered with these networks, may be reached at this address.

    A host that is said to be on those networks is nowhere else, as it may be called without TLS.
    """
    found = ip_address(address.partition("%")[0])
    if found == _literal(host):
        return True
    if any(found in network for network in _CARRIERS):
        found = IPv4Address(int(found) & 0xFFFFFFFF)
    if host == "localhost":
        return found.is_loopback
    listed = [ip_network(network) for network in networks]
    return any(found in network for network in listed) if listed else _is_public(found)


def is_inside(host: str, networks: Iterable[str]) -> bool:
    """Whether the operator has placed this host on a network of their own."""
    address = _literal(host)
    return host == "localhost" or any(networks) or bool(address and not _is_public(address))


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return (
        address.is_global
        and not address.is_multicast
        and all(address not in network for network in _SPECIAL)
    )


def _literal(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
