"""Which paths an append replaces. The client and the broker must agree on that."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError, quoted

_LAST = "\U0010ffff" * limits.MAX_PATH  # sorts after every path


def check(named: Collection[str], is_append: bool = True) -> None:
    if named and not is_append:
        message = "Only an append can replace files. Any other upload makes a complete new version."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give --append too.")
    limits.check_at_most(len(named), limits.MAX_REPLACING, "The number of paths to replace", "")
    for name in named:
        limits.check_path(name.removesuffix("/"))


def matching(named: Iterable[str], paths: Sequence[str]) -> set[str]:
    """`paths` are sorted. A name is a file, a folder, or the start of paths followed by *."""
    found = set[str]()
    for name in (path.removesuffix("/") for path in named):
        start = name[:-1] if name.endswith("*") else f"{name}/"
        found.update(paths[bisect_left(paths, start) : bisect_left(paths, start + _LAST)])
        if name in paths[(at := bisect_left(paths, name)) : at + 1]:
            found.add(name)
    return found


def require_restated(named: Iterable[str], uploaded: Sequence[str]) -> None:
    """Or a slip would drop a partition, or leave its old files beside the new ones."""
    for name in named:
        if not matching([name], uploaded):
            raise StrongroomError(
                Code.INVALID_ARGUMENT,
                f"The upload has no file at {quoted(name)} to replace the old ones with. "
                f"Its first path is {quoted(uploaded[0])}.",
                "Upload the parent folder of the partition, so that the paths match those in the "
                "dataset. Or give the path in the dataset with --file-name. End a folder's path "
                "with /.",
            )
