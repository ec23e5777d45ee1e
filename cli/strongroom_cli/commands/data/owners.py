"""The commands of `dataset` that are about owners."""

from typing import Annotated

import typer

from strongroom._policy import sealed_brokers
from strongroom_cli import output
from strongroom_cli.arguments import consent
from strongroom_cli.arguments.consent import Yes
from strongroom_cli.arguments.options import INT32, DatasetName, Identities, listed, wrong_usage
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import quoted
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest


@command(PROFILE, JSON)
def owners(
    name: DatasetName,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME@FINGERPRINT",
            help="An owner to add, as printed by that person's `identity fingerprint`.",
        ),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An owner to remove, by name or id.")
    ] = None,
    quorum: Annotated[
        int | None, typer.Option(min=1, max=INT32, help="How many owners must sign a change.")
    ] = None,
) -> None:
    """Show a dataset's owners and quorum, or propose and sign a change to them.

    Examples:
        strongroom dataset owners ledger
        strongroom dataset owners ledger --add bob@FINGERPRINT --quorum 2
    """
    request = pb.ProposeOwnersRequest(dataset=name, remove=listed(remove), quorum=quorum or 0)
    for owner in listed(add):
        who, _, certificate = owner.partition("@")
        if not certificate:
            message = (
                f"{quoted(who)} needs a fingerprint, because an admin can give any name to anyone."
            )
            hint = (
                "Ask that person to run `strongroom identity fingerprint`, and pass its output "
                "to --add."
            )
            raise wrong_usage(message, hint)
        request.add[who] = certificate
    with connect() as broker:
        if add or remove or quorum:
            proposal = broker.review.ProposeOwners(request).proposal
            return proposing.sign_own(broker, proposal)
        found = broker.review.GetOwners(pb.GetOwnersRequest(dataset=name))
    fields = output.plain(found)
    rule = f"A change of {name} needs {found.quorum} of its {len(found.owners)} owners."
    table = output.table(fields["owners"], ("name", "id", "revoked"))
    return output.answer(fields, f"{rule}\n\n{table}")


@command(PROFILE, JSON)
def adopt(name: DatasetName, yes: Yes = False, identities: Identities = None) -> None:
    """Accept the policy of a dataset that you were made an owner of, so that you can add data.

    Examples:
        strongroom dataset adopt ledger --as bob
    """
    from strongroom_cli.reviewing import margin

    with connect() as broker:
        policy = broker.policies.GetPolicy(GetPolicyRequest(dataset=name)).policy
        found = broker.review.GetOwners(pb.GetOwnersRequest(dataset=name))
        who = ", ".join(f"{owner.name} ({owner.id})" for owner in found.owners)
        lines = [
            f"Access to the data that you add to '{name}' can be granted by any {found.quorum} "
            f"of: {who}."
        ]
        lines += ["Its policy is:", *margin(policy.cedar or "(permits nothing)")]
        if not yes:
            output.notices(lines)
            consent.require("This policy would apply to your data.", "yes")
        if sealed_brokers.is_sealed(broker):
            sealed_brokers.rebuild_for(broker, "", policy.cedar, terminal())
        asked = pb.AdoptDatasetRequest(
            dataset=name, id=policy.scope, version=policy.version, identities=identities
        )
        broker.review.AdoptDataset(asked)
    fields = {"name": name, "id": policy.scope, "version": policy.version, "cedar": policy.cedar}
    output.answer(fields, "\n".join([*lines * yes, f"Adopted '{name}'."]))
