"""Users' text files. Importing this module does not import JAX."""

import contextlib

import chardet

from rsjax.errors import InputError

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def decode(content: bytes, name: str) -> str:
    """The text of the file called `name`, with newlines for line ends, and without the padding of some old programs."""
    sample = content if b"\0" in (unpadded := content.rstrip(b"\0\x1a")) else unpadded + b"\n"
    encoding = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS)["encoding"]
    with contextlib.suppress(UnicodeDecodeError):
        if encoding is not None and "\0" not in (text := content.decode(encoding).rstrip("\0\x1a")):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it in UTF-8.")
