"""Decoding: a table of numbers has too few letters for a guess by language, and must still be read rightly."""

import pytest

from rsjax import InputError
from rsjax.io.files import decode

WORDS = ["x", "é", "€", "−10", "1\xa0250", "Café – €5", "ÄÖ", "£5", "“a”", "東京", "😀"]
HEADER = "state,action,next,probability,reward\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("rows", [1, 20_000])
def test_one_odd_word_at_the_very_end_survives(encoding, rows):
    for word in WORDS:
        text = HEADER + "1,1,1,0.25,-2.5\n" * rows + word.encode(encoding, "ignore").decode(encoding)
        assert decode(text.encode(encoding), "the file") == text


@pytest.mark.parametrize("padding", [b"\x1a", b"\0" * 500])
def test_padding_is_dropped(padding):
    assert decode(HEADER.encode() + padding, "the file") == HEADER


@pytest.mark.parametrize("content", [bytes(range(256)), b"a,b\n\x81,\xe9\n", b"a,b\n\0\0\0,2\n"])
def test_other_bytes_are_refused(content):
    with pytest.raises(InputError, match="the file is not text"):
        decode(content, "the file")
