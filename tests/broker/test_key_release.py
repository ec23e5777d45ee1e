"""Release to enclaves that the broker did not launch, and the exceptions that policy can make."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from strongroom import Client
from strongroom_attestation import key_release
from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import Piece
from strongroom_host.broker.core.records.catalog import HeldCollateral
from strongroom_host.broker.core.records.runs import Nonce
from strongroom_proto.v1 import attestation_pb2, secret_pb2
from strongroom_proto.v1 import key_release_pb2 as pb
from strongroom_wire import handshake
from tests.shared import CHECKOUT
from tests.site import LONG_AGO, Site, fails, unique
from tests.spoils import NOW, REPORT, SPOILS, World, spoiled
from tests.streams import LARGE, read_slowly

VALUE = b"CANARY-" + os.urandom(16)
ENCLAVE = "--release", "--mrenclave", REPORT.mrenclave.hex()
DEBUG = replace(REPORT, attributes=b"\x07" + bytes(15))


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    site.simulated = site.vendor()
    # Once, as many tests change the collateral. Those skip on a sealed broker.
    with nullcontext() if site.stewards else site.opened() as site.installation:
        yield site.start("--no-worker")
    site.stop()


@pytest.fixture
def world(site):
    if site.installation:
        site.installation.run(lambda tx: tx.drop(*tx.every(HeldCollateral)))
    return World(site.simulated)


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


def add_secret(site, profile=None, value=VALUE, **fields):
    with site.connect(profile) as broker:
        request = secret_pb2.CreateSecretRequest(**{"name": unique("key"), **fields}, value=value)
        return f"secret:{broker.secrets.CreateSecret(request).secret.name}"


@pytest.fixture
def secret(site, do):
    do("grant", name := add_secret(site), *ENCLAVE)
    return name


def release(site, world, resource, profile=None, **options):
    with Client(profile, home=site.home) as client:
        got = client.release(resource, quote=lambda it: world.quote(report_data=it), **options)
        files = {}
        for path, piece in got.pieces:
            files[path] = files.get(path, b"") + piece
    return files or got.secret


def plant(site, world):
    """Straight into the store, past the checks of an import, which must not be the only ones."""
    if not site.installation:
        pytest.skip("It opens the broker's state from outside, which a sealed broker forbids.")
    given = asdict(world.collateral)
    held = []
    for piece, field in zip(
        World(site.simulated).collateral.pieces(),
        ("root_ca_crl", "pck_crl", "tcb_info", "qe_identity"),
        strict=True,
    ):
        name = piece.name.replace("sgx", world.report.tee)
        chain = given.get(f"{field}_issuer_chain", piece.chain)
        never, signature = LONG_AGO.replace(year=2999), given.get(f"{field}_signature", "")
        held.append(
            HeldCollateral(
                name, 1, Piece(name, 1, LONG_AGO, never, given[field], signature, chain), never
            )
        )
    site.installation.run(lambda tx: [*map(tx.put, held)])


def test_secret_goes_only_to_the_granted_enclave_of_the_granted_caller(site, world, do):
    secret, caller = add_secret(site), site.identity("caller").name
    with fails("POLICY_REFUSED") as caught:
        release(site, world, secret, caller)
    assert site.log()[-1]["decisions"][0]["permitted"] is False
    dry_run = "policy", "check", secret, "--release-to", REPORT.mrenclave.hex(), "--to", caller
    do(*dry_run, code=3)
    do(*caught.value.hint.partition("strongroom ")[2].split())
    do(*dry_run)
    assert release(site, world, secret, caller) == VALUE
    entry = site.log()[-1]
    assert entry["kind"] == "key.released"
    assert base64.b64decode(entry["quote"])[112:144] == REPORT.mrenclave
    with fails("POLICY_REFUSED"):
        release(site, world, secret)
    with fails("POLICY_REFUSED", "permitted measurement is 6d6d.* actual is 0000"):
        release(site, World(site.simulated, replace(REPORT, mrenclave=bytes(32))), secret, caller)
    do("revoke", secret, "--to", caller)
    with fails("POLICY_REFUSED"):
        release(site, world, secret, caller)
    stored = b"".join(it.read_bytes() for it in (site.home / "broker").glob("broker.db*"))
    assert not any(it in stored + site.output.encode() for it in (VALUE, VALUE.hex().encode()))


def test_dataset_comes_whole_and_only_in_the_version_granted(site, world, do):
    files = {"big": os.urandom(17 << 16), "empty": b"", "in/log.csv": b"a\n"}
    data = site.dataset(files)
    site.dataset(later := files | {"in/log.csv": b"a\nb\n"}, data, append=True)
    do("grant", data, *ENCLAVE, "--version", 1)
    assert release(site, world, f"{data}@1") == files
    with fails("POLICY_REFUSED", "version 1 is permitted"):
        release(site, world, data)
    do("grant", data, *ENCLAVE, "--max-runs", 1, "--replace")
    assert release(site, world, data) == later
    with fails("POLICY_REFUSED"):
        release(site, world, data)


def test_cut_ciphertext_is_an_error_and_not_a_shorter_file(site, world, do):
    do("grant", data := site.dataset(os.urandom(200_000)), *ENCLAVE)
    ((blob,),) = site.sql("SELECT blob FROM segments WHERE size = 200000")
    path = site.home / "broker/datasets" / blob
    path.chmod(0o600)
    os.truncate(path, path.stat().st_size - (200_000 % 65536 + 16))
    with fails("DATA_CORRUPT"):
        release(site, world, data)


def test_neither_a_grant_to_run_nor_a_permit_for_any_action_gives_a_release(site, world):
    data = site.granted()
    world.report = replace(REPORT, mrenclave=bytes.fromhex(site.scripted().mrenclave))
    with fails("POLICY_REFUSED"):
        release(site, world, data)
    site.set_policy(data, "permit (principal, action, resource);")
    with fails("POLICY_REFUSED", 'nothing permits this identity the action "release"'):
        release(site, world, data)
    site.set_policy(data, named := 'permit (principal, action == Action::"release", resource);')
    assert release(site, world, data) == {"a.csv": b"data"}
    site.set_policy(data, f"{named} forbid (principal, action, resource);")
    with fails("POLICY_REFUSED", "forbid"):
        release(site, world, data)


def test_operator_can_forbid_what_an_owner_permits(site, world, do, secret):
    before = do("policy", "show").out
    site.set_policy("", f'{before} forbid (principal, action == Action::"release", resource);')
    try:
        with fails("POLICY_REFUSED", "operator's policy"):
            release(site, world, secret)
    finally:
        site.set_policy("", before)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (f"--machine {'70' * 16}", f"--machine {'71' * 16}"),
        ("--min-evaluation 1", "--min-evaluation 2"),
        ("--min-svn 4", "--min-svn 5"),
        ("--product-id 3", "--product-id 0"),
        (f"--signer {'73' * 32}", f"--signer {'74' * 32}"),
    ],
)
def test_grant_can_pin_machines_evaluations_and_signers(site, world, do, right, wrong):
    signed = "--release", "--signer", "73" * 32, "--product-id", 3, "--min-svn", 0
    do("grant", secret := add_secret(site), *signed, *wrong.split())
    with fails("POLICY_REFUSED"):
        release(site, world, secret)
    do("grant", secret, *signed, *right.split(), "--replace")
    assert release(site, world, secret) == VALUE


@pytest.mark.parametrize(
    "options", ["--agent a", "--release", "--release --mrenclave 6d", f"--mrenclave {'6d' * 32}"]
)
def test_unclear_grant_is_refused(do, secret, options):
    assert do("grant", secret, *options.split(), "--json", code=2)["error"]["hint"]


def exchange(site, world, resource, *, asker=None, answerer=None, times=1, bind=None, **changes):
    """As a program in another language would: from docs/reference/formats.md, with X25519."""

    def digest(*parts):
        parts = (b"strongroom-key-release/1", *parts)
        return hashlib.sha512(b"".join(len(it).to_bytes(4, "big") + it for it in parts)).digest()

    key = X25519PrivateKey.generate()
    with site.connect(asker) as broker:
        nonce = broker.key_release.CreateChallenge(pb.CreateChallengeRequest()).nonce
    fields = {"nonce": nonce, "public_key": key.public_key().public_bytes_raw()}
    bound = bind(**fields) if bind else digest(b"report data", *fields.values(), resource.encode())
    fields |= {"resource": resource, "quote": world.quote(report_data=bound)}
    with site.connect(answerer) as broker:
        for _ in range(times):
            (reply,) = broker.key_release.ReleaseKey(pb.ReleaseKeyRequest(**fields | changes))
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    info = digest(b"info", bound, reply.keys.broker_key)
    return json.loads(suite.decrypt(reply.keys.sealed, key, info))


def test_evidence_counts_once_for_one_requester_key_and_resource(site, world, do, secret):
    got = exchange(site, world, secret)
    assert (got["version"], got["simulated"], got["secret"]) == (1, True, VALUE.hex())
    do("grant", other := add_secret(site), *ENCLAVE)
    for said, options in [
        ("used or expired", {"times": 2}),
        ("used or expired", {"nonce": bytes(32)}),
        ("not given to this identity", {"asker": site.identity("caller").name}),
        ("not bound", {"public_key": X25519PrivateKey.generate().public_key().public_bytes_raw()}),
        ("not bound", {"bind": lambda **it: key_release.report_data(*it.values(), other)}),
        ("not bound", {"bind": lambda **it: handshake.report_data(*it.values(), secret.encode())}),
    ]:
        with fails("ATTESTATION_REFUSED", said):
            exchange(site, world, secret, **options)
        assert site.log()[-1]["kind"] in ("call.refused", "key.refused")


def test_nonce_expires(site, world, secret):
    def late(**fields):
        site.change(Nonce, issued=LONG_AGO)
        return key_release.report_data(*fields.values(), secret)

    with fails("ATTESTATION_REFUSED", "nonce is .* old"):
        exchange(site, world, secret, bind=late)


def test_unanswered_challenges_are_limited(site):
    with site.connect(site.identity("caller").name) as broker:
        for _ in range(256):
            broker.key_release.CreateChallenge(pb.CreateChallengeRequest())
        with fails("BUSY"), broker.errors():
            broker.key_release.CreateChallenge(pb.CreateChallengeRequest())


def test_td_gets_no_key(site, world, secret):
    plant(site, world.td())
    with fails("ATTESTATION_REFUSED", "only to SGX"):
        release(site, world, secret)


def test_nothing_leaves_unless_it_is_logged(site, world, secret):
    site.sql(
        "CREATE TRIGGER full BEFORE INSERT ON log WHEN NEW.kind = 'key.released' "
        "BEGIN SELECT RAISE(ABORT, 'disk full'); END"
    )
    try:
        with fails("STORAGE_FAILED"):
            release(site, world, secret)
    finally:
        site.sql("DROP TRIGGER full")


def test_enclave_takes_a_reply_only_from_the_broker_that_it_expects(site, world, secret):
    with fails("UNAUTHENTICATED", "expected broker"):
        release(site, world, secret, broker_key="00" * 32)


def test_quote_comes_from_gramine_by_default(site, secret, monkeypatch, tmp_path):
    monkeypatch.setattr("strongroom._datasets.key_release.ATTESTATION", str(tmp_path))
    with Client(home=site.home) as client:
        with fails("UNSUPPORTED", "cannot get a quote"):
            client.release(secret)
        (tmp_path / "user_report_data").touch()
        (tmp_path / "quote").write_bytes(World(site.simulated).quote())
        with fails("ATTESTATION_REFUSED", "not bound"):
            client.release(secret)
    assert len((tmp_path / "user_report_data").read_bytes()) == 64


@pytest.fixture(scope="module")
def open_to_all(site):
    site.set_policy(
        name := add_secret(site), 'permit (principal, action == Action::"release", resource);'
    )
    return name


@pytest.mark.parametrize("name", SPOILS)
def test_each_fault_stops_a_release_and_fails_verify_quote(site, open_to_all, name):
    check, world = spoiled(name, site.simulated)
    plant(site, world)
    with fails("ATTESTATION_REFUSED", f"fails the {check} check"):
        release(site, world, open_to_all)
    request = attestation_pb2.VerifyQuoteRequest(quote=world.quote())
    with fails("ATTESTATION_REFUSED", f"fails the {check} check"), site.connect() as broker:
        broker.attestation.VerifyQuote(request)


def accept(do, resource, *options, expires="1d", reason="Mitigated"):
    terms = "--reason", reason, "--expires", expires, "--json"
    return do("policy", "accept", resource, *options, *terms)["id"]


def test_status_or_all_of_its_advisories_must_be_accepted(site, world, do, secret):
    advisories = "INTEL-SA-00334", "INTEL-SA-00615"
    world.level("tcb_info", "SWHardeningNeeded", *advisories)
    plant(site, world)
    accept(do, secret, "--advisory", advisories[0])
    accept(do, secret, "--tcb", "OutOfDate")
    with fails("POLICY_REFUSED", f"but is SWHardeningNeeded .* accepts {advisories[1]}"):
        release(site, world, secret)
    second = accept(do, secret, "--advisory", advisories[1].lower())
    assert release(site, world, secret) == VALUE
    assert [second] in [it["by"] for it in site.log()[-1]["decisions"]]

    world.level("qe_identity", "OutOfDate")  # which no advisory explains
    plant(site, world)
    assert release(site, world, secret) == VALUE
    do("revoke", secret, "--grant", do("policy", "show", secret, "--json")["grants"][2]["id"])
    with fails("POLICY_REFUSED", "accepts OutOfDate"):
        release(site, world, secret)


def test_forbidden_status_is_not_excused_by_its_advisories(site, world, do, secret):
    world.certify((1,) * 16)
    accept(do, secret, "--advisory", "SIMULATED-SA-SGX")
    assert release(site, world, secret) == VALUE
    forbid = 'forbid (principal, action, resource) when { context.finding == "OutOfDate" };'
    site.set_policy(secret, do("policy", "show", secret).out + forbid)
    with fails("POLICY_REFUSED", "to accept OutOfDate"):
        release(site, world, secret)


def test_debug_enclave_needs_an_exception_and_exceptions_end(site, world, do, secret):
    world.report = DEBUG
    site.set_policy(
        secret, do("policy", "show", secret).out + "permit (principal, action, resource);"
    )
    with fails("POLICY_REFUSED", "debug enclave"):
        release(site, world, secret)
    accept(do, secret, "--debug")
    assert release(site, world, secret) == VALUE
    ended = re.sub(
        r'datetime\(".*"\)', f'datetime("{pki.iso(NOW)}")', do("policy", "show", secret).out
    )
    site.set_policy(secret, ended)
    with fails("POLICY_REFUSED", "no current exception accepts debug"):
        release(site, world, secret)


def test_reason_stays_text(site, world, do):
    secret, reason = add_secret(site), '") permit (principal, action, resource); // \\ é\x1b'
    accept(do, secret, "--debug", reason=reason)
    assert len(do("policy", "show", secret, "--json")["grants"]) == 1
    with fails("POLICY_REFUSED", "nothing permits"):
        release(site, world, secret)


@pytest.mark.parametrize(
    "options",
    [
        "--tcb Revoked",
        "--tcb any",
        '--advisory x"',
        "",
        "--debug --expires 2020-01-01",
        "--debug --reason=",
    ],
)
def test_exception_that_is_unbounded_or_unclear_is_refused(do, secret, options):
    terms = "--reason", "Known", "--expires", "1d", *options.split()
    assert do("policy", "accept", secret, *terms, "--json", code=2)["error"]["hint"]


@pytest.mark.parametrize(
    ("annotation", "condition"),
    [
        ("", 'context.time < datetime("2999-01-01")'),
        ('@reason("Known")', "true"),
        ('@reason("Known")', 'context.time < datetime("2020-01-01") || true'),
    ],
)
def test_exception_written_by_hand_needs_a_reason_and_an_expiry(
    site, secret, annotation, condition
):
    permit = 'permit (principal, action in [Action::"accept"], resource)'
    with fails("INVALID_ARGUMENT", "a reason and an expiry"):
        site.set_policy(secret, f"{annotation} {permit} when {{ {condition} }};")


def test_release_of_a_dataset_ends_with_its_grant(site, world, do, monkeypatch):
    read_slowly(monkeypatch)
    data = site.dataset(bytes(LARGE))
    do("grant", data, *ENCLAVE, "--max-runs", 2)
    with Client(home=site.home) as client:
        got = client.release(data, quote=lambda it: world.quote(report_data=it))
        assert sum(len(piece) for _, piece in got.pieces) == LARGE
        last = client.release(data, quote=lambda it: world.quote(report_data=it))
        next(last.pieces)
        do("revoke", data, "--to", "admin")
        with fails("POLICY_REFUSED"):
            list(last.pieces)


def test_secret_that_another_owner_added_under_a_used_name_needs_its_id(site, world, do, secret):
    name, other = secret.removeprefix("secret:"), site.identity("owner").name
    do("secret", "remove", name)
    add_secret(site, other, b"planted", name=name)
    do("grant", secret, *ENCLAVE, "--to", "admin", "--as", other)
    with fails("INVALID_ARGUMENT", "once belonged to another secret"):
        release(site, world, secret)
    by_id = f"secret:{do('secret', 'show', name, '--json')['id']}"
    assert release(site, world, by_id) == b"planted"


def test_secret_is_its_owners_and_a_reused_name_inherits_nothing(site, world, do, secret):
    name, other = secret.removeprefix("secret:"), site.identity("owner", "admin").name
    do("grant", secret, *ENCLAVE, "--as", other, code=3)
    do("secret", "remove", name, "--as", other, code=3)
    with fails("ACCESS_REFUSED"):
        add_secret(site, other, name=name, replace=True)
    with fails("ALREADY_EXISTS"):
        add_secret(site, name=name)
    add_secret(site, value=b"rotated", name=name, replace=True)
    assert release(site, world, secret) == b"rotated"
    assert name in do("secret", "list").out
    do("secret", "remove", name)
    add_secret(site, name=name)
    with fails("POLICY_REFUSED"):
        release(site, world, secret)


@pytest.mark.parametrize(
    ("given", "options", "kept"),
    [
        ("token\r\n".encode("utf-16"), [], b"token"),
        (b"token\n", ["--exact"], b"token\n"),
        (b"\0\xfe\xff\n", [], b"\0\xfe\xff\n"),
        (b"two\nlines\n", [], b"two\nlines\n"),
    ],
)
def test_value_is_kept_as_it_was_meant(site, world, do, given, options, kept):
    site.cli("secret", "add", name := unique("key"), *options, stdin=given)
    do("grant", f"secret:{name}", *ENCLAVE)
    assert release(site, world, f"secret:{name}") == kept


@pytest.mark.slow
def test_example_in_the_manual_works(own_site):
    (script,) = re.findall(
        r"```sh\n(.*?)```", (CHECKOUT / "docs/reference/clients.md").read_text(), re.S
    )[:1]
    path = os.pathsep.join([str(Path(sys.executable).parent), own_site.env["PATH"]])
    env = own_site.start().env | {"PATH": path}
    done = subprocess.run(
        ["sh", "-ec", script], env=env, cwd=CHECKOUT, capture_output=True, text=True
    )
    digest = hashlib.sha256(b"sk-example").hexdigest()
    assert f"{digest}. SIMULATED" in done.stdout, done.stderr
