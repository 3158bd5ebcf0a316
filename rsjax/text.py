"""Users' text files. Importing this module does not import JAX."""

import charset_normalizer

from rsjax.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(content: bytes, name: str) -> str:
    """The text of the file called `name`, with any line ends turned into newlines."""
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()
    if found is None or "\0" in (text := str(found).rstrip("\0")):
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
