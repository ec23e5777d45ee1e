"""Where a stream goes when it is appended, and nobody has named its file.

It becomes a new file, named after the version. But it may be the last stream again, or the same
export with more rows, and a new file would then hold rows twice. So it is compared first.
"""

from pathlib import PurePosixPath

from strongroom._connection import Connection
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

_LOOK_BACK = 500  # versions. One request can name so many paths


def places(broker: Connection, dataset: pb.Dataset, own: str) -> tuple[pb.DatasetFile | None, str]:
    """The file that it may continue, if any, and the path that it gets if it does not."""
    latest = dataset.latest.number

    def listed(size: int, paths: list[str]) -> list[pb.DatasetFile]:
        version = f"{dataset.name}@{latest}"
        request = pb.ListDatasetFilesRequest(dataset=version, page_size=size, paths=paths)
        return [*broker.datasets.ListDatasetFiles(request).files]

    (first,) = listed(1, [])
    suffix = PurePosixPath(own).suffix or PurePosixPath(first.path).suffix  # agents go by it
    numbers = range(max(latest + 2 - _LOOK_BACK, 1), latest + 2)
    *earlier, new = paths = [f"stream_{number:06}{suffix}" for number in numbers]
    held = {file.path: file for file in listed(_LOOK_BACK, paths)}
    if new in held:
        message = f"'{dataset.name}' already has {new}, which is the name that this would get."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Choose one with --file-name.")
    if dataset.latest.file_count == 1:
        return first, new
    return next((held[path] for path in reversed(earlier) if path in held), None), new
