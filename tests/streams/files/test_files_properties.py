"""Seeded property tests of the file readers. DRIFTBAND_FUZZ multiplies the case count."""

import csv
import gzip
import io
import os
import random
from datetime import UTC, datetime, timedelta

import polars as pl
from file_support import FILE_VARIANTS, get_readings, get_rejections, write_and_read_chunks

from driftband.streams.files import delimited_source
from driftband.streams.offline.replay import ReplaySettings, replay_file

SEEDS = range(100 * int(os.environ.get("DRIFTBAND_FUZZ", 1)))
NAMES = ["a", "Süd 1", "x,y", "p;q", 'the "old" one', "7", "tank|2", "2024-01-01 run"]
DATE_FORMATS = ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d %b %Y", "%d.%m.%y"]
TIME_FORMATS = ["%H:%M:%S", "%I:%M:%S %p", "%H:%M:%S.%f"]
CORRUPTIONS = [*'\0\n\r\t ",;.:-/^$*09eTZ{}[]\\\xff', "value", "time", "NaN", "1e999", "9" * 20]


def generate_table(rng):
    """Return random readings, and the bytes of a file that holds them."""
    start = datetime(2001, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(12_000_000))
    step = timedelta(seconds=rng.choice([1, 600, 3600, 86_400]))
    names, is_wide = rng.sample(NAMES, rng.randint(1, 3)), rng.random() < 0.4
    names = [f"at {name}" for name in names] if is_wide else names
    scale, digits = 10 ** rng.randint(0, 6), rng.randint(0, 4)
    times = [start + i * step for i in range(rng.choice([3, 30, 200]))]
    rows = [(name, t, round(rng.gauss(0, scale), digits)) for t in times for name in names]

    separator_map = rng.choice([str.maketrans(".,", ".,"), str.maketrans(".,", ",.")])
    number_format = f"{rng.choice(['', ',' if digits else ''])}.{digits}f"
    time_formats = [rng.choice(DATE_FORMATS), rng.choice(TIME_FORMATS)]
    time_formats = rng.choice([time_formats, [" ".join(time_formats)]])
    cells = [
        [
            *map(time.strftime, time_formats),
            name,
            format(value, number_format).translate(separator_map),
        ]
        for name, time, value in rows
    ]
    header = [*["date", "time"][-len(time_formats) :], *(names if is_wide else ["series", "value"])]
    if is_wide:
        groups = [cells[i : i + len(names)] for i in range(0, len(cells), len(names))]
        cells = [group[0][:-2] + [row[-1] for row in group] for group in groups]
    rng.choice([len, list.reverse, rng.shuffle])(cells)
    cells.insert(rng.randrange(len(cells)), rng.choice([[], [""] * len(header)]))
    title = rng.choice([[], [["Export"], []], [["Site", "12"], ["From", "2024-01-01"]]])
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=rng.choice(",;\t"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([*title, header, *cells])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    content = rng.choice([bytes, gzip.compress])(text.getvalue().encode(encoding))
    return rows, content


def test_random_dialect_is_read_correctly_or_reported_as_ambiguous(tmp_path, monkeypatch):
    ambiguous_count = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        monkeypatch.setattr(delimited_source, "MAX_LINE", rng.choice([3000, 1 << 20]))
        rows, content = generate_table(rng)
        try:
            chunks = write_and_read_chunks(tmp_path / "in.csv", content, batch_size=1000)
        except ValueError as error:
            assert "--date-order" in str(error) or "--decimal" in str(error), seed
            ambiguous_count += 1
        else:
            assert (sorted(get_readings(chunks)), get_rejections(chunks)) == (sorted(rows), []), (
                seed
            )
    assert ambiguous_count < 0.3 * len(SEEDS)


def test_any_date_order_is_read_correctly_or_reported_as_ambiguous(tmp_path):
    ambiguous_count = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        fields = rng.choice(["%d %m %y", "%m %d %y", "%y %m %d", "%d %m %Y", "%m %d %Y"])
        pattern = fields.replace(" ", rng.choice("/-." if "%y" in fields else "/-"))
        step = timedelta(minutes=rng.choice([1, 15, 60, 360, 720, 1440, 7 * 1440]))
        start = datetime(2001, 1, 1, tzinfo=UTC) + timedelta(hours=rng.randrange(220_000))
        keep_probability = rng.choice([1, 1, 0.9, 0.3])
        times = [start + i * step for i in range(rng.choice([5, 16, 80, 300]))]
        times = times[:1] + [time for time in times[1:] if rng.random() < keep_probability]
        lines = [f"{time:{pattern} %H:%M},1" for time in times][:: rng.choice([1, -1])]
        try:
            chunks = write_and_read_chunks(
                tmp_path / "in.csv", "\n".join(["time,value", *lines]), 1000
            )
        except ValueError as error:
            assert "--date-order" in str(error), seed
            ambiguous_count += 1
        else:
            assert [time for _, time, _ in get_readings(chunks)] == times, seed
    assert ambiguous_count < 0.3 * len(SEEDS)


def serialize_content(content):
    if isinstance(content, pl.DataFrame):
        content.write_parquet(file := io.BytesIO(), compression="uncompressed")
        return file.getvalue()
    return content.encode() if isinstance(content, str) else content


def test_corrupt_file_gives_rows_or_an_input_error(tmp_path):
    sources, outcomes = list(map(serialize_content, FILE_VARIANTS.values())), set()
    for seed in SEEDS:
        rng = random.Random(seed)
        content = bytearray(rng.choice(sources)[: rng.choice([20, 100, 400, 9999, 9999])])
        for _ in range(rng.choice([1, 3, 30])):
            offset, corruption = (
                rng.randrange(len(content) + 1),
                rng.choice(CORRUPTIONS).encode("latin-1"),
            )
            content[offset : offset + rng.choice([0, 2, len(corruption), len(corruption)])] = (
                corruption
            )
        (tmp_path / "in").write_bytes(content)
        output = tmp_path / rng.choice(["out.csv", "out.jsonl", "out.parquet"])
        settings = ReplaySettings.from_flat(zone=rng.choice([None, "Europe/Berlin"]))
        try:
            outcomes.add(bool(replay_file(tmp_path / "in", output, settings).reading_count))
        except ValueError as error:
            assert str(error).startswith(f"{tmp_path / 'in'}: "), seed
            outcomes.add("message")
    assert {True, "message"} <= outcomes
