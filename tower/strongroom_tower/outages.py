"""Which errors go away by themselves, so that a page which met one asks again."""

from strongroom_proto.errors import Code, StrongroomError

_OF_A_BROKER_THAT_STOPS = Code.BUSY, Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.INTERRUPTED


def is_outage(error: StrongroomError) -> bool:
    """No refusal is one, since the broker would log it each time that the page asked."""
    # A proxy in front of a broker that is down fails the handshake, which nothing logs.
    no_handshake = error.code == Code.UNAUTHENTICATED and "TLS handshake" in error.message
    return (
        error.code.status == "UNAVAILABLE" or error.code in _OF_A_BROKER_THAT_STOPS or no_handshake
    )
