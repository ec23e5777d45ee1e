"""What a command does when its change has become a proposal."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from strongroom._broker.connection import Connection
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.invocation import terminal
from strongroom_proto.errors import quoted
from strongroom_proto.v1.review_pb2 import SignProposalResponse

if TYPE_CHECKING:
    from strongroom._policy.reviews import Signed


def conclude(broker: Connection, proposal: str, fields: dict[str, Any], text: str) -> None:
    """Prints the usual answer, unless there is a proposal."""
    if proposal:
        sign_own(broker, proposal, fields)
    else:
        output.answer(fields, text)


def sign_own(broker: Connection, proposal: str, more: Mapping[str, Any] = {}) -> None:
    """Signs it for its proposer, and prints what was signed. `more` goes into the JSON."""
    from strongroom._policy import reviews

    show_signed(reviews.sign_own(broker, proposal, terminal()), more)


def show_signed(signed: "Signed", more: Mapping[str, Any]) -> None:
    from strongroom_cli import reviewing

    shown, text = reviewing.proposal(signed.proposed)
    fields, said = outcome(signed.response)
    output.answer({**more, **fields, "digest": shown["digest"]}, f"{text}\n\n{said}")


def outcome(signed: SignProposalResponse) -> tuple[dict[str, Any], str]:
    proposal, stopped = signed.proposal, list(signed.stopped_runs)
    fields = {"proposal": proposal.id, "dataset": proposal.dataset, "passed": signed.passed}
    fields |= {
        "signers": list(proposal.signers),
        "quorum": proposal.quorum,
        "stopped_runs": stopped,
    }
    if signed.passed:
        requests = ", ".join(json.loads(proposal.motion)["detail"].get("reviews", ()))
        change = f"the grants that were asked for in {requests}." if requests else proposal.summary
        text = f"In force on {proposal.dataset}: {change}"
        return fields, text + f" Runs stopped: {', '.join(stopped)}." * bool(stopped)
    return fields, (
        f"NOT YET IN FORCE on {proposal.dataset}, "
        f"with {len(proposal.signers)} of {proposal.quorum} signatures. "
        f"Another owner runs:\n  strongroom proposals show {proposal.id}"
    )


def identity_options(names: Collection[str]) -> str:
    """The end of a command that gives these people access on a sealed broker."""
    options = "".join(f" --identity {name}@FINGERPRINT" for name in sorted(names))
    advice = "\nAsk each of them yourself for what `strongroom identity fingerprint` prints."
    return options + advice if names else ""


def check_digest(text: str) -> str:
    """Whole, as whoever writes what is reviewed could search for two with the same start."""
    from strongroom_host.blobs import is_digest

    if not is_digest(text := text.strip().lower()):
        message = f"{quoted(text)} is not a digest of 64 hexadecimal digits."
        raise wrong_usage(message, "Copy the whole digest from the end of the output of `show`.")
    return text
