"""The Gramine manifest of every image. Each byte of it is measured."""

from collections.abc import Mapping
from typing import Any, Protocol

from strongroom_manifests.memory import HELPER_THREADS, STACK, sizes

MOUNT = "/image"
TMP = "/tmp"  # noqa: S108 - the enclave's own memory
FILES = "image"  # the folder beside the manifest; a relative URI is the same on every machine

APP = "app"
GLIBC, GRAMINES_GLIBC = "glibc", "gramine/glibc"
INTERPRETER = "python/python3"
LIBOS = "gramine/libsysdb.so"
LOADER = "gramine/libpal.so"

FIXED_ENV = {"HOME": TMP, "TMPDIR": TMP, "USER": "agent", "LC_ALL": "C", "PYTHONTZPATH": ""}
OPEN_FILES = 1024

# Libraries would otherwise size themselves from the host. DuckDB reads Slurm's variables.
_CPU_VARIABLES = """
    ARROW_IO_THREADS OMP_NUM_THREADS OPENBLAS_NUM_THREADS POLARS_MAX_THREADS RAYON_NUM_THREADS
    SLURM_CPUS_ON_NODE
"""


class Settings(Protocol):
    @property
    def memory(self) -> int: ...
    @property
    def cpus(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def env(self) -> Mapping[str, str]: ...
    @property
    def edmm(self) -> bool: ...
    @property
    def sandbox(self) -> bool: ...
    @property
    def product_id(self) -> int: ...
    @property
    def svn(self) -> int: ...


def python(image_format: int) -> list[str]:
    """The image's own dynamic linker starts the interpreter, so nothing comes from the host."""
    folders = [f"{MOUNT}/lib"] if image_format == 1 else [f"{MOUNT}/{GLIBC}", f"{MOUNT}/lib"]
    linker = [f"{folders[0]}/ld.so", "--inhibit-cache", "--library-path", ":".join(folders)]
    return [*linker, f"{MOUNT}/{INTERPRETER}", "-B", "-X", "utf8"]


def manifest(files: Mapping[str, str], settings: Settings, image_format: int) -> dict[str, Any]:
    """`files` maps each path in the image to its SHA-256. Gramine's signer has nothing to add."""
    first_format, argv = image_format == 1, python(image_format)
    size = sizes(
        settings.memory, settings.threads, settings.edmm, image_format, settings.sandbox
    ).enclave
    environment = {
        "TZ": "UTC",
        "MALLOC_ARENA_MAX": "1",  # each further arena reserves 64 MiB of the enclave
        "SLURM_MEM_PER_NODE": f"{settings.memory >> 21}M",
        **dict.fromkeys(_CPU_VARIABLES.split(), str(settings.cpus)),
        # These SDKs will not start without a key. The gateway drops it, and adds the real one.
        **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "added-by-the-gateway"),
        # Arrow's own allocator would reserve 1 GiB at once.
        **({} if first_format else {"ARROW_DEFAULT_MEMORY_POOL": "system"}),
        **settings.env,
        **FIXED_ENV,
    }
    entries = {
        path: {"uri": f"file:{FILES}/{path}", "sha256": files[path]} for path in sorted(files)
    }
    return {
        "libos": {"entrypoint": argv[0]},
        "loader": {
            "argv": [*argv, "-m", "strongroom_enclave"],
            "log_level": "error",
            "env": dict(sorted(environment.items())),
            **({"entrypoint": entries[LIBOS]} if LIBOS in files else {}),
        },
        "fs": {
            "root": {"type": "tmpfs"},  # the default would show the host's working folder
            "mounts": [
                *([{"path": MOUNT, "uri": f"file:{FILES}"}] if first_format else _mounts(files)),
                {"path": TMP, "type": "tmpfs"},
            ],
        },
        "sys": {
            "disallow_subprocesses": True,
            "stack": {"size": f"{STACK >> 20}M"},
            **({} if first_format else {"fds": {"limit": OPEN_FILES}}),
        },
        "sgx": {
            "debug": False,
            "enable_stats": False,
            "edmm_enable": settings.edmm,
            "use_exinfo": settings.edmm,  # EDMM commits pages on faults, whose address it needs
            "enclave_size": f"{size >> 20}M",
            "max_threads": settings.threads + HELPER_THREADS,
            "isvprodid": settings.product_id,
            "isvsvn": settings.svn,
            "remote_attestation": "dcap",
            "cpu_features": {
                **dict.fromkeys(("avx", "avx512", "amx"), "unspecified"),
                **dict.fromkeys(("mpx", "pkru"), "disabled"),
            },
            "trusted_files": list(entries.values()),
        },
    }


def _mounts(files: Mapping[str, str]) -> list[dict[str, str]]:
    """The host lists a mounted folder, so each of the agent's own files has a mount to itself.

    Gramine then lists those from this manifest, for native code too, and needs them all to start.
    """
    places = {path if path.startswith(f"{APP}/") else path.partition("/")[0] for path in files}
    sources = {GLIBC: GRAMINES_GLIBC} if f"{GRAMINES_GLIBC}/libc.so.6" in files else {}
    return [
        {"path": f"{MOUNT}/{place}", "uri": f"file:{FILES}/{sources.get(place, place)}"}
        for place in sorted(places)
    ]
