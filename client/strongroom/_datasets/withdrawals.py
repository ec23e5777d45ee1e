"""Withdrawing one version of a dataset."""

from strongroom._broker.connection import Connection
from strongroom._policy import reviews
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb


def withdraw(
    broker: Connection, version: str, *, with_appends: bool, keep_derived: bool
) -> str | None:
    """Signs the proposal, if it becomes one, and gives its id while it waits for others."""
    request = pb.WithdrawDatasetVersionRequest(
        dataset=version, with_appends=with_appends, keep_derived=keep_derived
    )
    with broker.errors():
        if not (done := broker.lifecycle.WithdrawDatasetVersion(request)).proposal:
            return None
        proposed, (name, _, number) = reviews.fetch(broker, done.proposal), version.partition("@")
        motion, last = proposed.motion, done.last if with_appends else int(number)
        asked = {"version": int(number), "last": last, "keep_derived": keep_derived}
        # Nobody reads it before it is signed, so it must do nothing else.
        if (
            (motion.kind, motion.detail) != ("withdrawal", asked)
            or name not in (motion.dataset, motion.dataset_name)
            or not proposed.keeps_governance
        ):
            message = (
                f"{done.proposal} does something other than the withdrawal that you asked for."
            )
            hint = f"It was not signed. See `strongroom proposals show {done.proposal}`."
            raise StrongroomError(Code.CONFLICT, message, hint)
        return None if reviews.sign(broker, proposed).passed else done.proposal
