"""An agent that tries the standard library's ordinary calls. It also runs as a plain script.

Each probe is given an empty folder. The working folder is the project, as `test_parity` makes it.
"""

import asyncio
import concurrent.futures
import ctypes.util
import datetime
import dbm.dumb
import errno
import fcntl
import filecmp
import gc
import getpass
import glob
import grp
import importlib
import io
import json
import locale
import logging.handlers
import mimetypes
import mmap
import multiprocessing.pool
import os
import pathlib
import pickle
import pkgutil
import pwd
import resource
import runpy
import select
import shelve
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import tokenize
import uuid
import zipfile
from contextlib import ExitStack, chdir, closing

PROBES = {}
# What cannot work, and so must raise under every backend.
REFUSED = {
    "fork": lambda tmp: os.fork(),
    "subprocess": lambda tmp: subprocess.run([sys.executable]),
    "process pool": lambda tmp: multiprocessing.Pool(1),
    "symbolic link": lambda tmp: os.symlink("a", tmp / "b"),
    "hard link": lambda tmp: os.link(written(tmp / "a"), tmp / "b"),
    "named pipe": lambda tmp: os.mkfifo(tmp / "a"),
    "flock": lambda tmp: fcntl.flock(written(tmp / "a").open(), fcntl.LOCK_EX),
    "extended attribute": lambda tmp: os.setxattr(written(tmp / "a"), "user.a", b""),
    "load average": lambda tmp: os.getloadavg(),
    "changing a limit": lambda tmp: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    "network socket": lambda tmp: socket.SocketType(),
    "datagram pair": lambda tmp: socket.socketpair(type=socket.SOCK_DGRAM),
    "writing to the project": lambda tmp: open("a.txt", "a"),  # noqa: SIM115
    "adding to the project": lambda tmp: os.mkdir("new"),
    "removing from the project": lambda tmp: os.remove("a.txt"),
    "writing a read-only file": lambda tmp: io.FileIO(read_only(tmp / "a"), "w"),
    "second writable map": lambda tmp: [mapped(written(tmp / "a")), mapped(tmp / "a", "r+b")],
    "resizing a map": lambda tmp: mapped(written(tmp / "a")).resize(8192),
    "seeking a hole": lambda tmp: written(tmp / "a").open("rb").seek(0, os.SEEK_HOLE),
    "seeking data": lambda tmp: os.lseek(os.open("a.txt", os.O_RDONLY), 0, os.SEEK_DATA),
}


def probe(function):
    PROBES[function.__name__] = function
    return function


def written(path, text="...."):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def read_only(path):
    written(path).chmod(0o444)
    return path


def mapped(path, mode="r+b", **options):
    with open(path, mode) as file:
        return mmap.mmap(file.fileno(), 0, **options)


def tree(top):
    files = (path for path in pathlib.Path(top).rglob("*") if path.is_file())
    return sorted((str(path.relative_to(top)), path.read_text()) for path in files)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


@probe
def project_is_listed(tmp):
    walked = sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk("sub"))
    by_descriptor = [sorted(files) for _, _, files, _ in os.fwalk("sub")]
    entries = sorted((it.name, it.path, it.is_dir(), it.is_file()) for it in os.scandir("sub"))
    return walked, by_descriptor, entries, sorted(glob.glob("**/*.txt", recursive=True))


@probe
def project_is_described(tmp):
    with open("a.txt") as file:
        same = os.path.samestat(os.fstat(file.fileno()), os.stat("sub/../a.txt"))
        described = file.name, file.mode, file.read()
    sizes = os.path.getsize("a.txt"), os.path.samefile("a.txt", "b.txt")
    kinds = os.path.isdir("sub"), os.path.islink("sub"), os.access("a.txt", os.R_OK)
    return same, described, sizes, kinds, os.listdir(b"sub/deep")[0].decode()


@probe
def project_errors(tmp):
    calls = open, os.stat, os.listdir, os.readlink, os.chdir
    paths = "missing", "a.txt/below", ""
    return [outcome(call, path) for call in calls for path in paths] + [
        outcome(open, "sub"),
        outcome(os.listdir, "a.txt"),
        outcome(os.mkdir, "sub"),
    ]


@probe
def every_part_of_a_path_counts(tmp):
    def answers():
        paths = "a.txt/", "a.txt/.", "a.txt/../a.txt", "missing/../a.txt", "missing/..", "missing/"
        paths += "sub/", "sub/.", "./sub//deep/../../a.txt"
        calls = os.stat, os.listdir, io.FileIO, open, lambda path: os.access(path, os.R_OK)
        found = [outcome(call, path) for path in paths for call in calls]
        return [each if isinstance(each, str | bool) else "found" for each in found]

    in_project = answers()
    with chdir(tmp):
        written(tmp / "a.txt"), os.mkdir("new/"), os.mkdir("new/deep"), os.rename("new/", "sub/")
        return in_project, answers(), outcome(os.rename, "sub", "missing/../other")


@probe
def entry_keeps_its_type_and_first_stat(tmp):
    inode = written(tmp / "a").stat().st_ino
    (tmp / "b").mkdir()
    file, folder = sorted(os.scandir(tmp), key=os.fspath)
    written(tmp / "a", "12")
    first = file.stat().st_size
    os.remove(file), os.rmdir(folder)
    sizes = first, file.stat().st_size, file.stat(follow_symlinks=False).st_size
    kinds = [(entry.is_file(), entry.is_dir(), entry.is_symlink()) for entry in (file, folder)]
    return sizes, kinds, file.inode() == inode, outcome(folder.stat)


@probe
def packed_module_is_a_file(tmp):
    folder = os.path.dirname(json.__file__)
    with tokenize.open(f"{folder}/../json/tool.py") as source, ExitStack() as stack:
        whole = len(source.read()) == os.path.getsize(f"{folder}/tool.py")
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        copy = shutil.copy("tool.py", tmp)
    modules = [module.name for module in pkgutil.iter_modules([folder])]
    return whole, modules, filecmp.cmp(copy, f"{folder}/tool.py"), "main" in runpy.run_path(copy)


@probe
def copies_can_be_written(tmp):
    shutil.copytree("sub", tmp / "sub")
    for path in shutil.copy("a.txt", tmp), shutil.copy2("b.txt", tmp), tmp / "sub/deep/d.txt":
        with open(path, "a") as file:
            file.write("+")
    written(tmp / "sub/new")
    return tree(tmp)


@probe
def times_are_kept(tmp):
    os.utime(path := written(tmp / "a"), (1e9, 1_234_567_890.5))
    copy = pathlib.Path(shutil.copy2(path, tmp / "b")).rename(tmp / "c")
    kept = copy.stat().st_mtime, copy.stat().st_mtime_ns, copy.stat()[8]
    written(copy)
    path.touch()
    return kept, [abs(it.stat().st_mtime - time.time()) < 60 for it in (copy, path)]


@probe
def newer_file_has_a_later_time(tmp):
    for name in "cab":
        written(tmp / name)
        time.sleep(0.02)
    return [path.name for path in sorted(tmp.iterdir(), key=os.path.getmtime)]


@probe
def modes_are_kept(tmp):
    (path := written(tmp / "a")).chmod(0o750)
    os.close(os.open(tmp / "b", os.O_CREAT | os.O_WRONLY, 0o400))
    modes = [stat.filemode(os.stat(it).st_mode) for it in (shutil.copy(path, tmp / "c"), tmp / "b")]
    (tmp / "b").chmod(0o600)
    return modes, os.access(path, os.X_OK), written(tmp / "b").read_text()


@probe
def files_are_compared(tmp):
    pair = written(tmp / "a", "100"), written(tmp / "b", "100")
    equal = filecmp.cmp(*pair)
    time.sleep(0.02)
    written(tmp / "b", "900")
    return equal, filecmp.cmp(*pair), filecmp.cmp("a.txt", "b.txt")


@probe
def folders_are_moved(tmp):
    written(tmp / "a/b/c"), written(tmp / "full/d"), (tmp / "empty").mkdir()
    os.rename(tmp / "a", tmp / "e")
    os.replace(tmp / "e", tmp / "empty")
    shutil.move(tmp / "empty", tmp / "moved")
    pairs = ("moved", "full"), ("moved", "moved/b/x"), ("moved", "full/d"), ("full/d", "moved")
    return [outcome(os.rename, tmp / old, tmp / new) for old, new in pairs], tree(tmp)


@probe
def folder_in_use_is_moved(tmp):
    with chdir(written(tmp / "a/b/c").parent):
        descriptor, [entry] = os.open("..", os.O_RDONLY), os.scandir()
        os.rename(tmp / "a", tmp / "d")
        written(pathlib.Path("new"))
        found = os.path.relpath(os.getcwd(), tmp), entry.stat().st_size, os.listdir(descriptor)
    same = os.path.samestat(os.fstat(descriptor), os.stat(tmp / "d"))
    os.remove("b/c", dir_fd=descriptor)
    os.close(descriptor)
    return found, same, tree(tmp)


@probe
def working_folder_is_removed(tmp):
    (tmp / "a").mkdir(), (tmp / "b").mkdir()
    with chdir(tmp / "a"):
        os.rmdir(tmp / "a")
        os.rename(tmp / "b", tmp / "c")
        os.mkdir(tmp / "a")
        return outcome(os.getcwd), outcome(open, "new", "w"), sorted(os.listdir(tmp))


@probe
def folders_are_removed(tmp):
    written(tmp / "a/b/c").chmod(0o444)
    refused = outcome(os.rmdir, tmp / "a")
    shutil.rmtree(tmp / "a")
    with tempfile.TemporaryDirectory(dir=tmp) as folder:
        written(pathlib.Path(folder, "d/e"))
    return refused, os.listdir(tmp), written(tmp / "a/b/c").read_text()


@probe
def archives(tmp):
    for kind in ("zip", "gztar", "xztar"):
        shutil.unpack_archive(shutil.make_archive(tmp / "out/a", kind, "sub"), tmp / "in" / kind)
    with tarfile.open(tmp / "b.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("old"), io.BytesIO())
    with tarfile.open(tmp / "b.tar") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp)
    with zipfile.ZipFile(tmp / "c.zip", "w") as archive:
        archive.write("a.txt")
    return tree(tmp / "in"), (tmp / "old").stat().st_mtime, archive.namelist()


@probe
def what_is_cut_off_is_gone(tmp):
    with open(written(tmp / "a", "x" * 100), "wb") as file:
        file.seek(10)
        file.write(b"y")
    with open(written(tmp / "b", "x" * 100), "r+b") as file:
        file.truncate(70)
        file.truncate(90)
    os.truncate(written(tmp / "c", "x" * 100), 3)
    os.truncate(tmp / "c", 9)
    with open(written(tmp / "d", "x" * 100), "ab") as file:
        file.truncate(0)
        file.truncate(5)
    with open(written(tmp / "e", "x" * 12), "ab") as file:
        file.truncate(2)
    with open(tmp / "e", "r+b") as file:
        file.seek(8)
        file.write(b"y")
    return tree(tmp)


@probe
def raw_file_is_emptied(tmp):
    for mode in ("w", "w+", "r+", "a"):
        with io.FileIO(written(tmp / mode, "x" * 20), mode) as file:
            os.pwrite(file.fileno(), b"y", 10)
    descriptor = os.open(written(tmp / "kept"), os.O_WRONLY)
    with io.FileIO(written(tmp / "only named"), "w", opener=lambda *_: descriptor) as file:
        return tree(tmp), os.path.basename(file.name)


@probe
def appended_records_stay_whole(tmp):
    def append(letter):
        with open(tmp / "log", "ab", buffering=0) as file:
            for _ in range(200):
                file.write(letter * 500 + b"\n")
                os.writev(file.fileno(), [letter] * 500 + [b"\n"])

    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        list(executor.map(append, [b"a", b"b"]))
    lines = (tmp / "log").read_text().splitlines()
    return lines.count("a" * 500), lines.count("b" * 500)


@probe
def open_modes(tmp):
    path = written(tmp / "a")
    with open(path, "a+") as file:
        file.write("b")
        file.seek(0)
        appended = file.read()
    with open(path) as file:
        os.replace(written(tmp / "b", "new"), path)
        old = file.read()
    errors = outcome(open, path, "x"), outcome(open, tmp, "w"), outcome(open, tmp / "no/a", "w")
    with open(os.devnull, "w") as file:
        file.write("a")
    return appended, old, errors, path.read_text()


@probe
def temporary_files(tmp):
    found = []
    for kind in tempfile.TemporaryFile, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile:
        with kind(dir=tmp) as file:
            file.write(b"abc")
            file.flush()
            os.fsync(file.fileno())
            file.truncate(2)
            found.append(os.fstat(file.fileno()).st_size)
    return found, os.listdir(tmp)


@probe
def many_open_files(tmp):
    with ExitStack() as stack:
        paths = [*(tmp / str(number) for number in range(475)), *["a.txt"] * 475]
        return len([stack.enter_context(open(it, "r" if it == "a.txt" else "w")) for it in paths])


@probe
def map_and_file_agree(tmp):
    with open(path := written(tmp / "a"), "r+b", buffering=0) as file:
        writer, reader = mmap.mmap(file.fileno(), 0), mapped(path, access=mmap.ACCESS_READ)
        writer[:1] = b"A"
        seen = [file.read(2), reader[:]]
        file.write(b"B")
        with memoryview(writer) as view:
            view[3:] = b"C"
        seen += [path.read_bytes(), writer[:], mapped("a.txt", "rb", access=mmap.ACCESS_READ)[:]]
    return [each.decode() for each in seen]


@probe
def write_beside_a_map_loses_nothing(tmp):
    path = written(tmp / "a")
    with open(path, "r+b", buffering=0) as file, memoryview(mapped(path)) as view:
        view[:2] = b"AA"
        seen = file.read(4)
        view[2:] = b"BB"
        file.write(b"+")
        whole = path.read_text()
        os.replace(written(tmp / "b"), path)
        return seen.decode(), bytes(view).decode(), whole, mapped(path)[:].decode()


@probe
def map_that_is_garbage_is_written(tmp):
    cycle = [memoryview(mapped(written(tmp / "a")))]
    cycle[0][:1] = b"A"
    cycle.append(cycle)
    del cycle
    gc.collect()
    with mapped(tmp / "a") as again:
        return [again[:].decode()]


@probe
def mapped_file_is_rewritten(tmp):
    path = written(tmp / "a", "x" * 20_000)
    with open(path, "r+b") as file, memoryview(mapped(path)) as view:
        view[5:7] = b"AA"
        os.writev(copy := os.dup(file.fileno()), [b"B"])
        os.close(copy)
        start = path.read_text()[:8]
        os.truncate(path, 100)
        return start, len(path.read_text()), written(path, "new").read_text()


@probe
def descriptor_forgets_its_file_when_closed(tmp):
    written(tmp / "a").unlink()
    with io.FileIO(tmp / "a", "w") as file:
        return [os.fstat(file.fileno()).st_nlink]


@probe
def file_keeps_its_identity(tmp):
    with open(path := written(tmp / "a")) as file:
        path.chmod(0o640)
        before = path.stat()
        moved, new = path.rename(tmp / "b"), written(path)
        same = [os.path.samestat(before, it) for it in (moved.stat(), new.stat())]
        moved.unlink()
        after = os.fstat(file.fileno())
    return same, os.path.samestat(before, after), after.st_nlink, stat.filemode(after.st_mode)


@probe
def every_write_moves_the_time(tmp):
    os.utime(path := written(tmp / "a"), (1e9, 1e9))
    times = [path.stat().st_mtime]
    with open(path, "r+b", buffering=0) as file:
        for _ in range(3):
            time.sleep(0.02)
            file.write(b"x")
            times.append(path.stat().st_mtime)
    return [times == sorted(set(times))]


@probe
def only_a_change_moves_the_time(tmp):
    names = "read", "flush", "close", "drop", "nothing", "refused", "view", "raw"
    for name in names:
        os.utime(written(tmp / name), (1e9, 1e9))
    maps = {name: mapped(tmp / name) for name in ("read", "flush", "close", "drop", "view")}
    time.sleep(1.05)  # Gramine's own times are in whole seconds
    (tmp / "read").read_text(), maps["flush"].flush(), maps.pop("drop")
    with maps["close"], maps["view"], memoryview(maps["view"]) as view:
        view[:1] = b"A"
    with open(tmp / "nothing", "r+b", buffering=0) as file, open(tmp / "refused") as reader:
        file.write(b""), os.write(file.fileno(), b""), outcome(os.write, reader.fileno(), b"a")
    with io.FileIO(tmp / "raw", "r+") as file:
        file.write(b"a")
        os.utime(tmp / "raw", (1e9, 1e9))
        file.write(b"b")
    return {name: (tmp / name).stat().st_mtime != 1e9 for name in names}, tree(tmp)


@probe
def sqlite_in_the_project(tmp):
    shutil.copytree("db", tmp / "db")  # which is all that a plain script may change
    top = "db" if "strongroom_enclave" in sys.modules else tmp / "db"
    names = (f"{top}/clean.db", False), (f"file:{top}/clean.db?mode=ro", True)
    found = []
    for name, uri in (*names, (pathlib.Path(top, "live.db"), False)):
        with closing(sqlite3.connect(name, uri=uri)) as db:
            found += db.execute("select sum(x) from t").fetchone()
    return found


@probe
def sqlite_with_a_long_log(tmp):
    path = tmp / "a ?#%.db"
    with closing(sqlite3.connect(path)) as db, closing(sqlite3.connect(path)) as other:
        mode = db.execute("pragma journal_mode = wal").fetchone()
        db.executescript("pragma wal_autocheckpoint = 0; create table t (x, y)")
        for part in range(3):
            db.executemany("insert into t values (?, zeroblob(4000))", [(part,)] * 2000)
            db.commit()
        return mode, other.execute("select count(*), sum(x) from t").fetchone()


@probe
def shelf_and_rotating_log(tmp):
    with shelve.Shelf(dbm.dumb.open(tmp / "shelf")) as shelf:
        shelf["a"] = 1
    with closing(logging.handlers.RotatingFileHandler(tmp / "log", "a", 4, 2)) as handler:
        for word in ("one", "two", "six"):
            handler.emit(logging.makeLogRecord({"msg": word}))
    return sorted(os.listdir(tmp))


@probe
def module_written_at_run_time(tmp):
    sys.path.append(str(tmp))
    values = []
    for name in ("first_written", "second_written"):
        time.sleep(0.02)
        written(tmp / f"{name}.py", f"VALUE = {len(name)}")
        values.append(importlib.import_module(name).VALUE)
    return values


@probe
def pools_and_locks(tmp):
    with multiprocessing.pool.ThreadPool(3) as pool:
        mapped = pool.map(abs, [-1, -2])
    with concurrent.futures.ThreadPoolExecutor() as executor:
        queue, event = multiprocessing.Queue(), multiprocessing.Event()
        executor.submit(lambda: (queue.put(3), event.set()))
        got = queue.get(timeout=10), event.wait(10)
    lock, again = multiprocessing.Lock(), multiprocessing.RLock()
    with lock, again, again:
        return mapped, got, lock.acquire(timeout=0.01), multiprocessing.Semaphore(2).get_value()


@probe
def waiting(tmp):
    reader, writer = os.pipe()
    os.write(writer, b"a")
    rang = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: rang.set())
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(0.05)
    with open(written(tmp / "a"), "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
    ready = select.select([reader], [], [], 1)[0] == [reader]
    return ready, rang.wait(10), asyncio.run(asyncio.to_thread(int))


@probe
def deep_recursion_in_a_thread(tmp):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return len(repr(executor.submit(json.loads, "[" * 900 + "]" * 900).result()))


@probe
def local_time(tmp):
    moment = 1782936000
    found = [time.ctime(moment), time.tzname, time.timezone]
    for zone in ("America/New_York", "EST5", os.environ["TZ"]):
        os.environ["TZ"] = zone
        time.tzset()
        found += [time.strftime("%H %Z", time.localtime(it)) for it in (moment, 0)]
    return found


@probe
def clocks_agree(tmp):
    class Moment(datetime.datetime):
        clock = time.time

    readings = [
        Moment.now().timestamp(),
        Moment.today().timestamp(),
        Moment.now(tz=datetime.UTC).timestamp(),
        Moment.utcnow().replace(tzinfo=datetime.UTC).timestamp(),
        time.mktime(time.localtime()),
        time.mktime(time.strptime(time.ctime())),
        time.time_ns() / 1e9,
        Moment.now().clock(),
        pickle.loads(pickle.dumps(time.time))(),
    ]
    return max(readings) - min(readings) < 30, type(Moment.now()).__name__


@probe
def usage(tmp):
    sum(range(1_000_000))
    used = resource.getrusage(resource.RUSAGE_SELF)
    seconds = used.ru_utime, time.process_time(), time.thread_time(), os.times().user
    seconds += (time.clock_gettime(time.CLOCK_PROCESS_CPUTIME_ID),)
    return [0 < each < 3600 for each in seconds], 1 << 10 < used.ru_maxrss < 1 << 22


@probe
def who_and_where(tmp):
    user = pwd.getpwuid(os.getuid())
    names = getpass.getuser(), user.pw_name, grp.getgrgid(os.getgid()).gr_name
    owner = written(tmp / "a").owner() == user.pw_name
    host = socket.gethostname() == os.uname().nodename
    return all(names), owner, host, os.path.isdir(os.path.expanduser("~")), uuid.uuid1().version


@probe
def system_data(tmp):
    libraries = [ctypes.util.find_library(name) for name in ("c", "m", "z", "nothing")]
    ctypes.CDLL(libraries[1])
    kinds = [mimetypes.guess_type(f"a.{ending}")[0] for ending in ("xlsx", "docx", "csv", "pdf")]
    return libraries, kinds, locale.setlocale(locale.LC_ALL, "C.UTF-8"), outcome(exit_code)


def exit_code():
    try:
        quit(3)
    except SystemExit as ending:
        return ending.code


def attempt(call):
    try:
        return call(pathlib.Path(tempfile.mkdtemp()))
    except Exception as error:
        return "OSError" if isinstance(error, OSError) and call in REFUSED.values() else repr(error)


def main(ctx):
    chosen = REFUSED if ctx and ctx.task["code"] == "refused" else PROBES
    return json.loads(
        json.dumps({name: attempt(call) for name, call in chosen.items()}, default=str)
    )


if __name__ == "__main__":
    print(json.dumps(main(None)))
