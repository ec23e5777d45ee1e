"""Usage: python -c "$(cat compiler.py)" PREFIX [--review] < ZIP

Unpacks a zip and compiles its modules, on the base's own interpreter. Nothing in the zip is run.
For each file it prints a line of JSON, the file's bytes, and its bytecode. Uploads go through this
in the jail, so a flaw in a zip or Python parser reaches nothing. It imports nothing of ours.
"""

import ast
import io
import json
import marshal
import stat
import sys
import warnings
import zipfile
from collections.abc import Iterator

MAX_FILES = 50_000
MAX_UNPACKED = 4 << 30
MAX_FILE = 1 << 30

_NO_PROCESSES = "cannot work: an enclave is one process, so use threads"
_UNMEASURED = "runs code that is not measured"
_THREADS = ("multiprocessing.pool.ThreadPool", "multiprocessing.dummy.Pool")
_REVIEW = {
    **dict.fromkeys(("multiprocessing", "subprocess", "pty"), _NO_PROCESSES),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.system", "os.popen"), _NO_PROCESSES),
    **dict.fromkeys(("os.posix_spawn", "os.posix_spawnp"), _NO_PROCESSES),
    **{
        f"os.{verb}{form}{ending}": _NO_PROCESSES
        for verb in ("exec", "spawn")
        for form in "lv"
        for ending in ("", "e", "p", "pe")
    },
    **dict.fromkeys(
        ("asyncio.create_subprocess_exec", "asyncio.create_subprocess_shell"), _NO_PROCESSES
    ),
    "concurrent.futures.ProcessPoolExecutor": _NO_PROCESSES,
    "concurrent.futures.process.ProcessPoolExecutor": _NO_PROCESSES,
    **dict.fromkeys(("exec", "eval", "builtins.exec", "builtins.eval"), _UNMEASURED),
    **dict.fromkeys(
        ("pickle.load", "pickle.loads", "marshal.loads", "runpy.run_path"),
        "can run code that is not measured",
    ),
}


def review(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """An aid to authors and reviewers, and no guard: code can always hide such calls."""
    names = {name: name for name in ("exec", "eval")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if not getattr(node, "level", 0) else ():
                full, top = origin + alias.name, alias.name.partition(".")[0]
                names[alias.asname or top] = full if alias.asname or origin else top
                if (package := full.partition(".")[0]) in _REVIEW and full not in _THREADS:
                    yield node.lineno, f"{package} {_REVIEW[package]}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            function, attributes = node.func, ""
            while isinstance(function, ast.Attribute):
                attributes = f".{function.attr}{attributes}"
                function = function.value
            if isinstance(function, ast.Name) and function.id in names:
                called = names[function.id] + attributes
                if called in _REVIEW:
                    yield node.lineno, f"{called} {_REVIEW[called]}"


def members(archive: zipfile.ZipFile) -> Iterator[tuple[str, bytes]]:
    files = sorted(
        (member for member in archive.infolist() if not member.is_dir()),
        key=lambda member: member.filename,
    )
    # zipfile never gives more than the size that an entry declares, so these sums are binding.
    if len(files) > MAX_FILES or sum(file.file_size for file in files) > MAX_UNPACKED:
        raise ValueError(f"it unpacks to over {MAX_FILES} files or {MAX_UNPACKED >> 30} GiB")
    for file in files:
        if file.file_size > MAX_FILE:
            raise ValueError(f"{file.filename!r} unpacks to over {MAX_FILE >> 30} GiB")
        if stat.S_IFMT(file.external_attr >> 16) not in (0, stat.S_IFREG):
            raise ValueError(f"{file.filename!r} is a link or a device")
    for file in files:
        yield installed_path(file.filename), archive.read(file)


def installed_path(name: str) -> str:
    """A wheel's NAME.data/purelib and platlib go beside its other packages."""
    top, _, rest = name.partition("/")
    scheme, _, path = rest.partition("/")
    return path if top.endswith(".data") and scheme in ("purelib", "platlib") else name


def emit(header: dict[str, object], *parts: bytes) -> None:
    line = json.dumps(header | {"sizes": [len(part) for part in parts]}).encode()
    sys.stdout.buffer.writelines((line, b"\n", *parts))


def main(prefix: str, reviewing: bool) -> None:
    warnings.simplefilter("ignore")
    with zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())) as archive:
        for path, content in members(archive):
            bytecode, findings = b"", []
            try:
                if path.endswith(".py") and reviewing:
                    findings = sorted(set(review(ast.parse(content))))
                elif path.endswith(".py"):
                    code = compile(content, f"{prefix}/{path}", "exec", dont_inherit=True)
                    bytecode = marshal.dumps(code)
            except (SyntaxError, ValueError, RecursionError) as error:
                line, problem = getattr(error, "lineno", 1), getattr(error, "msg", error)
                findings = [(line or 1, f"it cannot be imported: {problem}")]
            emit({"path": path, "findings": findings}, content, bytecode)


if __name__ == "__main__":
    try:
        main(sys.argv[1], "--review" in sys.argv)
    except Exception as failure:
        emit({"error": str(failure)[:300] or type(failure).__name__})
    else:
        emit({"done": True})
