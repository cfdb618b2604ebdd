"""Reads tokens and certificates, so that a bad one is named before gRPC fails obscurely."""

from __future__ import annotations

import os
import ssl
from pathlib import Path

from scheduler_service.errors import InputError

TOKEN_VARIABLE = "DYNCP_TOKEN"


def read_token(path: str | Path | None) -> str | None:
    """The token in a file, or else the one in the environment, if any."""
    if path is not None:
        return check_token(_read(path).decode("utf-8-sig", "replace").strip(), str(path))
    if TOKEN_VARIABLE in os.environ:  # even if empty: a secret that failed to load is no "off"
        return check_token(os.environ[TOKEN_VARIABLE].strip(), f"${TOKEN_VARIABLE}")
    return None


def check_token(token: str, origin: str) -> str:
    if not (0 < len(token) <= 4096 and all("!" <= c <= "~" for c in token)):
        raise InputError(
            f"{origin} must hold one token of 1 to 4,096 ASCII characters with no space; "
            "make one with `openssl rand -hex 32`"
        )
    return token


def read_authority(path: str | Path) -> bytes:
    """PEM certificates to trust."""
    content = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f"{path} holds no certificate; give a PEM file") from None
    return content


def read_identity(cert: str | Path | None, key: str | Path | None) -> tuple[bytes, bytes]:
    """The PEM private key and certificate chain, in the order in which gRPC takes them."""
    if cert is None or key is None:
        raise InputError("a TLS certificate and its key go together; give both")
    content = _read(key), _read(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{cert} and {key} are not a certificate and its key; "
            "give both as PEM, the key with no password"
        ) from None
    return content


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
