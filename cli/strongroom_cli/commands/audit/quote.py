import textwrap
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from strongroom._arguments import parse_moment
from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.appraisal import Expectations, Unacceptable, appraise, claims
from strongroom_attestation.dcap.collateral_files import collateral_for
from strongroom_attestation.dcap.errors import Check, QuoteError
from strongroom_attestation.dcap.pck import claimed_platform
from strongroom_attestation.dcap.quote import Report, parse_quote
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_cli import output
from strongroom_cli.arguments.inputs import read_collateral, read_quote
from strongroom_cli.arguments.options import (
    Machines,
    MinEvaluation,
    listed,
    parsed,
    wrong_usage,
)
from strongroom_cli.invocation import JSON, command
from strongroom_cli.machine import broker_folder, require_linux
from strongroom_proto.errors import Code, StrongroomError

QuoteFile = Annotated[
    Path,
    typer.Argument(
        help="The quote: raw bytes, hex, base64, JSON or an RA-TLS certificate. Use - for stdin."
    ),
]
Expected = Annotated[
    str | None, typer.Option(metavar="HEX", help="Require the quote to have this value.")
]
Number = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="The number as it appears in the enclave's SIGSTRUCT."),
]


@command(JSON)
def inspect(file: QuoteFile) -> None:
    """Print what a quote claims, without verifying it.

    Examples:
        strongroom quote inspect quote.bin
    """
    platform = None
    try:
        quote = parse_quote(read_quote(file))
    except QuoteError as error:
        message = f"The quote in {file} cannot be read: {error.problem}."
        raise wrong_usage(message, error.hint) from None
    try:
        platform = claimed_platform(quote)
    except QuoteError as error:
        output.notice(f"This quote cannot be verified: {error.problem}.")
    said = claims(quote.version, quote.report, platform)
    text = f"UNVERIFIED: anyone could have written this.\n{output.details(said)}"
    output.answer({"verified": False} | said, text)


@command(JSON)
def verify(
    file: QuoteFile,
    collateral: Annotated[Path, typer.Option(help="A JSON file, or a folder of PCS replies.")],
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Verify as of this time. [default: now]")
    ] = None,
    accept_tcb: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STATUS,...",
            help="Also accept these TCB statuses. `any` accepts every status except Revoked.",
        ),
    ] = None,
    accept_advisory: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID,...", help="Also accept a TCB status if these advisories fully explain it."
        ),
    ] = None,
    allow_debug: Annotated[
        bool,
        typer.Option(
            "--allow-debug", help="Accept a debug enclave, whose memory its host can read."
        ),
    ] = False,
    mrenclave: Expected = None,
    mrsigner: Expected = None,
    product_id: Number = None,
    min_svn: Number = None,
    mrtd: Expected = None,
    report_data: Expected = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLAIM=HEX", help="Require this value for another claim, such as rtmr1."
        ),
    ] = None,
    machines: Machines = None,
    min_evaluation: MinEvaluation = None,
    simulated_root: Annotated[
        str | None,
        typer.Option(
            metavar="SHA256",
            help="Trust the simulated root with this fingerprint instead of Intel's root.",
        ),
    ] = None,
) -> None:
    """Verify a quote against Intel's root, and check its claims. By default only UpToDate passes.

    Examples:
        strongroom quote verify quote.bin --collateral collateral.json --mrenclave HEX
        strongroom quote verify quote.bin --collateral pcs/ --accept-tcb any --at 2025-07-04
    """
    named = {"mrenclave": mrenclave, "mrsigner": mrsigner, "mrtd": mrtd, "report_data": report_data}
    equal = [
        (name, str(value))
        for name, value in (named | {"isv_prod_id": product_id}).items()
        if value is not None
    ]
    equal += [
        (name.strip(), value) for name, _, value in (pair.partition("=") for pair in listed(expect))
    ]
    if len(dict(equal)) < len(equal):
        raise wrong_usage("The options give an expected value for the same claim twice.")
    wanted = Expectations(
        statuses=listed(accept_tcb),
        advisories=listed(accept_advisory),
        allow_debug=allow_debug,
        min_evaluation_number=min_evaluation or 0,
        min_svn=min_svn,
        machines=listed(machines),
        equal=dict(equal),
    )
    time = datetime.now(UTC) if at is None else parsed(parse_moment, at, "--at")
    root = (
        pki.INTEL_ROOT
        if simulated_root is None
        else parsed(_digest, simulated_root, "--simulated-root")
    )
    quote, files = read_quote(file), read_collateral(collateral)

    def show(verdict: str, check: str, how: str = "") -> None:
        if not output.as_json:
            output.say(f"{verdict:6}  {check:23}  {how}".rstrip())

    def show_steps(failed: Check | None) -> list[Check]:
        steps = [check for check in Check if check != Check.TDX_MODULE or quote[4:5] == b"\x81"]
        for step in steps[: steps.index(failed) + 1] if failed else steps:
            show("FAILED" if step == failed else "ok", step)
        return steps

    if root != pki.INTEL_ROOT:
        output.notice(output.SIMULATED)
    try:
        verified = verify_quote(quote, collateral_for(files, quote), [root], time)
    except QuoteError as error:
        show_steps(error.check)
        raise
    steps = show_steps(None)
    try:
        points = appraise(verified, wanted)
    except Unacceptable as refusal:
        for check, how in refusal.passed.items():
            show("ok", check, how)
        show("FAILED", str(refusal.details["check"]))
        raise
    for check, how in points.items():
        show("ok", check, how)
    said = claims(verified.version, verified.report, verified.platform)
    said |= {
        "tcb_status": verified.tcb.status,
        "advisory_ids": list(verified.tcb.advisories),
        "tcb_date": pki.iso(verified.tcb.date),
        "tcb_evaluation_number": verified.evaluation_number,
        "verified_at": pki.iso(verified.at),
        "valid_until": pki.iso(verified.valid_until),
    }
    verdict = output.marked("The quote is genuine and acceptable.", verified.simulated)
    if not wanted.equal:
        verdict += "\nIts measurement and report data were not checked. To check them, see --help."
    document = {
        "verified": True,
        "simulated": verified.simulated,
        **said,
        "checks": [*steps, *points],
    }
    output.answer(document, f"\n{output.details(said)}\n\n{verdict}")


@command(JSON)
def simulate(
    mrenclave: Annotated[str, typer.Option(metavar="HEX", help="The value to put in the quote.")],
    report_data: Annotated[
        str, typer.Option(metavar="HEX", help="The value to put in the quote.")
    ] = "",
    mrsigner: Annotated[
        str, typer.Option(metavar="HEX", help="The value to put in the quote.")
    ] = "00" * 32,
    product_id: Number = 0,
    svn: Number = 0,
    collateral: Annotated[
        Path | None, typer.Option(help="Save the quote's collateral in this file.")
    ] = None,
) -> None:
    """Print a quote, in hex, that a simulated broker trusts. Run this on that broker's machine.

    Examples:
        strongroom quote simulate --mrenclave HEX --collateral collateral.json > quote.hex
    """
    require_linux()
    from strongroom_host.broker.app.installation import simulation_of

    report = Report(
        cpu_svn=bytes(16),
        misc_select=0,
        attributes=b"\x05".ljust(16, b"\0"),  # initialised, and 64-bit
        mrenclave=parsed(_digest, mrenclave, "--mrenclave"),
        mrsigner=parsed(_digest, mrsigner, "--mrsigner"),
        product_id=product_id or 0,
        svn=svn or 0,
        report_data=parsed(
            lambda text: _digest(text.ljust(128, "0"), 64), report_data, "--report-data"
        ),
    )
    if not (simulation := simulation_of(broker_folder())):
        message = "This broker trusts Intel's root, so it accepts no simulated quote."
        raise StrongroomError(
            Code.UNSUPPORTED,
            message,
            "Create a separate broker with `strongroom init --simulation`.",
        )
    now, root = datetime.now(UTC), simulation.fingerprint.hex()
    quote = simulation.processor("quote simulate", now).quote(report).hex()
    if collateral:
        collateral.write_text(simulation.vendor(now).collateral(now).to_json())
    output.notice(f"{output.SIMULATED} Its root is {root}.")
    document = {"quote": quote, "simulated": True, "root": root}
    output.answer(document, textwrap.fill(quote, 64))


def _digest(text: str, size: int = 32) -> bytes:
    if len(digest := bytes.fromhex(text)) != size:
        raise ValueError(f"expected {2 * size} hexadecimal digits")
    return digest
