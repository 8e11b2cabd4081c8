"""One table in many file formats, and functions that read files in tests."""

import gzip
import re
from datetime import UTC, datetime, timedelta

import polars as pl

from driftband.streams.files.reader import read_file
from driftband.streams.files.settings import FileSettings

START_TIME = datetime(2024, 3, 10, 18, tzinfo=UTC)
TIMES = [START_TIME + timedelta(hours=5 * i) for i in range(30)]
SAMPLE_ROWS = [
    (series, time, 1190.5 + 7.25 * i - 1300 * (series == "b"))
    for i, time in enumerate(TIMES)
    for series in ("Süd 1", "b")
]


def format_rows(rows=SAMPLE_ROWS, header="series,time,value", row="{s},{t:%Y-%m-%dT%H:%M:%SZ},{v}"):
    lines = [row.format(s=s, t=t, v=v, epoch=int(t.timestamp())) for s, t, v in rows]
    return "\n".join([header, *lines, ""]).lstrip("\n")


CLEAN_CSV = format_rows()
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
JSON_LINES = format_rows(header="", row='{{"series":"{s}","time":{epoch},"value":{v}}}')


def write_and_read_chunks(path, content, batch_size=7, **settings):
    if isinstance(content, pl.DataFrame):
        content.write_parquet(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_file(path, FileSettings(**settings), batch_size))


def get_readings(chunks):
    return [
        (series, datetime.fromtimestamp(time / 1e9, UTC), value)
        for records, *_ in chunks
        for series, time, value in zip(records.series, records.time, records.value, strict=True)
    ]


def get_rejections(chunks):
    return [rejection for chunk in chunks for rejection in chunk.rejections]


def replace_line(content, line_number, line):
    lines = content.split("\n")
    lines[line_number - 1] = line
    return "\n".join(lines)


FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": format_rows(header="series time value", row='"{s}"   {epoch}  {v}'),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands points": re.sub(r";1(\d{3},)", r";1.\1", DECIMAL_COMMA_CSV),
    "thousands spaces": re.sub(r";1(\d{3},)", ";1\u00a0\\1", DECIMAL_COMMA_CSV),
    "thousands commas": format_rows(row='{s},{epoch},"{v:,}"'),
    "typographic minus": CLEAN_CSV.replace(",-", ",\u2212"),
    "padded": CLEAN_CSV.replace(",", " , "),
    "quoted": format_rows(header='"series","time","value"', row='"{s}", "{epoch}", "{v}"'),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "byte order mark": CLEAN_CSV.encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "title": "Pump report, March\n\n" + CLEAN_CSV,
    "details": "Date,2024-04-01,\nRows,60,\n,,\n" + CLEAN_CSV,
    "group names": "Where,When,What\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "units": format_rows(header="series,time,value\n,UTC,bar"),
    "blank rows": CLEAN_CSV.replace("\nb", "\n\n,,\n  \nb") + "\n\n",
    "empty columns": CLEAN_CSV.replace("\n", ",,\n"),
    "letter case": format_rows(header="SERIES,Time ,Value"),
    "other order": format_rows(header="value,time,series", row="{v},{epoch},{s}"),
    "other names": format_rows(header="Device ID,Timestamp (UTC),value"),
    "names by content": format_rows(header="Pumpe,Zeit,value"),
    "units on values": format_rows(row="{s},{epoch},{v} kW"),
    "offset in the header": format_rows(
        [(s, t - timedelta(hours=5), v) for s, t, v in SAMPLE_ROWS],
        'series,"Date Time, GMT-05:00",value',
        "{s},{t:%F %T},{v}",
    ),
    "database dump": format_rows(header="id,tag,created,_value", row="{v:.0f},{s},{epoch},{v}"),
    "packed dates": format_rows(header="series,MESS,value", row="{s},{t:%Y%m%d%H%M},{v}"),
    "notes": format_rows(header="series,time,value,note", row='{s},{epoch},{v},"a;b,\n""c"""'),
    "pandas index": format_rows(header=",series,time,value", row="{t:%j%H},{s},{epoch},{v}"),
    "date and time": format_rows(
        header="series,Time,Date,value", row="{s},{t:%H.%M.%S,%d.%m.%y},{v}"
    ),
    "date and hour": format_rows(
        header="series,date,hour,value", row="{s},{t:%Y-%m-%d},{t.hour},{v}"
    ),
    "date parts": format_rows(
        header="series,Year,Month,Day,Hour,value", row="{s},{t:%Y,%m,%d,%H},{v}"
    ),
    "excel days": format_rows(header="series,date,value", row="{s},DAYS{epoch},{v}"),
    "json lines": JSON_LINES,
    "json lines from windows": ("\n" + JSON_LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "json lines in gzip": gzip.compress(JSON_LINES.encode()),
    "json array": "[\n" + ",\n".join(JSON_LINES.splitlines()) + "]",
    "json lines with other names": JSON_LINES.replace('"time"', '"Timestamp"').encode("utf-8-sig"),
    "json lines in local time": format_rows(
        SAMPLE_ROWS, "", '{{"series":"{s}","time":"{t:%F %T}","value":{v}}}'
    ),
    "json lines with quoted numbers": re.sub(r'"value":(.*)}', r'"value":"\1"}', JSON_LINES),
    "no-break spaces": CLEAN_CSV.replace(" ", "\u00a0", 1),
    "parquet": pl.DataFrame(SAMPLE_ROWS, ["Series", "Time", "Value"], orient="row"),
    "parquet of text": pl.read_csv(CLEAN_CSV.encode(), infer_schema=False),
}
for time in TIMES:
    timestamp = time.timestamp()
    FILE_VARIANTS["excel days"] = FILE_VARIANTS["excel days"].replace(
        f"DAYS{timestamp:.0f}", str(timestamp / 86400 + 25569)
    )
