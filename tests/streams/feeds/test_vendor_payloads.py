"""Vendor payloads that are easy to misread, and the fields that are skipped."""

import json
import logging

import pytest
from feed_support import create_message, get_values_by_series, post_body, translate_messages
from support import START_TIME_S, create_engine, run_driftband

from driftband.streams.connectors.ingestion import Ingestor
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.settings import MappingSettings
from driftband.streams.schema.events import ControlEvent
from driftband.streams.skip_counters import SKIPPED_INPUT, SkipCounter

START_TIME_TEXT = "2025-06-15T15:06:40Z"
DEBEZIUM = {"format": "debezium", "name_path": ["after.tank"]}


def create_change(columns, types=None):
    """Create a Debezium insert, with a schema if `types` gives logical types by column."""
    event = {"op": "c", "after": {"tank": "t1"} | columns, "source": {"ts_ms": START_TIME_S * 1000}}
    if types is None:
        return create_message(event)
    fields = [{"field": column, "name": name} for column, name in types.items()]
    return create_message(
        {"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": event}
    )


def count_skipped(*messages, **settings):
    initial_counts = dict(SKIPPED_INPUT.counts)
    translate_messages(*messages, **settings)
    return {
        key: n - initial_counts[key]
        for key, n in SKIPPED_INPUT.counts.items()
        if n > initial_counts[key]
    }


def test_senml_records_that_differ_in_unit_are_separate_series():
    pack = [
        {"bn": "buoy", "bt": START_TIME_S, "bu": "Cel", "v": 11},
        {"u": "lat", "v": 54.2},
        {"t": 60, "v": 12},
        {"bu": "%EL", "v": 97},
        {"n": ":wind", "u": "m/s", "v": 6},
    ]
    records, _ = get_decoder(MappingSettings(format="senml"), is_native_topic=False)(
        [create_message(pack)]
    )
    assert sorted(zip(records.series, records.value, strict=True)) == [
        ("buoy/%EL", 97),
        ("buoy/Cel", 11),
        ("buoy/Cel", 12),
        ("buoy/lat", 54.2),
        ("buoy:wind", 6),
    ]


def test_senml_units_in_separate_packs_are_not_mixed():
    packs = [create_message([{"n": "d", "u": unit, "v": 1}]) for unit in ("V", "V", "A", "V")]
    records, _ = translate_messages(*packs, format="senml")
    assert [record["series"] for record in records] == ["d", "d", "d/A", "d/V"]
    records, _ = translate_messages(*packs, format="senml", name_path=["name_with_unit"])
    assert [record["series"] for record in records] == ["d/V", "d/V", "d/A", "d/V"]


@pytest.mark.parametrize("encoded", [{"scale": 3, "value": "7nc="}, "-4.489"])
def test_a_schemaless_decimal_is_read_if_its_scale_is_known(encoded):
    records, rejects = translate_messages(create_change({"level": encoded}), **DEBEZIUM)
    assert (get_values_by_series(records), rejects) == ({"t1/level": -4.489}, [])


@pytest.mark.parametrize("encoded", ["7nc=", "Bw==", "AYag"])
def test_a_schemaless_decimal_without_scale_is_rejected_and_other_columns_are_read(encoded):
    change = create_change({"level": encoded, "bar": 2.5, "state": "Idle", "pump": "P101"})
    records, [reject] = translate_messages(change, **DEBEZIUM)
    assert get_values_by_series(records) == {"t1/bar": 2.5}
    assert "'level'" in reject["detail"] and "decimal.handling.mode" in reject["detail"]
    assert translate_messages(change, field_path=["after.bar"], **DEBEZIUM)[1] == []


@pytest.mark.parametrize("has_schema", [True, False])
def test_debezium_dates_give_the_time_and_temporal_columns_are_not_series(has_schema):
    columns = {
        "day": 20_500,
        "due_date": 20_600,
        "taken": START_TIME_S * 1000,
        "seen": START_TIME_S * 10**6,
    }
    names = "Date", "Date", "Timestamp", "MicroTimestamp"
    types = {c: f"io.debezium.time.{name}" for c, name in zip(columns, names, strict=True)}
    readings = {"liters": 20_500, "disk_used": 12 * 10**11, "pulses": START_TIME_S}
    change = create_change(columns | readings, types if has_schema else None)
    records, rejects = translate_messages(change, time_path=["after.day"], **DEBEZIUM)
    assert (get_values_by_series(records), rejects) == (
        {f"t1/{name}": n for name, n in readings.items()},
        [],
    )
    assert {record["time"] for record in records} == {"2026-02-16T00:00:00Z"}
    assert (
        translate_messages(change, time_path=["after.taken"], **DEBEZIUM)[0][0]["time"]
        == START_TIME_TEXT
    )


def test_telegraf_line_protocol_gives_the_same_readings_as_its_json():
    line = f'cpu,host=a,core=0 idle=97.5,ticks=3i,mode="eco" {START_TIME_S}000000000\n'.encode()
    tags, fields = {"core": "0", "host": "a"}, {"idle": 97.5, "ticks": 3}
    document = {"name": "cpu", "tags": tags, "fields": fields, "timestamp": START_TIME_S}
    records, rejects = translate_messages(create_message(line), format="telegraf")
    expected, _ = translate_messages(create_message(document), format="telegraf")
    assert (get_values_by_series(records), rejects) == (get_values_by_series(expected), [])
    assert [record["time"] for record in records] == [START_TIME_TEXT] * 2


@pytest.mark.parametrize(
    ("time_fields", "expected"),
    [
        ({"Time": "1970-01-01T00:00:21"}, None),
        ({"Time": "1970-01-01T00:00:21", "Epoch": 21}, None),
        ({"Time": 21}, None),
        ({"Time": "2025-06-15T16:06:40", "Epoch": START_TIME_S}, START_TIME_TEXT),
    ],
)
def test_tasmota_time_before_synchronization_is_undated_and_epoch_is_not_series(
    time_fields, expected
):
    sent = create_message(time_fields | {"SHT3X": {"Humidity": 40}}, "tele/k/SENSOR")
    settings = {"format": "tasmota", "zone": "+01:00"}
    assert translate_messages(sent, **settings)[0] == [
        {"series": "k/SHT3X.Humidity", "time": expected, "value": 40}
    ]
    _, rejects = translate_messages(sent._replace(is_redelivered=True), **settings)
    assert [reject["reason"] for reject in rejects] == ([] if expected else ["undated"])


def test_zigbee2mqtt_metadata_is_not_series():
    metadata = {"linkquality": 90, "update": {"installed_version": 7}, "device": {"hardware": 1}}
    plug = create_message(metadata | {"power": 4, "device_temperature": 30}, "zigbee2mqtt/plug")
    door = create_message(metadata | {"contact": True}, "zigbee2mqtt/door")
    records, rejects = translate_messages(plug, door, format="zigbee2mqtt")
    assert (get_values_by_series(records), rejects) == (
        {"plug/power": 4, "plug/device_temperature": 30},
        [],
    )
    selected, _ = translate_messages(plug, format="zigbee2mqtt", field_path=["linkquality"])
    assert get_values_by_series(selected) == {"plug/linkquality": 90}


def test_a_steady_value_is_not_silent_until_its_messages_stop():
    settings, engine = MappingSettings(format="zigbee2mqtt"), create_engine(method="split")
    ingestor, alert_seconds, learned_count = Ingestor(None, settings), [], 0
    for second in range(400):
        if second < 300:
            sent = create_message({"power": max(20 - second, 0)}, "zigbee2mqtt/plug")
            sent = sent._replace(timestamp=(START_TIME_S + second) * 1000)
            stored = [
                sent._replace(value=value)
                for value in ingestor.translate_messages([sent])[0].values
            ]
            results = engine.process_records(*get_decoder(settings)(stored))
            assert results.rejections == []
            learned_count += len(results.scored["value"])
        alerts = engine.apply_event(
            ControlEvent.create_tick((START_TIME_S + second) * 10**9)
        ).alerts
        alert_seconds += [second for alert in alerts if alert["kind"] == "silent"]
    assert learned_count == 21
    assert len(alert_seconds) == 1 and alert_seconds[0] > 300


def test_quoted_numbers_are_read_but_identifiers_are_not():
    readings = {
        "air": "11.20",
        "rh": "71",
        "low": " -3.5",
        "flux": "1.2e-3",
        "ch2": "08",
        "grid": "5",
    }
    identifiers = {"deviceId": "1042", "fw_version": "1.4", "firmware": "2.10", "room": "101"}
    identifiers |= {"a": "0x1F", "b": "000012", "c": "28E5", "d": "1.2.3", "e": "356938035643809"}
    sent = create_message(readings | identifiers | {"DS18B20": {"Id": "1234"}, "f": "1_0"})
    records, rejects = translate_messages(sent)
    assert (get_values_by_series(records), rejects) == (
        {f"t/{k}": float(v) for k, v in readings.items()},
        [],
    )
    assert get_values_by_series(translate_messages(sent, field_path=["room"])[0]) == {"t/room": 101}


@pytest.mark.parametrize("token", [b"nan", b"NaN", b"-nan", b"inf", b"-Infinity", b'"nan"'])
def test_a_non_finite_number_skips_only_its_own_field(token):
    payload = b'{"a \\" nan":1,\n"b":%s,\n"c":[%s,2],"info":3}' % (token, token)
    records, rejects = translate_messages(create_message(payload))
    assert (get_values_by_series(records), rejects) == (
        {'t/a " nan': 1, "t/c.1": 2, "t/info": 3},
        [],
    )
    assert post_body(payload, format="json")[1] == {"accepted": 3, "rejected": 0, "rejects": []}
    pack = b'[{"n":"a","v":%s},{"n":"b","v":2}]' % token
    assert get_values_by_series(translate_messages(create_message(pack), format="senml")[0]) == {
        "b": 2
    }


def test_skipped_fields_are_counted_by_reason():
    payload = b'{"v":1,"a":nan,"b":"on","c":true,"id":"7","d":-99,"e":5,"ts":1750000000}'
    assert count_skipped(create_message(payload), missing=[-99], skip_field=["e"]) == {
        "not_finite": 1,
        "not_numeric": 2,
        "identifier": 1,
        "missing": 1,
        "excluded_field": 1,
    }


def test_the_log_line_for_skipped_fields_is_rate_limited(caplog):
    counter = SkipCounter(logging.WARNING, {"a": "Skipped"})
    for _ in range(100):
        counter.add("a", "field")
    assert (counter.counts, caplog.messages) == ({"a": 100}, ["Skipped: 'field' (1 so far)."])


@pytest.mark.parametrize(
    ("format", "template"),
    [
        (None, '{"series":"s","time":TIME,"value":VALUE}'),
        ("json", '{"ts":TIME,"v":VALUE}'),
        ("senml", '[{"n":"s","t":TIME,"v":VALUE}]'),
        ("line", "m v=VALUE TIME"),
    ],
)
def test_missing_values_are_skipped_in_every_format(format, template):
    lines = [
        template.replace("TIME", str(START_TIME_S + index)).replace("VALUE", value)
        for index, value in enumerate(["1", "-9999.0", '"err"', "2", "-0.5"])
    ]
    settings = {"format": format, "missing": [-9999, "ERR", "-0,5"]}
    _, response, results, _ = post_body("\n".join(lines).encode(), **settings)
    assert (results.scored["value"].tolist(), response["rejects"]) == ([1, 2], [])
    decode = get_decoder(MappingSettings(**settings), is_native_topic=False)
    records, rejections = decode([create_message(line.encode()) for line in lines])
    assert (records.value.tolist(), records.message_index.tolist(), rejections) == (
        [1, 2],
        [0, 3],
        [],
    )


def test_missing_applies_to_forecasts_and_features_and_keeps_other_rows_aligned():
    stream = [
        {"value": -1, "features": {"a": 1, "b": 2}, "cohort": "dropped"},
        {"value": 5, "forecast": -1, "features": {"a": -1, "b": 3}, "cohort": "kept"},
        {"label": "on"},
        {"value": -1, "forecast": 7},
    ]
    sent = [create_message({"series": "s"} | record) for record in stream]
    records, _ = get_decoder(MappingSettings(missing=["-1"]))(sent)
    assert (records.cohort, list(records.classifications)) == (["kept", None, None], [1])
    assert records.features.start.tolist() == [0, 2, 2, 2]
    columns = records.value, records.forecast, records.features.value
    assert [str(c.tolist()) for c in columns] == [
        "[5.0, nan, nan]",
        "[nan, nan, 7.0]",
        "[nan, 3.0]",
    ]


def test_only_a_top_level_series_key_makes_a_native_record():
    sent = [
        create_message({"model": {"series": "X"}, "v": 1}),
        create_message(b'{"\\u0073eries":"s","value":2}'),
        create_message({"wiring": "series", "w": 3}),
        create_message(b'{"series":"s","value":4,"forecast":NaN}'),
    ]
    records, rejects = translate_messages(*sent)
    assert [(r["series"], r["value"]) for r in records] == [("t/v", 1), ("s", 2), ("t/w", 3)]
    assert [reject["reason"] for reject in rejects] == ["bad_json"]


def test_a_tasmota_log_on_standard_input_is_one_device(tmp_path):
    lines = [
        json.dumps({"Time": f"2026-03-01T10:0{minute}:00", "SHT3X": {"Humidity": humidity}})
        for minute, humidity in enumerate([40, -9999, 42])
    ]
    flags = ["--format", "tasmota", "--zone", "UTC", "--missing", "-9999", "--data", "temporary"]
    result = run_driftband(
        "serve", "--stdin", "--port", 0, *flags, input="\n".join(lines), cwd=tmp_path
    )
    intervals = [json.loads(line) for line in result.stdout.splitlines()]
    assert [interval["series"] for interval in intervals] == ["stdin/SHT3X.Humidity"] * 2
    assert "listed in --missing" in result.stderr and '"reason"' not in result.stderr
