import json
from datetime import date

import pytest

from strongroom_attestation import sigstruct
from strongroom_proto.errors import StrongroomError
from tests.shared import names_in, shared


@pytest.mark.parametrize("name", names_in("vectors/mrenclave", "*.view.json"))
def test_reads_what_gramine_signed(name):
    view = json.loads(shared(f"vectors/mrenclave/{name}").read_text())
    signed = shared(f"vectors/mrenclave/{name.removesuffix('.view.json')}.sig").read_bytes()
    found = sigstruct.read(signed)
    assert (found.mrenclave.hex(), found.mrsigner.hex()) == (view["mr_enclave"], view["mr_signer"])
    assert found.debug == view["debug_enclave"]


@pytest.fixture(scope="module")
def key():
    return sigstruct.generate_key()


@pytest.mark.parametrize("name", names_in("vectors/mrenclave", "*.manifest.sgx"))
def test_signs_the_same_fields_as_gramine(key, name):
    manifest = shared(f"vectors/mrenclave/{name}").read_bytes()
    theirs = shared(f"vectors/mrenclave/{name.partition('.')[0]}.sig").read_bytes()
    mrenclave = sigstruct.read(theirs).mrenclave
    ours = sigstruct.sign(key, mrenclave, manifest, date(2025, 6, 12))
    assert (ours[:128], ours[900:1040]) == (theirs[:128], theirs[900:1040])
    assert sigstruct.read(ours).mrenclave == mrenclave


def test_no_changed_byte_is_accepted():
    signed = shared("vectors/mrenclave/production-enclave.sig").read_bytes()
    assert sigstruct.read(signed).mrenclave.hex().startswith("f78170fe")
    for at in range(len(signed)):
        with pytest.raises(StrongroomError):
            sigstruct.read(signed[:at] + bytes([signed[at] ^ 1]) + signed[at + 1 :])
