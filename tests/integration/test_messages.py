"""Real output, validated against docs/asyncapi.yaml and docs/messages.md."""

import json
import re

import numpy as np
import pytest
import yaml
from feed_support import create_message
from jsonschema import Draft7Validator
from support import REPOSITORY_ROOT, START_TIME_S, build_readings, create_engine

from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.settings import MappingSettings
from driftband.streams.schema.alerts import ALERT_KINDS
from driftband.streams.schema.events import ControlEvent
from driftband.streams.schema.rejections import FEED_REJECTION_REASONS, REJECTION_REASONS

DOCS = REPOSITORY_ROOT / "docs"
API = yaml.safe_load((DOCS / "asyncapi.yaml").read_text())
SCHEMAS = API["components"]["schemas"]
STRICT_VALIDATORS = {
    name: Draft7Validator(s | {"additionalProperties": False}) for name, s in SCHEMAS.items()
}


def identify_schema(fields, *channels):
    """Return the only schema of `channels` that `fields` matches with no undeclared field."""
    names = [name for channel in channels for name in API["channels"][channel]["messages"]]
    matching_names = [name for name in names if STRICT_VALIDATORS[name].is_valid(fields)]
    assert len(matching_names) == 1, fields
    return matching_names[0]


def generate_records():
    """Return every kind of record, with faults in one series and then in a whole cohort."""
    rng = np.random.default_rng(0)
    noise = {"lone": np.repeat([1, 8, 1], [500, 60, 300])}
    noise |= {f"s{i}": np.repeat([1, 8], [800, 60]) for i in range(6)}
    records = [
        record | {"cohort": name[0], "features": {"f": 1}}
        for name, scale in noise.items()
        for record in build_readings(rng.normal(0, scale), name)
    ]
    records.sort(key=lambda record: record["time"])
    records.append(
        {"series": "own", "time": START_TIME_S * 10**9 + 1, "forecast": 12.25, "horizon": 2}
    )
    records.append({"series": "own", "time": START_TIME_S * 10**9 + 1, "value": 1e12})
    model = {"series": "m", "probabilities": {"cat": 0.7, "dog": 0.3}, "embedding": [0.5]}
    records += [model | {"time": START_TIME_S + i, "label": "cat"} for i in range(30)]
    uncertainties = [{"forecast": 1, "forecast_sd": 2}, {"forecast_lower": 0, "forecast_upper": 2}]
    return records + [
        {"series": "uncertain", "time": START_TIME_S + i, "value": 1} | uncertainties[i % 2]
        for i in range(40)
    ]


@pytest.mark.parametrize(
    "settings", [{}, {"joint": "copula", "forecaster": "river:time_series.HoltWinters(0.5)"}]
)
def test_real_output_matches_schemas(settings):
    records = generate_records()
    engine = create_engine(horizon=2, **settings)
    inputs = [create_message(record) for record in (*records, records[0], b"\xff{", None)]
    outputs = encode_results(
        engine.process_records(*get_decoder(MappingSettings())(inputs)), inputs
    )
    published = [(name, value) for name, batch in outputs.items() for value in batch.values]
    for now in range(START_TIME_S + 860 * 60, START_TIME_S + 5000 * 60, 3000):
        silences = encode_results(engine.apply_event(ControlEvent.create_tick(now * 10**9)), ())[
            "alerts"
        ]
        published += [("alerts", value) for value in silences.values]
    published += [("readings", json.dumps(record)) for record in records]
    # Validation is slow, so check one message per combination of fields and types.
    shapes = {}
    for channel, value in published:
        fields = json.loads(value)
        enum_values = [
            fields.get(name) for name in ("kind", "state", "status", "measure", "reason")
        ]
        shapes[channel, *fields, *map(type, fields.values()), *enum_values] = fields
    matched_schemas = {identify_schema(fields, shape[0]) for shape, fields in shapes.items()}
    assert matched_schemas == set(SCHEMAS)


def test_schemas_and_page_list_every_reason_kind_and_field():
    reasons = SCHEMAS["reject"]["properties"]["reason"]["enum"]
    assert {*REJECTION_REASONS, *FEED_REJECTION_REASONS} - {"accepted"} <= set(reasons)
    assert SCHEMAS["seriesAlert"]["properties"]["kind"]["enum"] == list(ALERT_KINDS)
    fields = [field for schema in SCHEMAS.values() for field in schema["properties"]]
    page = (DOCS / "messages.md").read_text()
    assert [name for name in (*reasons, *fields) if f"`{name}`" not in page] == []


def test_documented_examples_match_schemas():
    examples = re.findall(r"```json\n(.*?)```", (DOCS / "messages.md").read_text(), re.S)
    assert len({identify_schema(json.loads(text), *API["channels"]) for text in examples}) >= 5
