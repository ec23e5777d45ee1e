"""What a caller is told when an enclave fails, and which failures are the broker's own."""

import logging

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_wire.frames import ProtocolError

log = logging.getLogger("strongroom.broker")

# An agent that holds data can choose among these, so none of them carries a word of its own.
_MEMORY = Code.MEMORY_LIMIT, "The agent was stopped at its memory limit."
_DISK = Code.DISK_LIMIT, "The agent was stopped for filling its temporary space."
_PROCESSES = Code.PROCESS_LIMIT, "The agent was stopped for starting a process or too many threads."
TIME = Code.TIME_LIMIT, "The agent was stopped at its time limit."
CRASHED = Code.AGENT_CRASHED, "The enclave ended without a result."
NOT_LAUNCHED = Code.NO_WORKER, "The worker could not launch the enclave."
_SIGNALS = {
    pb.STOP_SIGSEGV: "a segmentation fault (SIGSEGV)",
    pb.STOP_SIGABRT: "an abort (SIGABRT)",
    pb.STOP_SIGBUS: "a bus error (SIGBUS)",
    pb.STOP_SIGILL: "an illegal instruction (SIGILL)",
    pb.STOP_SIGFPE: "an arithmetic fault (SIGFPE)",
    pb.STOP_SIGTRAP: "a trap (SIGTRAP)",
}
STOPS: dict[int, tuple[Code, str] | tuple[Code, str, str]] = {
    **{
        stop: (Code.AGENT_CRASHED, f"The agent crashed in native code, with {signal}.")
        for stop, signal in _SIGNALS.items()
    },
    pb.STOP_LAUNCH_FAILED: NOT_LAUNCHED,
    pb.STOP_IMAGE_CHANGED: (Code.IMAGE_CHANGED, "The image's files are not the ones measured."),
    pb.STOP_TIME_LIMIT: TIME,
    pb.STOP_MEMORY_LIMIT: _MEMORY,
    pb.STOP_WORKER_MEMORY: (
        Code.MEMORY_LIMIT,
        "The agent was stopped because its worker ran out of memory.",
        "Run it again, or have the operator give the worker more memory.",
    ),
    pb.STOP_PROCESS_LIMIT: _PROCESSES,
    pb.STOP_DISK_LIMIT: _DISK,
}
FAILURES: dict[str, tuple[Code, str] | tuple[Code, str, str]] = {
    "library": (
        Code.AGENT_FAILED,
        "The agent needs a native library that is missing from its image.",
        "Its author must depend on a wheel that includes the library.",
    ),
    "unloadable": (
        Code.AGENT_CRASHED,
        "A native library that is in the image could not be loaded.",
        "Either it is not where the library that needs it looks for it, or the worker's host hid "
        "it.",
    ),
    "failed": (Code.AGENT_FAILED, "The agent raised an exception."),
    "bad_result": (Code.RESULT_INVALID, "The agent returned a value that cannot be a result."),
    "data_corrupt": (Code.DATA_CORRUPT, "A dataset's ciphertext was swapped, cut or damaged."),
    "channel_broken": (
        Code.CHANNEL_BROKEN,
        "The enclave received a frame that did not come from the broker.",
    ),
    "memory": _MEMORY,
    "disk": _DISK,
    "processes": _PROCESSES,
}


def explained(failure: BaseException) -> StrongroomError:
    if isinstance(failure, StrongroomError):
        return failure
    if isinstance(failure, ProtocolError):
        return StrongroomError(Code.CHANNEL_BROKEN, f"The enclave's channel broke: {failure}.")
    if isinstance(failure, OSError):
        message = f"The broker's store failed: {failure.strerror or failure}."
        return StrongroomError(Code.STORAGE_FAILED, message)
    log.error("A run failed unexpectedly.", exc_info=failure)
    return StrongroomError(Code.INTERNAL, "The broker failed while conducting the run.")


def is_the_brokers(failure: BaseException) -> bool:
    """So no worker is to blame for it, and no other could do better."""
    own = Code.STORAGE_FAILED, Code.DATA_CORRUPT, Code.CUSTODY_UNAVAILABLE, Code.STEWARDS_MISSING
    return isinstance(failure, OSError | StrongroomError) and explained(failure).code in own
