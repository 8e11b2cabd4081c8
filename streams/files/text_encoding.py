"""Selection of a text file's encoding, and strict decoding."""

import codecs
import math
import re
from collections.abc import Iterable, Iterator

import charset_normalizer

from ..schema.errors import InputFormatError

_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ASCII_BYTES = bytes(range(128))
_SAMPLE = re.compile(rb"(?:..){12,}?[\x00-\x7f]{2}|.*[\x00-\x7f]", re.DOTALL)
"""About 24 bytes. An even length and an ASCII ending split no UTF-8 or UTF-16 character."""


def detect_encoding(head: bytes) -> str:
    """Return the codec of the text that starts with `head`: UTF-8, UTF-16 or Windows-1252.

    Only the first non-ASCII characters are sampled. A longer sample of UTF-8 that includes one
    corrupt byte would be valid only as Windows-1252, and every other character would be misread.
    """
    sample = None if head.isascii() else _SAMPLE.match(head.lstrip(_ASCII_BYTES))
    # `chunk_size` and `threshold` disable the plausibility score, which is designed for prose: it
    # rejects "Määrä" in Windows-1252, and ranks a misreading of "€/MWh" above its valid UTF-8.
    match = charset_normalizer.from_bytes(
        sample[0] if sample else b"",
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_DETECTED_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else "utf_8"  # Without a match, decoding reports the line.


def transcode_blocks(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Convert text to non-empty blocks of UTF-8, without a byte order mark.

    Parameters
    ----------
    blocks : iterable of bytes
        The text from its start. A character may span two blocks.
    encoding : str
        The codec of `blocks`.

    Raises
    ------
    InputFormatError
        If a byte is invalid in `encoding`. The message has its line number.
    """
    line_feed_count = carriage_return_count = 0
    try:
        for text in codecs.iterdecode(blocks, encoding):
            line_feed_count += text.count("\n")
            if not line_feed_count:  # Lines may end in a carriage return alone.
                carriage_return_count += text.count("\r")
            if block := text.removeprefix("\ufeff").encode():
                yield block
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding, "ignore")
        line_feed_count += text.count("\n")
        carriage_return_count += text.count("\r")
        raise InputFormatError(
            f"line {max(line_feed_count, carriage_return_count) + 1} has the byte "
            f"0x{error.object[error.start]:02x}, which is not valid {format_encoding(encoding)}: "
            "correct the line, or give the file's --encoding"
        ) from None


def format_encoding(encoding: str) -> str:
    """Return the display name of the codec `encoding`, such as UTF-8."""
    return encoding.replace("_", "-").upper()
