import zipfile
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from strongroom._audit import broker_log
from strongroom._broker.witness import Witness
from strongroom._runs import run_calls
from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.log.fold import ends_a_receipt
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.manifest import read_manifest, sgx_table
from strongroom_attestation.receipt import bundle, findings
from strongroom_attestation.receipt.documents import MAX_RECEIPT, Trust, write_document
from strongroom_attestation.receipt.verify import Verified, verify_receipt
from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_bytes
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.arguments.times import Since, Until, period
from strongroom_cli.commands.audit import evidence
from strongroom_cli.commands.audit import report as pages
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_cli.rows import to_csv
from strongroom_proto.errors import REFUSED, StrongroomError
from strongroom_proto.private import writing


@command(PROFILE, JSON)
def export(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The zip file to write.")],
    since: Since = "",
    until: Until = "",
) -> None:
    """Export the log, a period's receipts and their images as one bundle for `verify`.

    Examples:
        strongroom audit export q1.zip --from 2027-01-01 --to 2027-03-31
    """
    from strongroom._images.manifests import downloader

    wanted = bundle.Period(*period(since, until))
    with (
        connect() as broker,
        writing(file) as saved,
        zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        times = {"from": iso(wanted.start), "to": iso(wanted.end)}
        archive.writestr(bundle.PERIOD, write_document("bundle", **times))
        replay = Replay(Witness(broker).key)
        with (
            archive.open(bundle.LOG, "w", force_zip64=True) as log,
            progress.bar("Log", "entries") as bar,
        ):
            for line in bar.counting(broker_log.brokers_lines(broker)):
                wanted.read(replay.read(line))
                log.write(line)
        size = replay.finish().size
        with progress.bar("Receipts", "receipts") as bar:
            for receipt_id in bar.counting(wanted.ended, len(wanted.ended)):
                archive.writestr(
                    f"{bundle.RECEIPTS}{receipt_id}.json",
                    run_calls.receipt(broker, receipt_id, size),
                )
        download, digests = downloader(broker), set(wanted.images)
        for image in wanted.images:
            listed = sgx_table(read_manifest(download(image)))["trusted_files"]
            digests |= {file["sha256"] for file in listed}
        with progress.bar("Images", "files") as bar:
            for digest in bar.counting(sorted(digests), len(digests)):
                archive.writestr(bundle.IMAGES + digest, download(digest))
    counts = {"receipts": len(wanted.ended), "images": len(wanted.images), "log_entries": size}
    output.notices(
        f"{run_id} has not ended, so it has no receipt yet." for run_id in sorted(wanted.unfinished)
    )
    output.show({"file": str(file), **times, **counts})


@command(PROFILE, JSON)
def report(
    out: Annotated[
        Path, typer.Option(dir_okay=False, help="The HTML page to write, or a .csv file.")
    ],
    trust_file: evidence.TrustFile,
    receipt: Annotated[
        Path | None, typer.Argument(help="A receipt to report on. This needs no broker.")
    ] = None,
    dataset: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Report on every use of this dataset, instead of one receipt."
        ),
    ] = "",
    since: Since = "",
    until: Until = "",
) -> None:
    """Verify one receipt, or a dataset's receipts for a period, and write a printable report.

    Examples:
        strongroom audit report receipt.json --trust trust.json --out run.html
        strongroom audit report --dataset ledger --from 30d --trust trust.json --out ledger.csv
    """
    if bool(receipt) == bool(dataset) or (receipt and (since or until)):
        raise wrong_usage(
            "Give either a receipt or --dataset. --from and --to work only with --dataset."
        )
    trust = evidence.read_trust(trust_file)
    invalid: dict[str, str] = {}
    unfinished: list[str] = []
    if receipt:
        valid = [verify_receipt(read_bytes(receipt, MAX_RECEIPT), trust)]
        page = pages.of_a_receipt(valid[0], trust)
    else:
        start, end = period(since, until)
        valid, invalid, unfinished = _verify_all(dataset, (start, end), trust)
        span = f"{f'from {start:%Y-%m-%d %H:%M} ' * bool(since)}until {end:%Y-%m-%d %H:%M} UTC"
        page = pages.of_a_dataset(dataset, span, valid, invalid, unfinished, trust)
    simulated = bool(trust.simulated_root)
    if out.suffix.lower() == ".csv":
        rows = [
            findings.facts(receipt)
            | {"simulated": receipt.simulated, "problem": "", "sealed": bool(receipt.sealed)}
            for receipt in valid
        ]
        more = "mrenclave", "tcb_status", "simulated", "problem", "session", "sealed"
        columns = (*pages.COLUMNS, *more)
        blank = dict.fromkeys(columns, "")
        rows += [blank | {"id": key, "problem": problem} for key, problem in invalid.items()]
        rows += [blank | {"id": run_id, "outcome": "unfinished"} for run_id in unfinished]
        out.write_bytes(to_csv(rows, columns))
    else:
        out.write_bytes(page.encode())
    document = {"file": str(out), "valid": len(valid), "invalid": invalid, "simulated": simulated}
    text = f"Saved {out}: {len(valid)} valid, {len(invalid)} not valid."
    output.notices(
        f"{run_id} had not ended, so the report lists only its id." for run_id in unfinished
    )
    output.answer(document | {"unfinished": unfinished}, output.marked(text, simulated))
    raise typer.Exit(REFUSED if invalid else 0)


def _verify_all(
    dataset: str, within: tuple[datetime, datetime], trust: Trust
) -> tuple[list[Verified], dict[str, str], list[str]]:
    """The receipts that end in the period, and the runs that were active in it and had not."""
    valid, invalid, ended = [], {}, dict[str, bool]()
    with connect() as broker, progress.bar("Verifying", "entries") as bar:
        for entry in bar.counting(broker_log.entries(broker, within, dataset=dataset)):
            if not (receipt_id := entry.get("receipt")):
                continue
            ended[receipt_id] = ends_a_receipt(entry["kind"])
            if ended[receipt_id]:
                data = run_calls.receipt(broker, receipt_id)
                try:
                    found = verify_receipt(data, trust)
                except StrongroomError as error:
                    invalid[receipt_id] = error.message
                    continue
                if found.logged.id == receipt_id:
                    valid.append(found)
                else:
                    invalid[receipt_id] = (
                        f"The broker returned a different receipt: {found.logged.id}."
                    )
    return valid, invalid, [run_id for run_id in ended if not ended[run_id]]
