"""SIGSTRUCT: a signer's statement of which enclave may start, and with what attributes.

The layout is in Intel's Software Developer's Manual, volume 3D. All numbers are little-endian.
"""

import hashlib
import struct
from dataclasses import dataclass
from datetime import date
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from strongroom_attestation.dcap.quote import DEBUG_FLAG
from strongroom_attestation.manifest import read_manifest, sgx_table
from strongroom_proto.errors import Code, StrongroomError

MODE_64_BIT = 0b100
_INITIALISED = 0b1

_KEY_SIZE, _EXPONENT = 384, 3
_HEADERS = (
    bytes.fromhex("06000000e10000000000010000000000"),
    bytes.fromhex("01010000600000006000000001000000"),
)
_HEAD = struct.Struct("<16s4xI16s88x")  # header, date, second header
_BODY = struct.Struct("<II20xQQQQ32s32xHH")  # MISCSELECT, attributes, masks, MRENCLAVE, ids
_WHOLE = struct.Struct(f"<{_HEAD.size}s384sI384s{_BODY.size}s12x384s384s")
_XFRM, _XFRM_MASK = 0b11, 0xFFFF_FFFF_FFF9_FF1B  # x87 and SSE; AVX, AVX-512 and AMX left open
_FEATURES = {"avx": 0x4, "avx512": 0xE4, "amx": 0x60000, "mpx": 0x18, "pkru": 0x200}


@dataclass(frozen=True)
class Sigstruct:
    """One whose signature has been checked."""

    mrenclave: bytes
    mrsigner: bytes
    product_id: int
    svn: int
    misc_select: int
    flags: int
    xfrm: int

    @property
    def debug(self) -> bool:
        return bool(self.flags & DEBUG_FLAG)

    @property
    def reported_flags(self) -> int:
        """As the enclave's reports have them, once the processor has started it."""
        return self.flags | _INITIALISED


def generate_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(_EXPONENT, _KEY_SIZE * 8)


def sign(key: rsa.RSAPrivateKey, mrenclave: bytes, manifest: bytes, day: date) -> bytes:
    numbers = key.public_key().public_numbers()
    if (key.key_size, numbers.e) != (_KEY_SIZE * 8, _EXPONENT):
        message = "SGX signs only with RSA-3072 keys whose exponent is 3."
        hint = "Make one with `strongroom image key`."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    head = _HEAD.pack(_HEADERS[0], int(f"{day:%Y%m%d}", 16), _HEADERS[1])
    body = _body(mrenclave, manifest)
    signature = int.from_bytes(key.sign(head + body, padding.PKCS1v15(), hashes.SHA256()))
    return _assemble(head, body, numbers.n, signature)


def read_for(data: bytes, mrenclave: bytes, manifest: bytes) -> Sigstruct:
    """Also check that it is for this image, with exactly the attributes that its manifest asks."""
    found = read(data)
    if _WHOLE.unpack(data)[4] != _body(mrenclave, manifest):
        is_same_code = found.mrenclave == mrenclave
        problem = "with other attributes" if is_same_code else f"not {mrenclave.hex()}"
        message = f"The SIGSTRUCT is for {found.mrenclave.hex()}, {problem}."
        raise StrongroomError(
            Code.MEASUREMENT_MISMATCH,
            message,
            "Sign this exact image with `strongroom image sign`.",
        )
    return found


def signer_of(key: rsa.RSAPrivateKey) -> bytes:
    modulus = key.public_key().public_numbers().n
    return hashlib.sha256(modulus.to_bytes(_KEY_SIZE, "little")).digest()


@lru_cache(256)
def read(data: bytes) -> Sigstruct:
    """Check what the processor checks before it starts an enclave."""
    try:
        head, stored_modulus, _, stored_signature, body, _, _ = _WHOLE.unpack(data)
        modulus = int.from_bytes(stored_modulus, "little")
        key = rsa.RSAPublicNumbers(_EXPONENT, modulus).public_key()
        key.verify(stored_signature[::-1], head + body, padding.PKCS1v15(), hashes.SHA256())
        whole = _assemble(head, body, modulus, int.from_bytes(stored_signature, "little"))
        if _HEAD.unpack(head)[::2] != _HEADERS or whole != data:
            raise InvalidSignature
    except (InvalidSignature, ValueError, struct.error):
        message = "That is not a SIGSTRUCT with a valid signature."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, "Sign the image again.") from None
    misc_select, _, flags, xfrm, _, _, mrenclave, product_id, svn = _BODY.unpack(body)
    mrsigner = hashlib.sha256(stored_modulus).digest()
    return Sigstruct(mrenclave, mrsigner, product_id, svn, misc_select, flags, xfrm)


def _body(mrenclave: bytes, manifest: bytes) -> bytes:
    sgx = sgx_table(read_manifest(manifest))
    xfrm, mask = _XFRM, _XFRM_MASK
    for feature, bits in _FEATURES.items():
        wanted = sgx.get("cpu_features", {}).get(feature)
        if wanted in ("required", "disabled"):
            xfrm, mask = xfrm | bits if wanted == "required" else xfrm & ~bits, mask | bits
    flags = MODE_64_BIT | DEBUG_FLAG * bool(sgx.get("debug"))
    misc = bool(sgx.get("use_exinfo")), 2**32 - 1
    ids = sgx.get("isvprodid", 0), sgx.get("isvsvn", 0)
    return _BODY.pack(*misc, flags, xfrm, 2**64 - 1, mask, mrenclave, *ids)


def _assemble(head: bytes, body: bytes, modulus: int, signature: int) -> bytes:
    q1 = signature**2 // modulus  # these two spare the processor its divisions
    q2 = (signature**3 - q1 * signature * modulus) // modulus
    numbers = modulus, signature, q1, q2
    n, s, *helpers = (number.to_bytes(_KEY_SIZE, "little") for number in numbers)
    return _WHOLE.pack(head, n, _EXPONENT, s, body, *helpers)
