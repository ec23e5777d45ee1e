"""An agent's own files, each checked against its measurement."""

from strongroom._building.reviews import Examiner
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_tower import listings
from strongroom_tower.visit import Download, Page, Visit


def show(visit: Visit, name: str, mrenclave: str) -> Page:
    """All of them, or one file in parts. With `since`, what differs from that version."""
    since, wanted, part = visit.get("since"), visit.given.get("file"), visit.get("part")
    examiner = Examiner(visit.broker)
    difference = examiner.difference(since and f"{name}@{since}", f"{name}@{mrenclave}")
    number = int(part) if part.isdecimal() and len(part) < 9 else 0
    if not wanted:
        files, more = listings.for_a_page(difference.source), False
    elif change := next((file for file in difference.source if file.name == wanted), None):
        files = [listings.part_of(change, number * listings.MOST_LINES)]
        more = (number + 1) * listings.MOST_LINES < files[0].length
    else:
        raise StrongroomError(Code.NOT_FOUND, f"There is no file {quoted(wanted)} to show.")
    return Page(
        "source",
        f"The source of {name}",
        version={"name": name, "mrenclave": mrenclave},
        since=since,
        files=files,
        packages=[] if wanted else difference.packages,
        wanted=wanted,
        part=number,
        more=more,
    )


def save(visit: Visit, name: str, mrenclave: str, sha256: str) -> Download:
    data = Examiner(visit.broker).source_file(f"{name}@{mrenclave}", sha256)
    return Download(f"source-{sha256[:16]}.bin", data)
