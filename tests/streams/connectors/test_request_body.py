"""Sorting and validation of the body of `POST /readings`."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest
from service_support import generate_random_walks
from support import START_TIME_S, build_readings, create_engine, process_records, table_to_rows

from driftband.streams.connectors import ingestion
from driftband.streams.connectors.ingestion import Ingestor
from driftband.streams.feeds.settings import MappingSettings


def post_records(records, max_horizon=2, **options):
    """Return the HTTP status, the response, and the stored messages other than rejects."""
    stored = []

    async def submit_readings(batch):
        stored.extend(map(json.loads, batch.values))

    transport = SimpleNamespace(submit_readings=submit_readings)
    ingestor = Ingestor(transport, MappingSettings(**options), max_horizon=max_horizon)
    body = "\n".join(map(json.dumps, records)).encode()
    status, response = asyncio.run(ingestor.ingest_body(body))
    assert sum("rejected" in message for message in stored) == response["rejected"]
    return status, response, [message for message in stored if "rejected" not in message]


def create_record(step, **fields):
    return {"series": "s", "time": START_TIME_S + 60 * step} | fields


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_body_is_stored_in_time_order_within_each_series(seed):
    records = generate_random_walks(3, 2000)  # More than one group of messages.
    shuffled = random.Random(seed).sample(records, len(records))
    status, response, stored = post_records(shuffled)
    assert (status, response["accepted"], response["rejected"]) == (202, len(records), 0)
    assert [record["series"] for record in stored] == [record["series"] for record in shuffled]
    for name in ("s0", "s1", "s2"):
        assert [r for r in stored if r["series"] == name] == records[int(name[1]) :: 3]


def test_mapped_body_is_sorted():
    messages = [{"time": START_TIME_S + step, "a": step, "b": -step} for step in (2, 0, 1)]
    _, _, stored = post_records(messages, format="json")
    assert [record["value"] for record in stored] == [0, 0, 1, -1, 2, -2]


def test_oversized_translation_is_stored_whole_in_sorted_parts(monkeypatch):
    monkeypatch.setattr(ingestion, "MAX_SORTED_BYTES", 1)
    monkeypatch.setattr(ingestion, "_MAX_GROUP_MESSAGES", 3)
    records = [*build_readings(range(5))[::-1], create_record(9)]
    _, response, stored = post_records(records)
    assert [record["value"] for record in stored] == [2, 3, 4, 0, 1]
    assert [reject["offset"] for reject in response["rejects"]] == [6]


@pytest.mark.parametrize(
    "records",
    [
        [
            record
            for step in range(5)
            for record in (create_record(step, value=1), create_record(step + 9, forecast=1))
        ],
        [
            create_record(origin + horizon, horizon=horizon, forecast=origin, value=1)
            for origin in range(4)
            for horizon in (2, 1)
        ],
        [create_record(5, value=1), {"series": "s", "value": 1}, create_record(1, value=1)],
        [{"series": "s", "value": 1}] * 2,
        [create_record(0, value=value) for value in (3, 1, 2)],
    ],
    ids=["live forecasts", "backtest by origin", "mixed undated", "undated", "equal times"],
)
def test_meaningful_order_is_preserved(records):
    assert post_records(records)[2] == records


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("prediction", "outcome"),
    [({"forecast": 1}, {"value": 1}), ({"probabilities": {"a": 1}}, {"label": "a"})],
)
def test_prediction_never_moves_behind_an_outcome_that_it_preceded(seed, prediction, outcome):
    steps = list(range(20)) * 2
    random.Random(seed).shuffle(steps)
    records = [
        create_record(step, **outcome if step in steps[:index] else prediction)
        for index, step in enumerate(steps)
    ]
    _, _, stored = post_records(records)
    outcomes = [create_record(step, **outcome) for step in range(20)]
    assert [record for record in stored if record in outcomes] == outcomes
    for index, record in enumerate(records):
        later_outcomes = [later for later in records[index:] if later in outcomes]
        if record not in outcomes:
            assert stored.index(record) < min(map(stored.index, later_outcomes))
    assert not process_records(create_engine(), stored).rejections


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"forecast": 1, "horizon": 3}, "bad_horizon"),
        ({"value": 1, "time": "never"}, "bad_time"),
        ({}, "no_value"),
        ({"value": 1e200}, "not_finite"),
        ({"value": 1, "features": {"f": 1e200}}, "not_finite"),
        ({"forecast": 1, "forecast_sd": -1}, "bad_uncertainty"),
        ({"forecast": 1, "forecast_lower": 0}, "bad_uncertainty"),
        ({"value": 1, "series": "x" * 513}, "bad_field"),
        ({"probabilities": "text"}, "bad_field"),
    ],
)
def test_stateless_rejection_is_reported_in_the_response(fields, reason):
    invalid, valid = create_record(1, **fields), create_record(2, value=5)
    assert post_records([invalid])[0] == 400
    status, response, stored = post_records([valid, invalid])
    assert (status, response["accepted"], stored) == (202, 1, [valid])
    assert [(reject["offset"], reject["reason"]) for reject in response["rejects"]] == [(2, reason)]


def test_duplicates_within_a_body_are_reported():
    records = [create_record(0, value=1), create_record(1, value=1), create_record(2, forecast=1)]
    records += [create_record(2, forecast=1, horizon=2), records[0] | {"series": "other"}]
    _, response, stored = post_records([*records, records[2], records[0]])
    assert stored == records
    assert [(r["offset"], r["reason"]) for r in response["rejects"]] == [
        (6, "duplicate"),
        (7, "duplicate"),
    ]


def test_valid_special_records_are_accepted():
    quantiles = create_record(0, forecast_lower=1, forecast_upper=3)
    sentinel = create_record(1, value=1e200)
    _, response, stored = post_records([quantiles, sentinel], missing=("1e200",))
    assert (response["rejected"], stored) == (0, [quantiles, sentinel])
    assert table_to_rows(process_records(create_engine(), stored[:1]).intervals)[0]["forecast"] == 2
