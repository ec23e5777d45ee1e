"""The measurement of an image, whose manifest lists the hash of every file in it.

MRENCLAVE is the SHA-256 of the steps by which the processor builds the enclave. Which pages there
are is Gramine's choice, so a layout belongs to one version of Gramine.
"""

import hashlib
import io
import re
import struct
import sys
from array import array
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from strongroom_attestation.manifest import read_manifest, sgx_table
from strongroom_proto.errors import Code, StrongroomError, quoted

GRAMINE_VERSIONS = ("1.9",)
MAX_ENCLAVE = 1 << 40

_PAGE = 4096
_R, _W, _X, _TCS, _REG = 1, 2, 4, 0x100, 0x200
_ELF_FLAGS = {4: _R, 2: _W, 1: _X}
_ENCLU = b"\x0f\x01\xd7"  # the instruction
_GIVE_THE_LOADER = "Give the path of Gramine's sgx/libpal.so as the loader."

# Gramine 1.9's layout.
_HEAP_START = 0x10000
_SSA_FRAME, _SSA_FRAMES, _REGISTERS = 4 * _PAGE, 2, 184
_STACK, _SIGNAL_STACK = 64 * _PAGE, 16 * _PAGE
_CANARY = 0xBADBADBADBAD
_TCS_PAGE = struct.Struct("<16xQ4xIQ16xQII")  # SSA, frame count, entry, GS base, both limits
_TLS_PAGE = struct.Struct("<QQ256xQQQ8xQQ8xQQ72xQQQ")


@dataclass(frozen=True)
class _Segment:
    address: int
    size: int
    flags: int
    content: bytes


def require_known(version: str) -> None:
    if version not in GRAMINE_VERSIONS:
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"The enclave layout of Gramine {quoted(version)} is not known.",
            f"Use Gramine {' or '.join(GRAMINE_VERSIONS)}, or make a base with --no-gramine.",
        )


@lru_cache(maxsize=64)
def measure(manifest: bytes, loader: bytes | None) -> bytes:
    """`loader` is Gramine's sgx/libpal.so. Without it, the result is one that SGX never reports."""
    if loader is None:
        return hashlib.sha256(b"strongroom simulated measurement v1\0" + manifest).digest()
    size, threads, edmm = _geometry(sgx_table(read_manifest(manifest)))
    entry, segments = _read_loader(loader)
    manifest += b"\0"

    # Areas are placed from the top down, in the order in which they are measured.
    manifest_at = size - _round_up(len(manifest))
    ssa_at = manifest_at - threads * _SSA_FRAMES * _SSA_FRAME
    tcs_at = ssa_at - threads * _PAGE
    tls_at = tcs_at - threads * _PAGE
    stacks_at = tls_at - threads * _STACK
    signal_stacks_at = stacks_at - threads * _SIGNAL_STACK
    loader_size = _round_up(max(segment.address + segment.size for segment in segments))
    loader_at = signal_stacks_at - loader_size
    if loader_at < _HEAP_START:
        raise _wrong(f"sgx.enclave_size is too small for {threads} threads")

    tcs, tls = b"", b""
    for thread in range(threads):
        ssa, own_tls = ssa_at + thread * _SSA_FRAMES * _SSA_FRAME, tls_at + thread * _PAGE
        signal_top = stacks_at - thread * _SIGNAL_STACK
        fields = ssa, _SSA_FRAMES, loader_at + entry, own_tls, 0xFFF, 0xFFF
        tcs += _TCS_PAGE.pack(*fields).ljust(_PAGE, b"\0")
        tls += _TLS_PAGE.pack(
            *(own_tls, _CANARY, size, tcs_at + thread * _PAGE, tls_at - thread * _STACK),
            *(signal_top - _SIGNAL_STACK, signal_top, ssa, ssa + _SSA_FRAME - _REGISTERS),
            *(len(manifest), _HEAP_START, loader_at),
        ).ljust(_PAGE, b"\0")

    log = _Log(size)
    log.add(manifest_at, size, _REG | _R, manifest)
    log.add(ssa_at, manifest_at, _REG | _R | _W)
    log.add(tcs_at, ssa_at, _TCS, tcs)
    log.add(tls_at, tcs_at, _REG | _R | _W, tls)
    for top, length in ((tls_at, _STACK), (stacks_at, _SIGNAL_STACK)):
        for thread in range(threads):
            log.add(top - (thread + 1) * length, top - thread * length, _REG | _R | _W)
    for part in segments:
        start, skipped = loader_at + part.address, part.address % _PAGE
        content = bytes(skipped) + part.content
        log.add(start - skipped, _round_up(start + part.size), part.flags, content)
    if not edmm:
        log.add_unmeasured(_HEAP_START, loader_at, _REG | _R | _W | _X)
    return log.digest()


class _Log:
    """The 64-byte records of ECREATE, EADD and EEXTEND (Intel's SDM, volume 3D)."""

    def __init__(self, size: int) -> None:
        self._hash = hashlib.sha256(struct.pack("<8sIQ44x", b"ECREATE", _SSA_FRAME // _PAGE, size))
        self.digest = self._hash.digest

    def add(self, start: int, end: int, flags: int, content: bytes = b"") -> None:
        content = content.ljust(end - start, b"\0")
        for at in range(start, end, 256):
            if at % _PAGE == 0:
                self._hash.update(struct.pack("<8sQQ40x", b"EADD", at, flags))
            piece = content[at - start : at - start + 256]
            self._hash.update(struct.pack("<8sQ48x256s", b"EEXTEND", at, piece))

    def add_unmeasured(self, start: int, end: int, flags: int) -> None:
        """A record for each page of the heap, which may have millions, so they are made in bulk."""
        for first in range(start, end, batch := _PAGE << 14):
            pages = array("Q", range(first, min(first + batch, end), _PAGE))
            if sys.byteorder == "big":
                pages.byteswap()
            records = array("Q", struct.pack("<8s8xQ40x", b"EADD", flags)) * len(pages)
            records[1::8] = pages
            self._hash.update(records)


def _geometry(sgx: dict[str, Any]) -> tuple[int, int, bool]:
    edmm, threads = sgx.get("edmm_enable", False), sgx.get("max_threads", 4)
    text = sgx.get("enclave_size", "1024G" if edmm else "256M")
    if not (match := re.fullmatch("([0-9]{1,15})([KMG]?)", text if isinstance(text, str) else "")):
        raise _wrong('sgx.enclave_size is not a size like "256M"')
    size = int(match[1]) << 10 * ("", "K", "M", "G").index(match[2])
    if size.bit_count() != 1 or size > MAX_ENCLAVE:
        raise _wrong("sgx.enclave_size is not a power of two, up to 1024G")
    if type(threads) is not int or not 0 < threads <= 4096 or not isinstance(edmm, bool):
        raise _wrong("sgx.max_threads is not from 1 to 4096, or sgx.edmm_enable is not a boolean")
    return size, threads, edmm


def _read_loader(loader: bytes) -> tuple[int, list[_Segment]]:
    try:
        elf = ELFFile(io.BytesIO(loader))
        segments = [_segment(header, loader) for header in elf.iter_segments("PT_LOAD")]
        if elf["e_machine"] != "EM_X86_64" or min(segment.address for segment in segments) >= _PAGE:
            raise ValueError
        tags = {
            tag["d_tag"]
            for segment in elf.iter_segments("PT_DYNAMIC")
            for tag in segment.iter_tags()  # type: ignore[attr-defined]
        }
    except (ELFError, ValueError, OverflowError):
        message = "The loader is not a whole, position-independent x86-64 ELF file."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _GIVE_THE_LOADER) from None
    # Nothing links a loader, and a named library that never leaves an enclave is some other one.
    if "DT_NEEDED" in tags or ("DT_SONAME" in tags and _ENCLU not in loader):
        message = "The loader is a program or library that is not made for SGX."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _GIVE_THE_LOADER)
    return elf["e_entry"], segments


def _segment(header: Any, loader: bytes) -> _Segment:
    content = loader[header["p_offset"] :][: header["p_filesz"]]
    if len(content) != header["p_filesz"] or header["p_memsz"] >> 28:
        raise ValueError
    flags = sum(ours for theirs, ours in _ELF_FLAGS.items() if header["p_flags"] & theirs)
    return _Segment(header["p_vaddr"], header["p_memsz"], _REG | flags, content)


def _round_up(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _wrong(problem: str) -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, f"The manifest cannot be measured: {problem}.")
