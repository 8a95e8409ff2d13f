"""Ed25519 keys, and signatures that are good for one purpose only."""

import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.files import flush_to_disk

CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def load_or_create_key(path: str | Path) -> Ed25519PrivateKey:
    """Return the private key at `path`, first making one that only its owner can read."""
    path = Path(path)
    try:
        if not path.exists():
            _create_key(path)
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise FmflError(f"Cannot use the signing key {path}: {error.strerror}.") from error
    except (ValueError, TypeError) as error:
        raise FmflError(f"{path} is not an unencrypted private key in PEM form.") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise FmflError(f"{path} is not an Ed25519 key.")
    return key


def _create_key(path: Path) -> None:
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(pem)
        flush_to_disk(draft)
        # A link appears whole and replaces nothing, so racing processes end up with one key.
        with suppress(FileExistsError):
            os.link(draft.name, path)


def operator_key_path() -> Path:
    return Path(os.environ.get("FMFL_HOME") or "~/.fmfl").expanduser() / "operator.key"


def operator_key() -> Ed25519PrivateKey:
    """Return the key that signs this operator's ledgers. It lives outside every run's folder."""
    return load_or_create_key(operator_key_path())


def local_operator() -> str | None:
    """Return the public half of this machine's operator key, if it has one that can be read."""
    with suppress(FmflError, OSError):
        if operator_key_path().exists():
            return public_hex(operator_key())
    return None


def public_hex(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def message(purpose: str, *facts: object) -> bytes:
    """Return the one byte string that stands for `facts`, which must be JSON values."""
    return CANONICAL.encode([f"fmfl {purpose}", *facts]).encode()


def sign(key: Ed25519PrivateKey, signed: bytes) -> str:
    return key.sign(signed).hex()


def signature_holds(key_hex: str, signature: str, signed: bytes) -> bool:
    """Say whether the key made the signature. A malformed key or signature does not hold.

    libsodium checks twice as fast as OpenSSL, which counts when a ledger holds 150,000
    acceptances, and it refuses the weak keys under which one signature fits any message.
    """
    try:
        VerifyKey(bytes.fromhex(key_hex)).verify(signed, bytes.fromhex(signature))
    except (BadSignatureError, ValueError):
        return False
    return signature == bytes.fromhex(signature).hex()  # one spelling, so that any edit shows
