"""age keys as people give them. No message repeats one: it may be private."""

from pathlib import Path

from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto.errors import StrongroomError
from strongroom_wire.age import AgeError
from strongroom_wire.age.keys import Identity, Recipient

_MAX_FILE = 1 << 16


def read_recipients(options: list[str]) -> list[Recipient]:
    """Each is a public key, or @FILE for a file of them."""
    found: list[Recipient] = []
    for option in options:
        try:
            found += map(Recipient.parse, _public_keys(option))
        except AgeError as error:
            raise wrong_usage(
                f"A recovery recipient cannot be used: {error}.",
                "Give the public key that `age-keygen -y KEYFILE` prints, or @FILE for a file "
                "that contains it.",
            ) from None
    return found


def read_recipient(option: str) -> str:
    """Checked here, so that a private key given by mistake is never sent."""
    key, *more = _public_keys(option)
    if more or not key.startswith("age1"):
        message = "The recipient must be one public key that starts with age1."
        raise wrong_usage(message, "`age-keygen -y KEYFILE` prints the public key.")
    return key


def read_identities(path: Path) -> list[Identity]:
    hint = (
        "If the key has a passphrase or is on a hardware token, decrypt with age: age -d -i KEY "
        "FILE | strongroom restore -"
    )
    try:
        return [
            Identity.parse(line) for line in _keys(read_text(str(path), _MAX_FILE, "The identity"))
        ]
    except (AgeError, StrongroomError) as error:
        raise wrong_usage(f"{path} cannot be used: {str(error).removesuffix('.')}.", hint) from None


def _public_keys(option: str) -> list[str]:
    return _keys(
        read_text(option[1:], _MAX_FILE, "The recipients") if option[:1] == "@" else option
    )


def _keys(text: str) -> list[str]:
    """Never none, so that an empty file or variable is refused like any other wrong key."""
    return [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"] or [""]
