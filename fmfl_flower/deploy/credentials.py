"""The SuperLink's TLS certificate, and the keys by which it knows SuperNodes."""

import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fmfl_flower.errors import FmflError

DEFAULT_PORT = 8443
VALIDITY = timedelta(days=3650)
LARGEST_KEY_FILE = 1 << 16
# The gateway dials `superlink`, and the SuperLink's own workers dial loopback.
INNER_NAMES = ("superlink", "127.0.0.1")
ADDRESS = re.compile(r"(?P<host>[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?)(:(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    """Where silos reach the gateway."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = ADDRESS.fullmatch(text.strip().lower().removeprefix("https://").rstrip("/"))
        if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 2**16:
            raise FmflError(
                f"{text!r} is not an address. Give the host name or IPv4 address by which silos "
                f"reach this host, and a port unless it is {DEFAULT_PORT}: fl.example.org:443."
            )
        return cls(match["host"], int(match["port"] or DEFAULT_PORT))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def write_certificates(folder: Path, host: str) -> None:
    """Write ca.crt, link.crt and link.key.

    The authority signs this one certificate and its key is never stored, so nobody, the
    operator included, can later make another that silos would trust.
    """
    authority_key, link_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    names = x509.SubjectAlternativeName(map(_general_name, dict.fromkeys((host, *INNER_NAMES))))
    drafts = {
        "ca.crt": _draft("fmfl authority", authority_key, signer=authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True),
        "link.crt": _draft("fmfl link", link_key, signer=authority_key)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(names, critical=False),
    }
    _write_secret(folder / "link.key", link_key, PrivateFormat.PKCS8)
    for name, draft in drafts.items():
        certificate = draft.sign(authority_key, hashes.SHA256())
        (folder / name).write_bytes(certificate.public_bytes(Encoding.PEM))


def write_node_key(path: Path) -> str:
    """Make a SuperNode's private key at `path`, and return the public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_secret(path, key, PrivateFormat.OpenSSH)
    return _ssh_text(key.public_key())


def read_public_key(path: Path) -> str:
    """Return the public key in a file that a silo sent, in the one spelling that we compare."""
    with path.open("rb") as file:
        content = file.read(LARGEST_KEY_FILE)
    if b"PRIVATE KEY" in content:
        raise FmflError(f"{path} is a private key. The silo should make a new one and keep it.")
    try:
        key = serialization.load_ssh_public_key(content.decode("utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FmflError(
            f"{path} is not an ECDSA public key in OpenSSH's one-line form. `fmfl deploy keygen` "
            "makes one, and so does `ssh-keygen -t ecdsa -b 384`."
        )
    return _ssh_text(key)


def as_flower_stores_it(public_key: str) -> bytes:
    key = serialization.load_ssh_public_key(public_key.encode())
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _ssh_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise FmflError(f"{path} already exists, and a key is never overwritten.") from None
    with os.fdopen(descriptor, "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))


def _draft(
    subject: str, key: ec.EllipticCurvePrivateKey, *, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now, issuer = datetime.now(UTC), signer.public_key()
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fmfl authority")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + VALIDITY)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer), critical=False)
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
