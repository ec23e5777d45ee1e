"""The owners' signatures behind a version of a policy."""

from collections.abc import Sequence

from strongroom_attestation.policy.question import Verdict
from strongroom_host.broker.call import Call


def cite(call: Call, verdicts: Sequence[Verdict]) -> dict[str, str]:
    """For each scope whose owners signed, the SHA-256 of a cited text."""
    return {}
