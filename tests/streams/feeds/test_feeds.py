"""The mapping from messages to readings, and the ingestion that all feeds share."""

import base64
import json
import re
import tomllib

import pytest
from feed_support import (
    FORMAT_EXAMPLES,
    create_message,
    get_values_by_series,
    post_body,
    translate_messages,
)
from support import START_TIME_S, build_readings, create_engine, run_driftband, table_to_rows

from driftband.streams.app.serve import ServeSettings
from driftband.streams.codecs.timestamps import parse_times
from driftband.streams.connectors.ingestion import MAX_BODY_MESSAGES
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.formats import FORMAT_PRESETS
from driftband.streams.feeds.settings import MappingSettings


@pytest.mark.parametrize("example", FORMAT_EXAMPLES, ids=lambda path: path.stem)
def test_each_example_gives_its_documented_readings(example):
    text = example.read_text()
    options = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
    settings = {
        name: [value] if field.default == () or name == "time_path" else value
        for name, value in options.items()
        if (field := MappingSettings.model_fields.get(name)) and not isinstance(value, list)
    }
    settings |= {name: value for name, value in options.items() if isinstance(value, list)}
    messages = [
        create_message(
            payload.encode(),
            **{"key": key_or_topic.encode()} if "topic" in options else {"topic": key_or_topic},
        )
        for key_or_topic, payload in re.findall(r"^# > (\S+) (.*)", text, re.M)
    ]
    records, rejects = translate_messages(*messages, **settings)
    actual = [f"{r['series']} = {r['value']:g} at {r['time'] or 'arrival'}" for r in records]
    assert (actual, rejects) == (re.findall(r"^# < (.*)", text, re.M), [])


def test_every_format_has_an_example():
    assert set(FORMAT_PRESETS) - {path.stem for path in FORMAT_EXAMPLES} == {"native", "json"}


REFERENCE_SETTINGS = {
    "Telegraf JSON": {"format": "telegraf"},
    "InfluxDB line protocol": {"format": "line"},
    "SenML": {"format": "senml"},
    "Zigbee2MQTT": {"format": "zigbee2mqtt"},
    "Tasmota": {"format": "tasmota", "zone": "+02:00"},
    "The Things Stack": {"format": "ttn"},
    "Kafka Connect JSON": {"format": "connect"},
    "Debezium": {"format": "debezium", "name_path": ["after.id"], "time_path": ["after.at"]},
}


@pytest.mark.parametrize("title", REFERENCE_SETTINGS)
def test_the_reference_messages_give_their_readings(shared, title):
    section = (shared / "feeds.md").read_text().split(f"## {title}")[1].split("\n## ")[0]
    cases = re.findall(r"^(?:`(\S+)` )?`([^`]+)`(?:, key `(\w+)`)?[^`]*-> (.*)", section, re.M)
    assert cases
    for topic, payload, key, expected in cases:
        sent = create_message(payload.encode(), topic, key=key.encode() or None)
        decode = get_decoder(MappingSettings(**REFERENCE_SETTINGS[title]), is_native_topic=False)
        results = create_engine().process_records(*decode([sent]))
        actual = [
            (r["series"], r["value"], parse_times([r["time"]])[0])
            for r in table_to_rows(results.scored)
        ]
        assert results.rejections == []
        assert sorted(actual) == sorted(
            (series, float(value), START_TIME_S * 10**9 + int(float(offset or 0) * 10**9))
            for series, value, offset in re.findall(r"`(.+?) = (\S+) @ T(\S*)`", expected)
        )


def test_feature_and_cohort_paths_are_excluded_from_series():
    sent = create_message({"id": 4, "line": 2, "a": 1, "env": {"c": 20, "on": True}}, "x/y/z")
    paths = {"name_path": ["$topic.-1", "id"], "feature_path": ["env"], "cohort_path": "line"}
    assert translate_messages(sent, **paths)[0] == [
        {"series": "z,4/a", "time": None, "value": 1, "features": {"env.c": 20}, "cohort": "2/a"}
    ]


def test_array_of_objects_is_a_batch_sorted_by_time():
    records, _ = translate_messages(
        create_message([{"ts": START_TIME_S + i, "a": i} for i in (2, 0, 1)])
    )
    assert [record["value"] for record in records] == [0, 1, 2]


def test_native_records_are_unchanged_among_mapped_messages():
    native = {"series": "s", "forecast": 12.25, "note": "kept"}
    assert translate_messages(create_message(native), create_message(b" 3.5\n", "bare"))[0] == [
        native,
        {"series": "bare", "time": None, "value": 3.5},
    ]


def test_debezium_defaults_to_source_time_and_decodes_variable_scale_decimals():
    number = {"field": "n", "name": "io.debezium.data.VariableScaleDecimal", "fields": []}
    row = {"s": "a", "n": {"scale": 1, "value": base64.b64encode(b"\x01\x00").decode()}}
    payload = {"op": "r", "after": row, "source": {"ts_ms": START_TIME_S * 1000}, "ts_ms": 1}
    sent = {"schema": {"fields": [{"field": "after", "fields": [number]}]}, "payload": payload}
    assert translate_messages(create_message(sent), format="debezium", name_path=["after.s"])[
        0
    ] == [{"series": "a/n", "time": "2025-06-15T15:06:40Z", "value": 25.6}]


@pytest.mark.parametrize(
    ("format", "sent", "reason", "expected_detail"),
    [
        (None, b'{"value":', "bad_json", ""),
        (None, b"", "tombstone", ""),
        (None, b"ON", "bad_json", ""),
        (None, {"state": "on", "flag": True}, "no_value", ""),
        (None, {"a": 1, "time": "2025-06-15T17:06:40"}, "bad_time", "--zone"),
        (None, {"a": 1, "time": [1]}, "bad_time", ""),
        (None, {"a" * 600: 1}, "bad_name", ""),
        (None, {"series": "s", "value": "1"}, "bad_field", "value"),
        (None, {"series": "s", "value": 1, "time": "soon"}, "bad_time", ""),
        (None, b"\0\0\0\0\x2a\x02\x10", "unsupported_format", "schema-registry framing (Avro"),
        ("line", b"Obj\x01\x04\x14avro.codec", "unsupported_format", "Avro"),
        ("senml", b"\x08\x96\x01\x12\x03", "unsupported_format", "Sparkplug B"),
        ("line", b"no fields here", "bad_line", ""),
        ("line", b'm v=1,note="20 \xb0C"', "bad_line", "utf-8"),
        ("senml", [{"n": "a", "v": 1, "new_": 1}], "bad_senml", ""),
        ("senml", [{"n": "a", "v": 1, "bver": 11}], "bad_senml", ""),
        ("senml", {"n": "a", "v": 1}, "bad_senml", ""),
        ("senml", [{"v": 1}], "bad_name", ""),
        ("ttn", {"uplink_message": {"frm_payload": "AA=="}}, "no_value", "decoded_payload"),
        ("telegraf", {"fields": {"a": 1}}, "bad_name", "name or tags"),
        ("connect", {"schema": {"fields": 3}, "payload": {"a": 1}}, "bad_field", "schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unmappable_message_is_rejected_with_its_cause(format, sent, reason, expected_detail):
    records, [reject] = translate_messages(create_message(sent, "from/here"), format=format)
    assert (records, reject["reason"], reject["topic"]) == ([], reason, "from/here")
    assert expected_detail in reject["detail"]


def test_sparkplug_is_detected_by_topic():
    _, [reject] = translate_messages(create_message(b"\x12\x00", "spBv1.0/g/DDATA/n"))
    assert "Sparkplug B" in reject["detail"]


def test_invalid_line_does_not_reject_the_other_lines():
    records, rejects = translate_messages(
        create_message(b"a v=1\r\n# note\n\nb v=\nc v=3\n"), format="line"
    )
    assert (get_values_by_series(records), len(rejects)) == ({"a/v": 1, "c/v": 3}, 1)


@pytest.mark.parametrize(
    ("format", "undated", "dated"),
    [
        (None, 5, {"a": 5, "ts": START_TIME_S}),
        (None, {"series": "s", "value": 5}, {"series": "s", "value": 5, "time": START_TIME_S}),
        ("senml", [{"n": "a", "v": 5}], [{"n": "a", "v": 5, "t": START_TIME_S}]),
        ("senml", [{"n": "a", "v": 5, "t": -1}], [{"n": "a", "v": 5, "bt": START_TIME_S, "t": -1}]),
    ],
)
def test_redelivered_message_requires_a_timestamp(format, undated, dated):
    sent = (
        create_message(undated, is_redelivered=True),
        create_message(dated, is_redelivered=True),
        create_message(undated),
    )
    records, rejects = translate_messages(*sent, format=format)
    assert (len(records), [reject["reason"] for reject in rejects]) == (2, ["undated"])


@pytest.mark.parametrize(
    "serialize",
    [
        lambda records: "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)),
        lambda records: json.dumps(records, indent=2),
    ],
    ids=["lines", "array"],
)
def test_a_body_is_json_lines_or_an_array(serialize):
    status, response, results, _ = post_body(serialize(build_readings([1, 2, 3])).encode())
    assert (status, response["accepted"], results.scored["value"].tolist()) == (202, 3, [1, 2, 3])


def test_a_body_may_be_one_object_or_in_the_configured_format():
    assert post_body(json.dumps(build_readings([1])[0], indent=2).encode())[1]["accepted"] == 1
    assert (
        post_body(b'[{"bn":"d/","n":"a","v":1},\n{"n":"b","v":1}]', format="senml")[1]["accepted"]
        == 2
    )
    assert post_body(b"m a=1,b=2\nm a=3\n", format="line")[1]["accepted"] == 3


def test_invalid_record_is_published_to_rejects_with_its_offset():
    first, second = (json.dumps(record).encode() for record in build_readings([1, 2]))
    status, response, results, rejects = post_body(b"\n".join([first, b'{"value":', second]))
    assert (status, results.scored["value"].tolist()) == (202, [1, 2])
    assert rejects == response["rejects"]
    assert [(r["reason"], r["topic"], r["offset"], r["text"]) for r in rejects] == [
        ("bad_json", "http", 2, '{"value":')
    ]
    assert [rejection.reason for rejection in results.rejections] == ["bad_json"]


def test_empty_invalid_and_oversized_bodies_are_rejected():
    bodies = b"", b"{", b"1\n" * (MAX_BODY_MESSAGES + 1), b"[" + b"1," * 8_000_000
    assert [post_body(body)[0] for body in bodies] == [400, 400, 413, 413]


def test_reject_envelope_with_an_unknown_reason_is_invalid():
    forged = post_body(b"{")[3][0] | {"reason": "made_up"}
    _, rejections = get_decoder(MappingSettings())([create_message({"rejected": forged})])
    assert [rejection.reason for rejection in rejections] == ["bad_field"]


def test_a_supplied_forecast_is_echoed_and_a_huge_value_is_one_miss():
    stream = [record | {"forecast": 12.25} for record in build_readings([12, 13, 11, 12.5] * 20)]
    stream.append({"series": "s", "time": START_TIME_S + 9000, "forecast": 0.1, "value": 1e12})
    _, _, results, rejects = post_body(json.dumps(stream).encode())
    assert [row["forecast"] for row in table_to_rows(results.intervals)] == [12.25] * 80 + [0.1]
    assert (table_to_rows(results.scored)[-1]["covered"], rejects) == (False, [])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"format": "avro"}, "Avro is binary"),
        ({"format": "sparkplug-b"}, "Sparkplug B is binary"),
        ({"format": "debezium"}, "--name-path"),
        ({"format": "native", "name_path": ["id"]}, "--name-path does not apply"),
        ({"name_path": ["$topic.x"]}, r"like \$key"),
        ({"mqtt": "localhost"}, "--mqtt-topic"),
        ({"mqtt_topic": ["a"]}, "need a broker"),
        ({"mqtt": "localhost", "mqtt_topic": ["a/#/b"]}, "must each fill a level"),
        ({"mqtt": "mqtt://me:secret@localhost"}, "--mqtt-username"),
    ],
)
def test_invalid_settings_error_names_the_correction(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error_info:
        ServeSettings.from_flat(**settings)
    assert "secret" not in str(error_info.value)


def test_standard_input_gives_the_same_intervals_as_http_and_exits(tmp_path):
    stream = [record for name in "ab" for record in build_readings(range(3000), name)]
    lines = [json.dumps(record) for record in stream]
    lines[10:10] = ['{"value":', "", "x" * 5_000_000]
    result = run_driftband("serve", "--stdin", "--port", 0, input="\n".join(lines), cwd=tmp_path)
    rejects = [json.loads(line) for line in result.stderr.splitlines() if '"reason"' in line]
    assert [(r["reason"], r["offset"]) for r in rejects] == [("bad_json", 11), ("too_large", 13)]
    expected = post_body(json.dumps(stream).encode())[2].intervals
    assert [json.loads(line) for line in result.stdout.splitlines()] == table_to_rows(expected)
