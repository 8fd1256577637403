"""Reads an image's file from a data URL, or from a folder that the server allows."""

import base64
import binascii
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

MAX_FILE_BYTES = 32 << 20


class BadImage(Exception):
    """An image cannot be used. The message completes a sentence that begins with its place in the request."""


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise BadImage(f"is larger than {MAX_FILE_BYTES >> 20} MiB")


def read_data_url(url: str) -> bytes:
    """The type that it names is ignored, since a file's own first bytes say what it is."""
    header, _, data = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            # Clients leave the padding out, and use either alphabet.
            content = base64.b64decode(unquote(data) + "==", altchars="-_")
        else:
            content = unquote_to_bytes(data)
    except (binascii.Error, ValueError):
        raise BadImage("is a data URL whose base64 is not valid") from None
    check_size(len(content))
    return content


def read_file_url(url: str, allowed_folder: str | None) -> bytes:
    if not allowed_folder:
        raise BadImage("is a file URL, and the server has no --allowed-local-media-path")
    try:
        path = Path(unquote(urlsplit(url).path)).resolve()
        if not path.is_relative_to(Path(allowed_folder).resolve()):
            raise BadImage("lies outside --allowed-local-media-path")
        if not path.is_file():
            raise BadImage("names no file")
        check_size(path.stat().st_size)
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError):
        raise BadImage("names a file that cannot be read") from None
