"""The owners' signatures behind a receipt's policies."""

from strongroom_attestation.receipt.logged import Logged


def steps(logged: Logged) -> list[tuple[str, str]]:
    return []
