"""What makes a Gramine manifest unfit for production, and why. It takes anyone's manifest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    severity: str  # "error" gives data or control to the host; "warning" needs a look
    key: str
    problem: str
    remedy: str


# Keys that are safe only at one of these values. Any other value is an error.
_SAFE_VALUES: dict[str, tuple[tuple[object, ...], str]] = {
    "sgx.debug": ((False,), "the host can read and change a debug enclave's memory"),
    "sgx.allowed_files": (([],), "the host can change these files unnoticed"),
    "sgx.file_check_policy": (("strict",), "the host can supply any file unchecked"),
    "sgx.enable_stats": ((False,), "statistics tell the host what the enclave is doing"),
    "sgx.vtune_profile": ((False,), "profiling shows the host where the enclave is executing"),
    "sgx.profile.enable": (("none",), "profiling shows the host where the enclave is executing"),
    "loader.log_level": (("none", "error"), "Gramine's log gives the host paths and arguments"),
    "sys.experimental__enable_flock": ((False,), "Gramine's flock is experimental"),
    "sys.allowed_ioctls": (([],), "ioctls copy enclave memory to the host, and its replies back"),
    "sys.debug__mock_syscalls": (([],), "mocked system calls report what did not happen"),
}
_SEAL_MASKS = {"flags_mask": 2**64 - 1, "xfrm_mask": 0xFFFF_FFFF_FFF9_FF1B, "misc_mask": 2**32 - 1}
_INSECURE = {
    "insecure__use_cmdline_argv": "the host chooses the arguments, which are not measured",
    "insecure__use_host_env": "the host chooses the environment, LD_PRELOAD included",
    "insecure__keys": "these keys are in the manifest, which the host can read",
    "insecure__allow_eventfd": "the host can forge and drop events",
    "insecure__disable_aslr": "addresses become predictable",
    "insecure__rpc_thread_num": "system calls go through queues in the host's memory",
    "insecure__allow_memfaults_without_exinfo": "the host can forge memory faults",
}


def lint(manifest: dict[str, Any]) -> list[Finding]:
    settings = dict(_flatten(manifest))
    findings = [finding for key, value in settings.items() for finding in _setting(key, value)]
    findings += _mounts(settings)
    for entry in _list(settings.get("sgx.trusted_files")):
        if not isinstance(entry, dict) or not entry.get("sha256"):
            uri = entry.get("uri") if isinstance(entry, dict) else entry
            problem = f"{uri} has no hash yet, so signing trusts whatever is there at the time"
            findings.append(Finding("warning", "sgx.trusted_files", problem, "List its SHA-256."))
    if settings.get("sgx.remote_attestation") != "dcap":
        problem = "the enclave cannot get a quote, so nobody can verify it"
        findings.append(Finding("warning", "sgx.remote_attestation", problem, 'Set it to "dcap".'))
    return sorted(findings, key=lambda finding: finding.severity)


def _setting(key: str, value: object) -> Iterator[Finding]:
    path = key.split(".")
    if key in _SAFE_VALUES:
        safe, problem = _SAFE_VALUES[key]
        if not any(type(value) is type(allowed) and value == allowed for allowed in safe):
            yield Finding("error", key, problem, "Remove it.")
    elif path[:2] == ["loader", "env"]:
        if path[3:] == ["passthrough"] and value is not False:
            yield Finding("error", key, "the host chooses this variable", "Give it a value.")
    elif insecure := next((part for part in path if "insecure__" in part), None):
        if value not in (False, 0):
            problem = _INSECURE.get(insecure, "Gramine marks this option as insecure")
            yield Finding("error", key, problem, "Remove it.")
    elif path[:2] == ["sgx", "profile"]:
        yield Finding("error", key, _SAFE_VALUES["sgx.profile.enable"][1], "Remove it.")
    elif path[:2] == ["sgx", "seal_key"] and _number(value) != _SEAL_MASKS.get(path[-1], -1):
        problem = "a changed mask lets enclaves with other attributes derive the sealing key"
        yield Finding("error", key, problem, "Remove it.")
    elif key == "sys.enable_sigterm_injection" and value is not False:
        yield Finding("warning", key, "the host can interrupt the workload", "Remove it if unused.")


def _mounts(settings: dict[str, Any]) -> Iterator[Finding]:
    root = {"type": settings.get("fs.root.type"), "path": "/"}
    mounts = [mount for mount in _list(settings.get("fs.mounts")) if isinstance(mount, dict)]
    for key, mount in (("fs.root", root), *(("fs.mounts", mount) for mount in mounts)):
        if mount.get("type") == "untrusted_shm":
            problem = f"{mount.get('path')} is memory that the host can read and write"
            yield Finding("error", key, problem, "Remove the mount.")
        elif mount.get("type") == "encrypted":
            problem = f"the host can roll {mount.get('path')} back to an older state"
            yield Finding("warning", key, problem, "Keep nothing there that must be fresh.")
    if root["type"] is None and "fs.root.uri" not in settings:
        problem = "the default root shows the workload the host's working folder"
        yield Finding("warning", "fs.root", problem, 'Set fs.root.type = "tmpfs".')


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name.replace(".", "_")  # a quoted dot must not pass for nesting
        yield from _flatten(value, f"{key}.") if isinstance(value, dict) else [(key, value)]


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _number(value: object) -> int | None:
    try:
        return int(str(value), 16)
    except ValueError:
        return None
