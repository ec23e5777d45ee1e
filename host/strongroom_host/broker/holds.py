"""What stops a release that policy would permit."""

from collections.abc import Sequence

from strongroom_attestation.policy.question import Verdict
from strongroom_host.broker.call import Call


def require_clear(call: Call, verdicts: Sequence[Verdict]) -> None:
    """Called once every policy has permitted, before anything leaves."""


def require_intact(call: Call, dataset_id: str) -> None:
    """Called before a dataset's own files are named, read or added to."""
