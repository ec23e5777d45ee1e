import json
from contextlib import nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Annotated

import typer
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom_attestation import measurement
from strongroom_attestation import sigstruct as sigstructs
from strongroom_attestation.manifest import read_manifest
from strongroom_cli import output
from strongroom_cli.arguments.inputs import read_bytes, read_password
from strongroom_cli.arguments.options import Project, wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, terminal
from strongroom_cli.machine import BestJail, chosen_jail
from strongroom_manifests.lint import lint as findings_in
from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.pem import key_pem
from strongroom_proto.private import write_private
from strongroom_proto.text import visible

ImageName = Annotated[
    str, typer.Argument(help="An image's folder, or the name of an agent on the broker.")
]
BaseName = Annotated[
    str, typer.Option("--base", metavar="DIGEST|FILE", help="The base to build on.")
]


@command(PROFILE, JSON)
def build(
    project: Project,
    out: Annotated[Path | None, typer.Option(help="Save the image in this new folder.")] = None,
    base: BaseName = "",
    jail: BestJail = None,
) -> None:
    """Build a project on this machine, exactly as a broker would.

    Examples:
        strongroom image build ./aml --out aml-image
        strongroom image build ./aml --base base.zip --json
    """
    from strongroom._images.rebuilds import build_here
    from strongroom_cli.commands.agents import building
    from strongroom_host.image import folder

    if out:
        folder.require_free(out)
    store, kind = building.local_store(), chosen_jail(jail)
    digest = cache(lambda: building.obtain_base(store, base))
    image, manifest = build_here(
        store, building.store_project(store, project, digest), digest(), kind, terminal()
    )
    output.notices(f"Warning: {warning}" for warning in image.warnings)
    if out:
        folder.write_folder(manifest, out)
    fields = {
        "name": image.project.name,
        "version": image.project.version,
        "mrenclave": image.mrenclave.hex(),
        "image": image.digest,
        "base": image.base,
        "simulation_only": image.simulation_only,
    }
    output.answer(fields | {"warnings": image.warnings}, output.details(fields))


@command(PROFILE, JSON)
def show(image: ImageName) -> None:
    """Measure an image, and show its base, settings, wheels and source files.

    Examples:
        strongroom image show aml@4025fd54
        strongroom image show ./aml-image
    """
    from strongroom_cli import images

    with images.named_image(image) as found:
        said = found.description
        fields = {"mrenclave": found.mrenclave.hex(), "simulation_only": not said["gramine"]}
        fields |= {key: said[key] for key in ("base", "gramine", "entrypoint", "limits")}
        fields |= {"wheels": [*said["wheels"]], "source": [*found.source]}
    output.show(fields)


@command(JSON)
def measure(
    manifest: Annotated[Path, typer.Option(help="Any Gramine NAME.manifest.sgx file.")],
    loader: Annotated[Path, typer.Option(help="The path of Gramine's sgx/libpal.so.")],
    gramine: Annotated[
        str, typer.Option(help="The Gramine version that the loader comes from.")
    ] = "1.9",
) -> None:
    """Compute a manifest's MRENCLAVE, without SGX and without running Gramine.

    Examples:
        strongroom image measure --manifest app.manifest.sgx --loader libpal.so
    """
    measurement.require_known(gramine)
    mrenclave = measurement.measure(read_bytes(manifest), read_bytes(loader)).hex()
    output.answer({"mrenclave": mrenclave}, mrenclave)


@command(PROFILE, JSON)
def verify(
    target: Annotated[
        str,
        typer.Argument(
            help="An image's folder, the name of an agent on the broker, or a bare MRENCLAVE."
        ),
    ],
    source: Annotated[
        Path | None,
        typer.Option(help="Rebuild from this project. [default: the image's own source]"),
    ] = None,
    base: BaseName = "",
    jail: BestJail = None,
) -> None:
    """Rebuild an image, and succeed only if the result is identical, bit for bit.

    Examples:
        strongroom image verify aml@4025fd54
        strongroom image verify aml@4025fd54 --source ./aml
    """
    from strongroom_cli import images
    from strongroom_cli.commands.agents import building
    from strongroom_host.blobs import is_digest

    with nullcontext(None) if is_digest(target.lower()) else images.named_image(target) as claimed:
        wanted = claimed.mrenclave.hex() if claimed else target.lower()
        image = building.reproduce(wanted, claimed, source, base, jail)
    fields = {"mrenclave": wanted, "base": image.base, "simulation_only": image.simulation_only}
    output.answer(fields | {"verified": True}, f"Rebuilt bit for bit.\n{output.details(fields)}")


@command(PROFILE, JSON)
def diff(old: ImageName, new: ImageName) -> None:
    """Show which settings, packages and files differ between two images.

    Examples:
        strongroom image diff aml@4025fd54 aml@909cbd84
    """
    from strongroom._images.manifests import in_words
    from strongroom_cli import images
    from strongroom_host.image.diff import compare

    with images.named_image(old) as before, images.named_image(new) as after:
        found = compare(before, after)
        ends = {"before": before.mrenclave.hex(), "after": after.mrenclave.hex()}
    same = ends["before"] == ends["after"]
    lines = map(visible, in_words(found).replace("\r\n", "\n").split("\n"))
    text = "The images are the same." if same else "\n".join([output.details(ends), *lines])
    output.answer(ends | {"same": same} | asdict(found), text)


@command(PROFILE, JSON)
def sbom(image: ImageName) -> None:
    """Print an image's CycloneDX bill of materials, which is always JSON.

    Examples:
        strongroom image sbom aml@4025fd54 > aml.cdx.json
    """
    from strongroom_cli import images
    from strongroom_host.image.manifest import SBOM

    with images.named_image(image) as found:
        output.document(json.loads(found.read(found.files[SBOM])))


@command(JSON)
def lint(
    manifest: Annotated[Path, typer.Argument(help="Any Gramine manifest, or an image's folder.")],
) -> None:
    """Report what makes a manifest unsafe for production. The exit code is 3 if there are errors.

    Examples:
        strongroom image lint ./aml-image
        strongroom image lint app.manifest.sgx
    """
    paths = [manifest]
    if manifest.is_dir():  # gramine-direct reads the first, and gramine-sgx the second
        paths = [manifest / "agent.manifest", *manifest.glob("agent.manifest.sgx")]
    findings = []
    for path in paths:
        document = read_manifest(read_bytes(path))
        if not {"libos", "loader", "sgx"} & document.keys():
            raise wrong_usage(f"{path} is not a Gramine manifest.")
        findings += [finding for finding in findings_in(document) if finding not in findings]
    lines = [
        f"{finding.severity}: {finding.key}: {finding.problem}. {finding.remedy}"
        for finding in findings
    ]
    output.answer({"findings": [*map(asdict, findings)]}, "\n".join(lines) or "No findings.")
    raise typer.Exit(REFUSED if any(finding.severity == "error" for finding in findings) else 0)


@command(JSON)
def key(file: Path) -> None:
    """Create a release key, for signing images.

    Examples:
        strongroom image key release.pem
    """
    if file.exists():
        raise StrongroomError(Code.ALREADY_EXISTS, f"{file} already exists.")
    write_private(file, key_pem(made := sigstructs.generate_key()).encode())
    mrsigner = sigstructs.signer_of(made).hex()
    output.answer({"mrsigner": mrsigner}, f"Saved {file}. Its MRSIGNER is\n  {mrsigner}")


@command(JSON)
def sign(
    image: Annotated[Path, typer.Argument(help="An image's folder.")],
    key_file: Annotated[
        Path,
        typer.Option(
            "--key",
            help="The release key, in PEM. If it is encrypted, the password is read from stdin.",
        ),
    ],
) -> None:
    """Check an image's files, measure it, and write its agent.sig.

    Examples:
        strongroom image sign ./aml-image --key release.pem
    """
    from strongroom_host.image import folder

    manifest, pem = folder.read_folder(image), read_bytes(key_file)
    folder.check_folder(manifest, image)
    try:
        signer = load_pem_private_key(pem, read_password() if b"ENCRYPTED" in pem else None)
    except (ValueError, TypeError):
        signer = None
    if not isinstance(signer, RSAPrivateKey):
        message = f"{key_file} is not an RSA private key in PEM, or its password is wrong."
        raise wrong_usage(message, "`strongroom image key` creates a release key.")
    signed = sigstructs.sign(signer, manifest.mrenclave, manifest.data, datetime.now(UTC).date())
    (image / folder.SIGSTRUCT).write_bytes(signed)
    _show_sigstruct(sigstructs.read(signed))


@command(JSON)
def sigstruct(file: Path) -> None:
    """Check a SIGSTRUCT's signature, and show its fields.

    Examples:
        strongroom image sigstruct aml-image/agent.sig
    """
    _show_sigstruct(sigstructs.read(read_bytes(file)))


def _show_sigstruct(signed: sigstructs.Sigstruct) -> None:
    fields = {
        "mrenclave": signed.mrenclave.hex(),
        "mrsigner": signed.mrsigner.hex(),
        "product_id": signed.product_id,
        "svn": signed.svn,
        "debug": signed.debug,
    }
    output.show(fields)
