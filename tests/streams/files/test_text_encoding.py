"""Detection of the text encoding, and errors for bytes that it cannot decode."""

import gzip
import os
import threading

import pytest
from file_support import (
    CLEAN_CSV,
    JSON_LINES,
    SAMPLE_ROWS,
    get_readings,
    get_rejections,
    write_and_read_chunks,
)

from driftband.streams.files.reader import read_file
from driftband.streams.files.settings import FileSettings
from driftband.streams.files.text_encoding import detect_encoding, transcode_blocks
from driftband.streams.schema.errors import InputFormatError

TEXTS = {
    "csv": CLEAN_CSV,
    "lines": JSON_LINES,
    "array": "[" + ",\n".join(JSON_LINES.splitlines()) + "]",
}
LATIN_NAMES = ["€/MWh", "ÖL", "été", "Määrä", "ÅÄÖ", "°C", "µg/m³", "Größe", "São João", "±5 ‰"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("format_name", TEXTS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_documented_encodings_require_no_option(tmp_path, format_name, encoding, compress):
    chunks = write_and_read_chunks(tmp_path / "in", compress(TEXTS[format_name].encode(encoding)))
    assert (get_readings(chunks), get_rejections(chunks)) == (SAMPLE_ROWS, [])


@pytest.mark.parametrize("encoding", ["cp850", "utf-16-be"])
@pytest.mark.parametrize("format_name", TEXTS)
def test_option_overrides_detection(tmp_path, format_name, encoding):
    content = TEXTS[format_name].encode(encoding)
    assert (
        get_readings(write_and_read_chunks(tmp_path / "in", content, encoding=encoding))
        == SAMPLE_ROWS
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_detection_is_independent_of_names_alignment_and_padding(encoding):
    names = LATIN_NAMES if encoding == "cp1252" else [*LATIN_NAMES, "停盟" * 9, "Ελλάδα", "🌡"]
    byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""
    for name in names:
        for width in range(40):
            for padding in ("x", "\0"):
                text = f"{name}{padding * width};{name}\n" * 3
                content = (byte_order_mark + text).encode(encoding)
                blocks = transcode_blocks([content], detect_encoding(content))
                assert b"".join(blocks).decode() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("format_name", TEXTS)
def test_corrupt_byte_in_utf8_is_reported_with_its_line(tmp_path, format_name, line_end, encoding):
    lines = TEXTS[format_name].encode(encoding).splitlines()
    lines[5] += b"\xfc"
    with pytest.raises(InputFormatError, match=r"line 6 .* 0xfc, .* UTF-8.*--encoding"):
        write_and_read_chunks(tmp_path / "in", line_end.join(lines))


@pytest.mark.parametrize("format_name", ["csv", "lines"])
def test_invalid_byte_after_the_first_block_is_reported_with_its_line(tmp_path, format_name):
    text = TEXTS[format_name] + (" " * 999 + "\n") * 1100
    content = text.encode() + text.splitlines()[2].encode() + b"\xfc\n"
    line_number = text.count("\n") + 1
    with pytest.raises(InputFormatError, match=rf"line {line_number} .* 0xfc.*--encoding"):
        write_and_read_chunks(tmp_path / "in", content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.encode("utf-16")[:-1], "line 61 .* UTF-16"),
        (CLEAN_CSV.encode("cp1252") + b"\x81", "line 62 .* CP1252"),
        (CLEAN_CSV.encode("cp850"), "line 2 .* 0x81"),
    ],
    ids=["truncated utf-16", "undefined in cp1252", "other code page"],
)
def test_undecodable_text_is_never_replaced(tmp_path, content, message):
    with pytest.raises(InputFormatError, match=f"{message}.*--encoding"):
        write_and_read_chunks(tmp_path / "in", content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("format_name", ["csv", "lines"])
def test_encoding_of_a_pipe_is_detected(tmp_path, format_name, encoding):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[TEXTS[format_name].encode(encoding)]).start()
    assert get_readings(read_file(path, FileSettings(), 1000)) == SAMPLE_ROWS
