"""Logger and utility exports: each is read correctly, or rejected with the option that reads it."""

import io
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from file_support import (
    CLEAN_CSV,
    SAMPLE_ROWS,
    get_readings,
    get_rejections,
    write_and_read_chunks,
)

from driftband.streams.files import delimited_source


@pytest.fixture
def read_rows(tmp_path):
    """Return (series, time, value) for a file, and assert that no row is rejected."""

    def read_content(content, **settings):
        chunks = write_and_read_chunks(tmp_path / "in.csv", content, 1000, **settings)
        assert get_rejections(chunks) == []
        return get_readings(chunks)

    return read_content


def generate_times(start, minutes, count):
    first = datetime.fromisoformat(start).replace(tzinfo=UTC)
    return [first + timedelta(minutes=minutes * i) for i in range(count)]


def format_table(header, row_format, times):
    """Row `i` has the value `v` = i + 0.5. `hhmm` and `doy` have no leading zeros."""
    rows = [
        row_format.format(
            t=t,
            i=i,
            v=i + 0.5,
            hhmm=int(f"{t:%H%M}"),
            doy=int(f"{t:%j}"),
            hours=t.hour + t.minute / 60,
        )
        for i, t in enumerate(times)
    ]
    return "\n".join([header, *rows, ""])


def build_expected(series, times):
    return [(series, t, i + 0.5) for i, t in enumerate(times)]


@pytest.mark.parametrize(
    ("pattern", "start", "minutes", "count"),
    [
        ("%y/%m/%d %H:%M", "2023-03-25", 360, 60),
        ("%y.%m.%d %H:%M", "2021-11-09T20:00", 30, 12),
        ("%y-%m-%d", "2022-04-14", 1440, 10),
        ("%y/%m/%d", "2019-10-02", 1440, 70),
        ("%y-%b-%d %H:%M", "2023-03-25", 360, 20),
        ("%m.%d.%y %H:%M", "2021-03-04T21:00", 20, 14),
        ("%m.%d.%Y %H:%M", "2021-03-04T21:00", 20, 14),
        ("%d.%m.%y %H:%M", "2021-03-04T21:00", 20, 14),
        ("%d/%m/%y", "2024-02-13", 1440, 10),
        ("%d/%m/%y", "2024-01-05", 7 * 1440, 52),
        ("%d.%m.%Y %H:%M", "2024-03-05", 10, 12),
        ("%d-%b-%y %H:%M", "2024-03-05", 10, 12),
    ],
)
def test_date_order_with_regular_steps_is_selected(read_rows, pattern, start, minutes, count):
    times = generate_times(start, minutes, count)
    content = format_table("when,level", f"{{t:{pattern}}},{{v}}", times)
    assert read_rows(content) == build_expected("level", times)


@pytest.mark.parametrize("pattern", ["%m/%d/%Y", "%d/%m/%y"])
def test_monthly_dates_of_several_years_are_regular(read_rows, pattern):
    times = [datetime(2020 + i // 12, i % 12 + 1, 1, tzinfo=UTC) for i in range(40)]
    content = format_table("month,level", f"{{t:{pattern}}},{{v}}", times)
    assert read_rows(content) == build_expected("level", times)


def test_two_regular_date_orders_require_the_option(read_rows):
    times = generate_times("2023-06-19T08:00", 10, 20)
    content = format_table("time,level", "{t:%y/%m/%d %H:%M},{v}", times)
    with pytest.raises(ValueError, match="--date-order dmy or ymd"):
        read_rows(content)
    assert read_rows(content, date_order="ymd") == build_expected("level", times)


@pytest.mark.parametrize(
    ("header", "row_format", "minutes"),
    [
        ("#YY MM DD hh mm level\n#yr mo dy hr mn m", "{t:%Y %m %d %H %M} {v}", 10),
        ("YY MM DD hh level", "{t:%y %m %d %H} {v}", 60),
        ("YEAR,MO,DY,HR,level", "{t:%Y,%m,%d,%H},{v}", 60),
        ("Tag;Monat;Jahr;Stunde;Minute;level", "{t:%d;%m;%Y;%H;%M};{v}", 10),
        ("año,mes,día,hora,level", "{t:%Y,%m,%d,%H:%M},{v}", 10),
        ("年,月,日,時,level", "{t:%Y,%m,%d,%H},{v}", 60),
        ("level,yr,mon,day,hr,min,sec", "{v},{t:%Y,%b,%d,%H,%M,%S}", 0.25),
        ("Year,DOY,PST,level", "{t:%Y},{doy},{hhmm},{v}", 30),
        ("year,jday,hhmm,level", "{t:%Y,%j,%H%M},{v}", 30),
        ("Year,Day,Time,level", "{t:%Y},{doy},{hhmm},{v}", 30),
        ("Year_RTM,Day_RTM,Hour_Minute_RTM,level", "{t:%Y},{doy},{hhmm},{v}", 30),
        ("Year,Day of Year,Hour (UTC),level", "{t:%Y},{doy},{t.hour},{v}", 60),
        ("Year,DoY,Hour,level", "{t:%Y},{doy},{hours},{v}", 30),
        ("Year,DOY,level", "{t:%Y},{doy},{v}", 1440),
        ("Date,Time,level", "{t:%F},{hhmm},{v}", 30),
        ("Date,Time,level", "{t:%Y%m%d,%H%M%S},{v}", 7.5),
        ("Datum,Stunde,level", "{t:%d.%m.%Y},{t.hour},{v}", 60),
        ("YYYYMMDD,HH,level", "{t:%Y%m%d},{t.hour},{v}", 60),
        ("Date,Interval,level", "{t:%F,%H:%M}-{t:%H}:59,{v}", 60),
        ("time,year,month,hour,level", "{t:%F %T,%Y,%m,%H},{v}", 60),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_time_split_over_columns_is_joined(read_rows, header, row_format, minutes, direction):
    times = generate_times("2024-02-28T22:00" if minutes < 1440 else "2024-02-28", minutes, 60)
    rows = format_table("", row_format, times).split("\n")[::direction]
    content = "\n".join([header, *filter(None, rows)])
    assert read_rows(content) == build_expected("level", times)


def test_year_and_month_columns_are_dates(read_rows):
    months = [datetime(2020 + i // 12, i % 12 + 1, 1, tzinfo=UTC) for i in range(30)]
    content = format_table("Year,Month,level", "{t.year},{t.month},{v}", months)
    assert read_rows(content) == build_expected("level", months)
    years = [datetime(1990 + i, 1, 1, tzinfo=UTC) for i in range(30)]
    content = format_table("Year,level", "{t.year},{v}", years)
    assert read_rows(content) == build_expected("level", years)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("Month", "%b-%y"), ("Period", "%B %Y"), ("YYYYMM", "%Y%m"), ("Date", "%d%m%Y")],
)
def test_unknown_date_format_requires_the_option(read_rows, name, pattern):
    months = [datetime(2020 + i // 12, i % 12 + 1, 1, tzinfo=UTC) for i in range(30)]
    content = format_table(f"{name},level", f"{{t:{pattern}}},{{v}}", months).replace("\n0", "\n")
    with pytest.raises(ValueError, match="--time-format"):
        read_rows(content)
    assert read_rows(content, time_format=pattern) == build_expected("level", months)


def test_excel_day_numbers_are_joined_with_a_time_of_day(read_rows):
    rows = read_rows("Date,Time,level\n45361,23:30,0.5\n45362,00:00,1.5")
    assert rows == build_expected("level", generate_times("2024-03-10T23:30", 30, 2))


def test_period_numbers_are_not_read_as_hours(read_rows):
    rows = [f"2024-03-05,{period},1" for period in range(1, 49)]
    with pytest.raises(ValueError, match="neither hours nor HHMM"):
        read_rows("\n".join(["date,period,value", *rows]), time_column=["date", "period"])


@pytest.mark.parametrize("header", ["y", "x,y", "m,s", "hour,load", "a,b,c,d"])
def test_small_integers_without_a_time_are_read_in_row_order(read_rows, header):
    names = header.split(",")
    table = pl.DataFrame(np.random.default_rng(0).integers(1, 13, (40, len(names))), names)
    assert len(read_rows(table.write_csv())) == 40 * len(names)


def test_quantities_named_like_time_parts_remain_series(read_rows):
    times = generate_times("2024-01-01", 1440, 9)
    content = format_table("Year,Month,Day,Min,Max,mm", "{t:%Y,%m,%d},{i},1{i},{i}", times)
    assert {row[:2] for row in read_rows(content)} == {
        (name, t) for name in ("Min", "Max", "mm") for t in times
    }


@pytest.mark.parametrize(
    ("header", "row_format", "time_format"),
    [
        ("a,b,c,level", "{t:%Y},{doy},{hhmm},{v}", "%Y %j %H%M"),
        ("a,b,c,d,level", "{t:%Y,%m,%d},{t.hour},{v}", "%Y %m %d %H"),
        ("a,b,c,d,level", "{t:%Y,%m,%d},{t.hour},{v}", None),
        ("year,week,dow,hour,level", "{t:%G,%V,%u,%H},{v}", "%G %V %u %H"),
        ("a,b,c,d,level", "{t:%y,%m,%d,%H},{v}", "%y %m %d %H"),
        ("Vuosi,Kk,Pv,Klo,level", "{t.year},{t.month},{t.day},{t:%R},{v}", None),
        ("yymmdd,hhmm,level", "{t:%y%m%d},{hhmm},{v}", "%y%m%d %H%M"),
        ("quand,level", "le {t:%d/%m/%Y à %Hh%M},{v}", "le %d/%m/%Y à %Hh%M"),
        ("日時,level", "{t:%Y年%m月%d日 %H時%M分},{v}", "%Y年%m月%d日 %H時%M分"),
    ],
)
def test_unknown_time_layout_is_not_read_in_row_order(read_rows, header, row_format, time_format):
    times = generate_times("2024-02-28T22:00", 60, 40)
    content = format_table(header, row_format, times)
    with pytest.raises(ValueError, match="--time-format"):
        read_rows(content)
    rows = read_rows(content, time_column=header.split(",")[:-1], time_format=time_format)
    assert rows == build_expected("level", times)


@pytest.mark.parametrize(
    ("header", "row_format"), [("month,day,hour", "{t:%m,%d,%H}"), ("Uhrzeit", "{t:%T}")]
)
def test_time_without_a_year_requires_ignore_column(read_rows, header, row_format):
    content = format_table(
        f"{header},level", row_format + ",{v}", generate_times("2024-02-28", 60, 20)
    )
    with pytest.raises(ValueError, match="--ignore-column"):
        read_rows(content)
    assert len(read_rows(content, ignore_column=header.split(","))) == 20


@pytest.mark.parametrize(
    ("zone", "start", "header", "row_format"),
    [
        ("America/Denver", "2023-11-05T05:00", "time,tz_cd", "{t:%F %R,%Z}"),
        ("America/Chicago", "2023-11-05T05:00", "time,tz_cd", "{t:%F %R,%Z}"),
        ("Europe/Paris", "2023-10-28T22:00", "time,x", "{t:%F %R,%Z}"),
        ("Europe/Paris", "2023-03-25T22:00", "date,time,Zone", "{t:%F,%R,%:z}"),
        ("Europe/Lisbon", "2023-10-28T22:00", "time,Zone", "{t:%F %R,%Z}"),
        ("Australia/Adelaide", "2023-04-01T14:00", "time,utc_offset", "{t:%F %R,%z}"),
        ("Asia/Kolkata", "2023-04-01T14:00", "time,UTC offset (h)", "{t:%F %R},5.5"),
        ("Etc/GMT+3", "2023-04-01T14:00", "time,clock", "{t:%F %R},UTC-3"),
        ("Europe/Paris", "2023-10-28T22:00", "time,tz", "{t:%F %R},Europe/Paris"),
        ("America/Denver", "2023-11-05T05:00", "time", "{t:%F %T %Z}"),
        ("America/Denver", "2023-11-05T05:00", "when", "{t:%m/%d/%Y %I:%M %p %Z}"),
        ("UTC", "2023-11-05T05:00", "time_utc,timezone", "{t:%F %R},Europe/Paris"),
    ],
)
@pytest.mark.parametrize("has_option", [False, True])
def test_zone_of_each_row_is_applied(read_rows, zone, start, header, row_format, has_option):
    times = generate_times(start, 20, 90)
    local_times = [t.astimezone(ZoneInfo(zone)) for t in times]
    content = format_table(f"{header},level", row_format + ",{v}", local_times)
    assert read_rows(content, zone=zone if has_option else None) == build_expected("level", times)


def test_ambiguous_zone_abbreviation_requires_the_option(read_rows):
    times = generate_times("2024-01-10", 60, 9)
    local_times = [t.astimezone(ZoneInfo("Asia/Shanghai")) for t in times]
    content = format_table("time,tz,level", "{t:%F %R,%Z},{v}", local_times)
    with pytest.raises(ValueError, match=r'"CST".*--zone'):
        read_rows(content)
    for zone in ("Asia/Shanghai", "+08:00"):
        assert read_rows(content, zone=zone) == build_expected("level", times)


def test_column_of_areas_named_zone_still_names_series(read_rows):
    rows = [f"2024-01-01 0{hour}:00,{area},1" for hour in range(8) for area in ("WEST", "EAST")]
    rows = read_rows("\n".join(["time,zone,value", *rows]))
    assert [(series, t.hour) for series, t, _ in rows[:2]] == [("WEST", 0), ("EAST", 0)]


@pytest.mark.parametrize(
    ("name", "identifier"),
    [
        ("EAN code", "541400000000000777"),
        ("Zählernummer", "4711"),
        ("Serial No.", "20481"),
        ("Meter Number", "77"),
        ("Logger ID", "12"),
        ("compteur", "21000000000042"),
        ("gauge", "0123456"),
        ("EAN", "5.41E+17"),
        ("No.", "{i}"),
    ],
)
def test_identifier_is_not_a_reading(read_rows, name, identifier):
    times = generate_times("2024-01-10", 60, 9)
    content = format_table(f"time,{name},level", f"{{t:%F %R}},{identifier},{{v}}", times)
    assert read_rows(content) == build_expected("level", times)


@pytest.mark.parametrize("name", ["EAN", "aansluiting"])
@pytest.mark.parametrize("is_parquet", [False, True])
def test_several_identifiers_name_series(read_rows, name, is_parquet):
    identifiers = [541400000000000777, 541400000000000778]
    rows = [(t, i, 1.5) for t in generate_times("2024-01-10", 60, 9) for i in identifiers]
    table = pl.DataFrame(rows, ["time", name, "kWh"], orient="row")
    expected = [(f"{identifier}/kWh", t, value) for t, identifier, value in rows]
    assert read_rows(table if is_parquet else table.write_csv()) == expected


def test_counters_and_constants_remain_readings(read_rows):
    times = generate_times("2024-01-10", 60, 9)
    content = format_table(
        "time,Wh,register,NO,limit", "{t:%F %R},12345678{i},00123{i},{i}0,500", times
    )
    assert {series for series, *_ in read_rows(content)} == {"Wh", "register", "NO", "limit"}


def format_annotated_table(index, tags):
    names, values = ",".join(tags), ",".join(tags.values())
    header = (
        f"#group,false,false,false,false{',true' * len(tags)}\n"
        f"#default,_result,,,{',' * len(tags)}\n,result,table,_time,_value,{names}"
    )
    row_format = f",,{index},{{t:%FT%TZ}},{{v}},{values}"
    return format_table(header, row_format, generate_times("2024-01-10", 1, 6))


@pytest.mark.parametrize("direction", [1, -1])
def test_tables_with_different_columns_are_matched_by_name(tmp_path, direction):
    tags = [{"pump": "a"}, {"hall": "x", "line": "y", "pump": "b"}, {"pump": "c", "hall": "x"}]
    tables = [format_annotated_table(*item) for item in enumerate(tags)][::direction]
    chunks = write_and_read_chunks(tmp_path / "in.csv", "\n".join(tables), 1000)
    times = generate_times("2024-01-10", 1, 6)
    assert sorted(get_readings(chunks)) == [row for s in "abc" for row in build_expected(s, times)]
    assert get_rejections(chunks) == []
    assert not len(chunks[0].records.features.key)


def test_series_column_that_varies_only_in_later_blocks_is_named(read_rows, monkeypatch):
    monkeypatch.setattr(delimited_source, "MAX_LINE", 200)
    content = "\n".join(
        format_annotated_table(index, {"_field": "bar", "pump": pump})
        for index, pump in enumerate("abc")
    )
    with pytest.raises(ValueError, match="each of '_field', 'pump' as --series-column"):
        read_rows(content)
    rows = read_rows(content, series_column=["_field", "pump"])
    assert [series for series, *_ in rows] == [f"bar/{pump}" for pump in "aaaaaabbbbbbcccccc"]


@pytest.mark.parametrize("block_size", [150, 1 << 20])
def test_repeated_headers_are_skipped(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr(delimited_source, "MAX_LINE", block_size)
    times = generate_times("2024-01-10", 60, 30)
    rows = format_table("", "{t:%F %R};{v}", times).strip().split("\n")
    header = ["Logger export", "Zeit;Pegel", ";cm"]
    swapped = [";".join(row.split(";")[::-1]) + ";7" for row in rows[20:]]
    lines = [*header, *rows[:10], *header, *rows[10:20], "Pegel;Zeit;Akku", *swapped, "x;y;z"]
    chunks = write_and_read_chunks(tmp_path / "in.csv", "\n".join(lines), 1000)
    assert [row for row in get_readings(chunks) if row[0] == "Pegel"] == build_expected(
        "Pegel", times
    )
    assert [row[1] for row in get_readings(chunks) if row[0] == "Akku"] == times[20:]
    assert [rejection[:2] for rejection in get_rejections(chunks)] == [(len(lines), "bad_time")]


def test_overlapping_tables_with_different_titles_are_not_merged(read_rows):
    content = "".join(
        format_table(f"{title}\ntime,level", "{t:%F %R},{v}", generate_times(start, 60, 6))
        for title, start in (("Tank A", "2024-01-10T00:00"), ("Tank B", "2024-01-10T00:10"))
    )
    with pytest.raises(ValueError, match=r'"Tank B".*--sort always'):
        read_rows(content)
    assert len(read_rows(content, sort="always")) == 12


def format_day_rows(labels):
    """Values count up through three days, each of which also has a meter and a total."""
    days = [
        [
            f"{13 + day}/05/2025",
            "M1",
            *(str(day * len(labels) + i + 0.5) for i in range(len(labels))),
        ]
        for day in range(3)
    ]
    return "\n".join(map(",".join, [["Day", "Kind", *labels, "Total"], *([*d, "9"] for d in days)]))


@pytest.mark.parametrize(
    ("labels", "start"),
    [
        ([f"{hour:02}:00 - {(hour + 1) % 24:02}:00" for hour in range(24)], "00:00"),
        ([f"{t:%H:%M}" for t in generate_times("2025-01-01T00:30", 30, 48)], "00:30"),
        ([f"{t:%I:%M %p}" for t in generate_times("2025-01-01", 15, 96)], "00:00"),
        ([f"kWh {hour}:00" for hour in range(1, 25)], "01:00"),
        ([f"HE{hour:02}" for hour in range(1, 25)], "00:00"),
        ([f"Hour {hour}" for hour in range(24)], "00:00"),
    ],
)
def test_row_per_day_is_one_series(read_rows, labels, start):
    times = generate_times(f"2025-05-13T{start}", 1440 / len(labels), 3 * len(labels))
    assert read_rows(format_day_rows(labels)) == build_expected("in", times)


def test_numbered_columns_of_daily_rows_require_the_option(read_rows):
    content = format_day_rows([str(number) for number in range(1, 49)])
    with pytest.raises(ValueError, match="--unpivot always or --unpivot never"):
        read_rows(content)
    times = generate_times("2025-05-12T22:00", 30, 144)
    assert read_rows(content, unpivot="always", zone="Europe/Rome") == build_expected("in", times)
    assert len({series for series, *_ in read_rows(content, unpivot="never")}) == 49


def test_different_quantities_at_fixed_times_remain_series(read_rows):
    rows = read_rows("date,Temp 07:00,Rain 14:00,Wind 21:00\n2024-01-01,1,2,3\n2024-01-02,4,5,6")
    assert [series for series, *_ in rows] == ["Temp 07:00", "Rain 14:00", "Wind 21:00"] * 2


def test_column_per_date_is_rejected(read_rows):
    content = "item,2024-01-01,2024-01-02,2024-01-03\na,1,2,3\nb,4,5,6"
    with pytest.raises(ValueError, match="a row per date"):
        read_rows(content)


def create_workbook(**sheets):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        clock_format = workbook.add_format({"num_format": "hh:mm"})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row, 1):
                    cell_format = clock_format if isinstance(cell, time) else None
                    sheet.write(row_index, column_index, cell, cell_format)
    return file.getvalue()


WORKBOOK_TIMES = generate_times("2025-03-01T22:00", 30, 12)
WORKSHEET = [["When", "level"]] + [
    [t.replace(tzinfo=None), i + 0.5] for i, t in enumerate(WORKBOOK_TIMES)
]


@pytest.mark.parametrize(
    "rows",
    [
        WORKSHEET,
        [[], ["Level report"], ["Printed", date(2025, 4, 1)], [], *WORKSHEET],
        [["Day", "Clock", "level"]] + [[t.date(), t.time(), v] for t, v in WORKSHEET[1:]],
        [["When", "level"]]
        + [[f"{t:%d-%m-%Y %H:%M}", str(v).replace(".", ",")] for t, v in WORKSHEET[1:]],
    ],
    ids=["timestamps", "titles", "date and time", "text"],
)
def test_workbook_is_read_from_its_only_table(read_rows, rows):
    cover = [["Customer", "A"], ["Exported", date(2025, 4, 1)], ["Rows", 12], ["Meter", 7]]
    content = create_workbook(Cover=cover, Data=rows, Empty=[])
    assert read_rows(content) == build_expected("level", WORKBOOK_TIMES)


def test_workbook_with_several_tables_requires_the_option(read_rows):
    content = create_workbook(East=WORKSHEET[:5], West=WORKSHEET)
    with pytest.raises(ValueError, match="'East', 'West': select one with --sheet"):
        read_rows(content)
    with pytest.raises(ValueError, match="\"North\" is not one of 'East', 'West'"):
        read_rows(content, sheet="North")
    assert read_rows(content, sheet="West") == build_expected("level", WORKBOOK_TIMES)


def test_workbook_numbers_are_exact_and_error_cells_are_rejected(tmp_path):
    content = create_workbook(Data=[["time", "value"], [60, 1.234], [120, "#DIV/0!"], [180, 1e-7]])
    chunks = write_and_read_chunks(tmp_path / "in.xlsx", content)
    assert [value for *_, value in get_readings(chunks)] == [1.234, 1e-7]
    assert [rejection[:2] for rejection in get_rejections(chunks)] == [(3, "bad_field")]


@pytest.mark.parametrize(
    ("name", "limit", "message"),
    [
        ("MAX_WORKBOOK_BYTES", 10_000, "10,000 bytes unpacked"),
        ("MAX_WORKSHEET_CELLS", 9, "9 cells"),
    ],
)
def test_workbook_size_is_limited(read_rows, monkeypatch, name, limit, message):
    monkeypatch.setattr(f"driftband.streams.files.workbook_source.{name}", limit)
    with pytest.raises(ValueError, match=message):
        read_rows(create_workbook(Data=WORKSHEET))


def test_only_a_large_table_needs_a_temporary_directory(read_rows, monkeypatch, tmp_path):
    monkeypatch.setattr(delimited_source, "MAX_LINE", 500)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "spool"))
    assert read_rows(CLEAN_CSV) == SAMPLE_ROWS
    monkeypatch.setattr("driftband.streams.files.spool.MAX_MEMORY_BYTES", 3000)
    with pytest.raises(FileNotFoundError):
        read_rows(CLEAN_CSV)
    (tmp_path / "spool").mkdir()
    assert read_rows(CLEAN_CSV) == SAMPLE_ROWS
    assert not list((tmp_path / "spool").iterdir())


def test_zip_archive_is_rejected(read_rows):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("readings.csv", CLEAN_CSV)
    with pytest.raises(ValueError, match="unpack it"):
        read_rows(file.getvalue())


def test_series_of_a_cohort_are_interleaved_by_time(read_rows):
    rows = [f"{series},{second},east,1" for series in "ab" for second in (60, 120)]
    rows = read_rows("\n".join(["series,time,cohort,value", *rows]))
    assert [series for series, *_ in rows] == list("abab")


def test_spaces_around_names_do_not_split_a_series(read_rows):
    names = ["tank 1", "tank 1 ", " tank\u00a01", "tank 1\t"]
    records = [{"series": name, "time": i, "value": 1.0} for i, name in enumerate(names)]
    for content in (
        "\n".join(map(json.dumps, records)),
        json.dumps(records),
        pl.DataFrame(records),
    ):
        assert [series for series, *_ in read_rows(content)] == ["tank 1"] * 4


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("time,value\n60,\n120,\n180,", {}),
        ("series,time,value\na,60,NA\na,120,null", {}),
        ("time,a,b\n60,-999,-999\n120,-999,", {"missing": ["-999"]}),
        (pl.DataFrame({"time": [60, 120], "value": [None, None]}), {}),
    ],
)
def test_table_without_values_is_an_error(read_rows, content, settings):
    with pytest.raises(ValueError, match="is empty or marks a missing value"):
        read_rows(content, **settings)


@pytest.mark.parametrize("absent_value", ["", "NaN"])
def test_forecast_without_a_value_is_yielded(read_rows, absent_value):
    rows = read_rows(f"time,forecast,value\n60,1,2\n120,1,{absent_value}")
    np.testing.assert_equal([value for *_, value in rows], [2, np.nan])
