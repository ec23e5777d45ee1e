"""AttestationService: verifying quotes for other services, and the collateral for that."""

from datetime import UTC, datetime

from strongroom_attestation.dcap.appraisal import Expectations, appraise, claims
from strongroom_attestation.dcap.collateral_files import all_pieces, collateral_for
from strongroom_attestation.dcap.quote_files import find_quote
from strongroom_attestation.dcap.verify import VerifiedQuote, verify_quote
from strongroom_host.broker.api.rpc import Handler, Rpc, transactional
from strongroom_host.broker.core.catalog import collateral
from strongroom_host.broker.core.transaction import LAST_SECOND, timestamp
from strongroom_host.broker.execution.collateral_supply import with_collateral
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import attestation_pb2 as pb


async def verify(rpc: Rpc, request: pb.VerifyQuoteRequest) -> pb.VerifyQuoteResponse:
    store, asked = rpc.broker.store, request.expectations
    wanted = Expectations(
        statuses=asked.accepted_statuses,
        advisories=asked.accepted_advisories,
        allow_debug=asked.allow_debug,
        min_evaluation_number=asked.min_evaluation_number,
        min_svn=asked.min_svn if asked.HasField("min_svn") else None,
        machines=asked.machines,
        equal=asked.claims,
    )
    quote = (await rpc.at_length(find_quote, request.quote, "The request")).quote
    if request.HasField("archive"):
        verified = await rpc.at_length(_as_archived, quote, request.archive, store.constants.root)
    else:
        verified = await with_collateral(
            store, rpc.broker.supply, lambda: rpc.consult(collateral.verify, quote)
        )
    appraise(verified, wanted)
    said = claims(verified.version, verified.report, verified.platform)
    return pb.VerifyQuoteResponse(
        simulated=verified.simulated,
        claims={
            name: str(value).lower() if name == "debug" else str(value)
            for name, value in said.items()
        },
        tcb_status=verified.tcb.status,
        advisory_ids=verified.tcb.advisories,
        evaluation_number=verified.evaluation_number,
        verify_time=timestamp(verified.at),
        expire_time=timestamp(verified.valid_until),
    )


async def import_collateral(
    rpc: Rpc, request: pb.ImportCollateralRequest
) -> pb.ImportCollateralResponse:
    return await rpc.transact(collateral.admit_all, await rpc.at_length(all_pieces, request.files))


def _as_archived(
    quote: bytes, archive: pb.VerifyQuoteRequest.Archive, root: bytes
) -> VerifiedQuote:
    if not archive.collateral or not 0 < archive.time.seconds < LAST_SECOND:
        raise StrongroomError(
            Code.INVALID_ARGUMENT, "An archive needs its collateral and its time."
        )
    given = collateral_for({"the archive": archive.collateral}, quote)
    return verify_quote(quote, given, [root], datetime.fromtimestamp(archive.time.seconds, UTC))


HANDLERS: dict[str, Handler] = {
    "VerifyQuote": verify,
    "ImportCollateral": import_collateral,
    "ListCollateral": transactional(collateral.list_collateral),
}
