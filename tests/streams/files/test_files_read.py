import gzip
import json
import logging
import os
import random
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from file_support import (
    CLEAN_CSV,
    FILE_VARIANTS,
    JSON_LINES,
    SAMPLE_ROWS,
    START_TIME,
    format_rows,
    get_readings,
    get_rejections,
    replace_line,
    write_and_read_chunks,
)
from support import create_engine

from driftband.streams.files import delimited_source
from driftband.streams.files.reader import read_file
from driftband.streams.files.settings import FileSettings


@pytest.fixture
def read_chunks(tmp_path):
    return lambda content, name="in.csv", **options: write_and_read_chunks(
        tmp_path / name, content, **options
    )


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_readings(read_chunks, variant):
    chunks = read_chunks(FILE_VARIANTS[variant])
    assert (get_readings(chunks), get_rejections(chunks)) == (SAMPLE_ROWS, [])
    assert not any(len(chunk.records.features.key) for chunk in chunks)


@pytest.mark.parametrize(
    "time",
    [
        "{epoch}000",
        "{epoch}000000000",
        "{epoch}.0",
        "{t:%Y-%m-%d %H:%M:%S.000}",
        "{t:%Y/%m/%d %H:%M} UTC",
        "{t:%d/%m/%Y %H:%M}",
        "{t.month}/{t.day}/{t:%y %I:%M %p}",
        "{t:%d-%b-%y %H:%M:%S}",
        '"{t:%a, %B %d, %Y %H:%M:%S} +0000"',
        "{t:%Y%m%d%H%M}",
        "{t:%Y%m%dT%H%M%SZ}",
    ],
)
def test_timestamp_formats_are_detected(read_chunks, time):
    assert get_readings(read_chunks(format_rows(row=f"{{s}},{time},{{v}}"))) == SAMPLE_ROWS


def test_offsets_and_nanoseconds_are_exact(read_chunks):
    chunks = read_chunks("time,value\n2024-03-10T23:30:00.000000001+05:30,1\n2024-03-10 15:00-04,2")
    start = int(START_TIME.timestamp()) * 10**9
    assert chunks[0].records.time.tolist() == [start + 1, start + 3600 * 10**9]


@pytest.mark.parametrize("content", [CLEAN_CSV, JSON_LINES], ids=["table", "json lines"])
@pytest.mark.parametrize(
    "reorder", [list.reverse, random.Random(0).shuffle], ids=["reversed", "shuffled"]
)
def test_unsorted_readings_are_sorted(read_chunks, content, reorder):
    lines = content.splitlines()
    header, body = lines[:-60], lines[-60:]
    reorder(body)
    chunks = get_readings(read_chunks("\n".join(header + body)))
    assert sorted(chunks) == sorted(SAMPLE_ROWS)
    assert [time for _, time, _ in chunks] == [time for _, time, _ in SAMPLE_ROWS]


def test_file_order_is_preserved_if_each_series_is_sorted(read_chunks):
    assert get_readings(read_chunks(format_rows(sorted(SAMPLE_ROWS)))) == sorted(SAMPLE_ROWS)


def test_nearly_sorted_json_lines_preserve_file_order(read_chunks):
    def read_line_numbers(records, **settings):
        content = "\n".join(json.dumps({"series": "s"} | record) for record in records)
        return [
            n for chunk in read_chunks(content, **settings) for n in chunk.records.message_index
        ]

    late = [{"time": time, "value": 1} for time in (1, 2, 3, 5, 4, 6, 7, 8)]
    assert read_line_numbers(late) == list(range(1, 9))
    assert read_line_numbers(late, sort="always") == [1, 2, 3, 5, 4, 6, 7, 8]
    forecasts_then_values = [{"time": t, "forecast": 1} for t in range(4)] + late[::-1]
    assert read_line_numbers(forecasts_then_values) == list(range(1, 13))


def test_a_wide_table_is_a_series_per_column(read_chunks):
    chunks = read_chunks("time,a,note,b\n60,1,x,2\n120,,y,4\n180,oops,z,6\n240,7,z,n/a\n300,9,z,10")
    expected = [("a", 1), ("b", 2), ("b", 4), ("b", 6), ("a", 7), ("a", 9), ("b", 10)]
    assert [(series, value) for series, _, value in get_readings(chunks)] == expected
    assert get_rejections(chunks) == [(4, "bad_field", '"oops" in column "a" is not a number')]
    assert read_chunks("series,time,a,b\np,1,2,3")[0].records.series == ["p/a", "p/b"]


def test_nested_json_is_a_table_with_dotted_names(read_chunks):
    chunks = read_chunks('{"ts":60,"air":{"t":1,"rh":2}}\n{"ts":120,"air":{"t":3},"ok":true}')
    assert [row[::2] for row in get_readings(chunks)] == [("air.t", 1), ("air.rh", 2), ("air.t", 3)]


def test_invalid_line_of_json_table_rejects_only_that_row(read_chunks):
    chunks = read_chunks('{"ts":60,"a":1}\n\n{"ts":120,"a\n{"ts":180,"a":3}')
    assert [value for *_, value in get_readings(chunks)] == [1, 3]
    assert [rejection[:2] for rejection in get_rejections(chunks)] == [(3, "bad_row")]


@pytest.mark.parametrize("depth", [32, 900, 20_000])
def test_deeply_nested_line_rejects_only_that_row(read_chunks, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    brackets = json.dumps('\\"' + "[{" * 50 + "\\")
    chunks = read_chunks(
        f'{{"ts":60,"a":1,"note":{brackets}}}\n{{"ts":120,"b":{deep}}}\n{{"ts":180,"a":3}}'
    )
    assert [value for *_, value in get_readings(chunks)] == [1, 3]
    assert [rejection[:3] for rejection in get_rejections(chunks)] == [
        (2, "bad_row", "JSON exceeds 32 levels of nesting")
    ]


def test_series_name_joins_all_key_columns(read_chunks):
    rows = [f"{t},{d},{m},1" for t in range(9) for d in "ab" for m in ("t", "rh")]
    for header in ("time,device,metric,value", "time,device,what,value"):
        chunks = get_readings(read_chunks("\n".join([header, *rows])))
        assert [row[0] for row in chunks] == ["a/t", "a/rh", "b/t", "b/rh"] * 9


def test_state_column_does_not_split_a_series(read_chunks):
    rows = [f"{t},{'on' if t % 20 < 10 else 'off'},{t % 3 + 50 * (t % 20 < 10)}" for t in range(99)]
    assert {row[0] for row in get_readings(read_chunks("\n".join(["time,mode,value", *rows])))} == {
        "in"
    }


def test_cell_with_a_different_unit_is_rejected(read_chunks):
    chunks = read_chunks("time,load,cpu\n1,990 kW,5%\n2,1.1 MW,6%\n3,980 kW,7%")
    assert [value for *_, value in get_readings(chunks)] == [990, 5, 6, 980, 7]
    assert get_rejections(chunks) == [(3, "bad_field", '"1.1 MW" in column "load" is not a number')]


def test_elapsed_time_uses_the_unit_of_the_header_or_option(read_chunks):
    for chunks in (
        read_chunks("Time (ms),v\n250,1"),
        read_chunks("time,v\n250,1", time_format="ms"),
    ):
        assert chunks[0].records.time.tolist() == [250_000_000]


def test_forecast_horizon_cohort_and_feature_columns_are_read(read_chunks):
    content = "Time,Value,FORECAST,horizon,cohort,wind\n1,2,3,2,east,5\n2,,4,,,"
    (records, *_), *_ = read_chunks(content, "pump.csv.gz")
    assert (records.series, records.cohort) == (["pump", "pump"], ["east", None])
    assert (records.forecast.tolist(), records.horizon.tolist()) == ([3, 4], [2, 1])
    np.testing.assert_equal([records.value, records.features.value], [[2, np.nan], [5, np.nan]])


def test_options_override_column_roles(read_chunks):
    content = format_rows(header="a,b,c,d,e,f", row="{s},x,{t:%j of %Y,%Hh%M},{v},7")
    chunks = read_chunks(
        content,
        series_column=["A", "b"],
        time_column=["c", "d"],
        time_format="%j of %Y %Hh%M",
        value_column=["e"],
        ignore_column=["f"],
    )
    assert get_readings(chunks) == [(f"{series}/x", *rest) for series, *rest in SAMPLE_ROWS]
    assert not len(chunks[0].records.features.key)


@pytest.mark.parametrize(
    ("content", "names", "values"),
    [
        ("1\n2.5\n", ["column 1"] * 2, [1, 2.5]),
        ("value\n1,5\n2\n3,25\n", ["in"] * 3, [1.5, 2, 3.25]),
        ("1750000000,5\n1750000060,6\n", ["column 2"] * 2, [5, 6]),
        ("when,101,102\n2024-01-01,1,2\n", ["101", "102"], [1, 2]),
        ('"time","x"\n"1",60,3\n"2",120,4\n', ["x"] * 2, [3, 4]),
    ],
)
def test_small_tables_and_tables_without_a_header_are_read(read_chunks, content, names, values):
    chunks = get_readings(read_chunks(content))
    assert ([row[0] for row in chunks], [row[2] for row in chunks]) == (names, values)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("b,2024-03-10T23:00:00Z,#DIV/0!", "bad_field"),
        ("b,2024-03-10T23:00:00Z,NaN", "not_finite"),
        ("b,2024-03-10T23:00:00Z,inf", "not_finite"),
        ("b,2024-02-30T23:00:00Z,1", "bad_time"),
        ("b,9999-03-10T23:00:00Z,1", "bad_time"),
        ("b,1970-01-01T00:00:00Z,1", "out_of_order"),
        ("b,2099-01-01T00:00:00Z,1", "time_leap"),
        ("Total,,1", "bad_time"),
        (",2024-03-10T23:00:00Z,1", "bad_name"),
        ("b,2024-03-10T23:00:00Z,1,5", "bad_row"),
        ("b,2024-03-10T23:0", "bad_row"),
        ('"b,2024-03-10T23:00:00Z,1', "bad_row"),
        ("b,2024-03-10T23:00:00Z," + "9" * 200_000 + "x", "bad_field"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_cell_rejects_only_its_row(read_chunks, line, reason):
    engine = create_engine()
    results = [
        engine.process_records(*chunk[:2])
        for chunk in read_chunks(replace_line(CLEAN_CSV, 5, line))
    ]
    rejections = [rejection[:2] for result in results for rejection in result.rejections]
    assert rejections == [(5, reason)]
    values = np.concatenate([result.scored["value"] for result in results])
    assert sorted(values) == sorted(value for *_, value in SAMPLE_ROWS[:3] + SAMPLE_ROWS[4:])


def test_invalid_json_line_rejects_only_that_record(read_chunks):
    content = "\n" + replace_line(replace_line(JSON_LINES, 2, '{"value":'), 3, "x" * 3_000_000)
    chunks = read_chunks(content)
    assert [rejection[:2] for rejection in get_rejections(chunks)] == [
        (3, "bad_json"),
        (4, "too_large"),
    ]
    assert get_readings(chunks) == SAMPLE_ROWS[:1] + SAMPLE_ROWS[3:]


def test_missing_readings_are_skipped_and_counted(read_chunks, caplog):
    caplog.set_level(logging.INFO)
    content = "time;value\n1;1,5\n2;-200,0\n3;\n4;OFF\n5;N/A\n6;-200\n7;2"
    chunks = read_chunks(content, missing=[-200, "off"])
    assert ([value for *_, value in get_readings(chunks)], get_rejections(chunks)) == ([1.5, 2], [])
    assert "5 missing readings skipped" in caplog.text
    read_chunks(content)
    assert "give --missing -200" in caplog.text
    chunks = read_chunks(pl.DataFrame({"time": [1, 2, 3], "value": [None, np.nan, 3]}))
    assert (len(get_readings(chunks)), get_rejections(chunks)[0][:2]) == (1, (2, "not_finite"))


DAILY_CSV = "time,value\n01/02/2024,1\n02/02/2024,2\n03/02/2024,3"


@pytest.mark.parametrize(
    ("content", "message", "settings"),
    [
        (DAILY_CSV, "01/02/2024 could be day first or month first", {"date_order": "dmy"}),
        ("time;value\n1;1.234\n2;987", "1.234 .* --decimal", {"decimal": ","}),
        ('time,value\n1,"1,234"\n2,987', "1,234 .* --decimal", {"decimal": "."}),
        ("time,value\n45000.25,1\n45000.5,2", "--time-format", {"time_format": "excel"}),
        ("time,value\n12:00,1\n12:01,2", "no dates", {"ignore_column": ["time"]}),
        ("time,value\n1 of 2024,1", "--time-format", {"time_format": "%j of %Y"}),
        ("time,load,forecast\n1,2,3", "--value-column", {"value_column": ["load"]}),
        ("time,no,value\n1,7,1\n1,8,2\n2,7,3\n2,8,4", "--series-col", {"series_column": ["no"]}),
        ("at,value\n2024-03-10 12:00 Uhr,1", "--time-format", {"time_format": "%F %R Uhr"}),
        ("time,room,value" + "".join(f"\n{i},{'ab'[i % 2]},{i % 2}.{i}" for i in range(10, 30)),
         'several series, named in "room"', {"series_column": ["room"]}),
        ("time,room,value" + "".join(f"\n{i % 20}.{i // 20},{'ab'[i // 20]},1" for i in range(40)),
         'several series, named in "room"', {"series_column": ["room"]}),
        ("time,Value,VALUE\n1,2,3", "both value", {"ignore_column": ["VALUE"]}),
        (DAILY_CSV + "\n13/02/2024,1\n14/02/2024,1\n15/02/2024,1\n02/16/2024,1\n02/17/2024,1",
         "is day first, but 02/16/2024", {"date_order": "dmy"}),
        ("series,value\n停盟\u3001,1".encode("cp932"), "--encoding", {"encoding": "cp932"}),
    ],
)  # fmt: skip
def test_ambiguity_error_names_the_option_that_resolves_it(read_chunks, content, message, settings):
    with pytest.raises(ValueError, match=message):
        read_chunks(content)
    assert any(chunk.records.series for chunk in read_chunks(content, **settings))


def test_readings_across_midnight_determine_the_date_order(read_chunks):
    chunks = get_readings(
        read_chunks(format_rows(SAMPLE_ROWS[:12], row="{s},{t:%m/%d/%Y %H:%M},{v}"))
    )
    assert chunks == SAMPLE_ROWS[:12]


def test_format_detected_in_a_later_block_applies_to_all_rows(read_chunks, monkeypatch):
    monkeypatch.setattr(delimited_source, "MAX_LINE", 200)
    rows = [f"{day:02}/02/2024;{'' if day < 20 else day};1.{day:03}" for day in range(1, 28)]
    content = "\n".join(["date;late;big", *rows, "28/02/2024;0,5;1.028", "01/01/2024;;1.000"])
    chunks = get_readings(read_chunks(content))
    assert [value for series, _, value in chunks if series == "big"] == list(range(1000, 1029))
    assert [time.day for series, time, _ in chunks if series == "late"] == list(range(20, 29))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff\r\n \n", "is empty"),
        ("series,time,value\n", "no rows"),
        (pl.DataFrame(schema={"value": pl.Float64}), "no rows"),
        ("time,value\n1,on\n2,off", "must hold numbers, but has 'on'"),
        ('[\n {"series": "a"}]', "no column holds numbers"),
        ('[{"value": 1},]', "not valid"),
        (b"PK\x03\x04...", "Excel"),
        (b"PAR1...", "in.csv: "),
        (gzip.compress(b"PAR1..."), "Parquet inside gzip"),
        ("[" + '{"a":' * 100_000, "JSON exceeds 32 levels"),
        (pl.DataFrame([json.loads('{"a":' * 33 + "1" + "}" * 33)]), "columns exceed 32 levels"),
        (gzip.compress(CLEAN_CSV.encode())[:-30], "gzip data is damaged"),
        (gzip.compress(b"1" * 5_000_000), "a line exceeds"),
        ("a," * 30_000 + "\n" + "1," * 30_000, "columns, and the limit is 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_unreadable_file_error_names_the_cause(read_chunks, content, message):
    with pytest.raises(ValueError, match=message):
        read_chunks(content)


@pytest.mark.parametrize("minutes", [20, 60])
@pytest.mark.parametrize("direction", [1, -1])
def test_repeated_daylight_saving_hour_is_resolved_by_row_order(read_chunks, minutes, direction):
    start = datetime(2024, 10, 26, 20, tzinfo=UTC)
    rows = [(s, start + timedelta(minutes=minutes * i), i) for i in range(30) for s in "ab"]
    local = [(s, t.astimezone(ZoneInfo("Europe/Berlin")), v) for s, t, v in rows][::direction]
    contents = [format_rows(local, row="{s},{t:%d.%m.%Y %H:%M},{v}")]
    if minutes < 60:
        contents.append(format_rows(local, "", '{{"series":"{s}","time":"{t:%F %T}","value":{v}}}'))
    for content in contents:
        assert sorted(get_readings(read_chunks(content, zone="Europe/Berlin"))) == sorted(rows)


def test_without_times_every_format_gives_the_same_result(read_chunks):
    wide = pl.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), ["a", "b"])
    long = wide.unpivot(variable_name="series")
    blank_times = long.with_columns(time=None).write_csv()
    results_by_format = []
    for content in (wide, wide.write_csv(), long, blank_times, "\n" + long.write_ndjson()):
        engine = create_engine()
        scored = engine.process_records(*read_chunks(content, batch_size=1000)[0][:2]).scored
        order = np.argsort(scored["series"], kind="stable")
        results_by_format.append(
            [scored[name][order] for name in ("series", "time", "value", "upper")]
        )
        np.testing.assert_equal(results_by_format[-1], results_by_format[0])
    assert np.isfinite(results_by_format[0][3]).any()


def test_json_lines_from_a_pipe_are_yielded_on_arrival(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    received, wait_results = threading.Semaphore(0), []

    def write_lines():
        with (tmp_path / "pipe").open("wb", buffering=0) as pipe:
            for line in JSON_LINES.splitlines(keepends=True)[:3]:
                pipe.write(line.encode())
                wait_results.append(received.acquire(timeout=20))

    threading.Thread(target=write_lines).start()
    chunks = []
    for chunk in read_file(tmp_path / "pipe", FileSettings(), 1000):
        chunks += get_readings([chunk])
        received.release()
    assert (chunks, wait_results) == (SAMPLE_ROWS[:3], [True] * 3)


@pytest.mark.parametrize(
    ("name", "separator", "header_line_count", "time_columns", "time_format", "columns"),
    [
        ("grafana_cpu.csv", ",", 1, slice(1), None, slice(1, 7)),
        ("household_power.txt", ";", 1, slice(2), "%d/%m/%Y %H:%M:%S", slice(2, 9)),
        ("nsrdb_atlanta.csv", ",", 3, slice(5), "%Y %m %d %H %M", slice(5, 13)),
        ("office_occupancy.txt", ",", 1, slice(1, 2), '"%Y-%m-%d %H:%M:%S"', slice(2, 8)),
        ("uci_air_quality.csv", ";", 1, slice(2), "%d/%m/%Y %H.%M.%S", slice(2, 15)),
    ],
)
def test_reference_text_files_match_naive_parsing(
    shared, name, separator, header_line_count, time_columns, time_format, columns
):
    path, expected = shared / "data/raw" / name, []
    lines = [line.split(separator) for line in path.read_text().splitlines() if line]
    names = (
        lines[header_line_count - 1][-6:]
        if "office" in name
        else lines[header_line_count - 1][columns]
    )
    for cells in lines[header_line_count:]:
        time_text = " ".join(cells[time_columns])
        time = (
            datetime.strptime(time_text, time_format).replace(tzinfo=UTC)
            if time_format
            else datetime.fromtimestamp(int(time_text) / 1000, UTC)
        )
        values = [float(cell.replace(",", ".")) for cell in cells[columns]]
        pairs = zip(names, values, strict=True)
        expected += [(n.strip('"'), time, v) for n, v in pairs if v != -200 and not np.isnan(v)]
    settings = FileSettings(missing=["-200"] * ("uci" in name))
    assert get_readings(read_file(path, settings, 5000)) == expected


@pytest.mark.parametrize(
    "name", ["data/nab_real", "data/uci_air_quality", "hopcpt-table/solar_small"]
)
def test_reference_parquet_files_match_polars(shared, name):
    table = pl.read_parquet(shared / f"{name}.parquet").drop_nulls("value")
    table = table.sort("time", maintain_order=True) if "nab" in name else table
    chunks = [
        chunk.records for chunk in read_file(shared / f"{name}.parquet", FileSettings(), 20_000)
    ]
    assert [series for records in chunks for series in records.series] == table["series"].to_list()
    np.testing.assert_equal(np.concatenate([r.value for r in chunks]), table["value"].to_numpy())
    times = table["time"].dt.epoch("ns").to_numpy()
    np.testing.assert_equal(np.concatenate([records.time for records in chunks]), times)
