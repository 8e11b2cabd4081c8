"""Label sets through the engine, its codecs and `replay`."""

import csv
import json

import numpy as np
import polars as pl
import pytest
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    create_ticks,
    process_records,
    run_driftband,
    table_to_rows,
)

from driftband.conformal.label_sets.calibrator import SetCalibrator
from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.engine import label_sets
from driftband.streams.schema.events import ControlEvent

random = np.random.default_rng
PROBABILITIES = {"cat": 0.7, "dog": 0.2, "fox": 0.1}


def generate_predictions(count, series="m", seed=0):
    """A well-calibrated classifier's records, iterators with its label."""
    generator = random(seed)
    return [
        {
            "series": series,
            "time": START_TIME_S + step,
            "probabilities": dict(zip(PROBABILITIES, probabilities.tolist(), strict=True)),
            "embedding": generator.normal(size=3).tolist(),
            "label": str(generator.choice(list(PROBABILITIES), p=probabilities)),
        }
        for step, probabilities in enumerate(generator.dirichlet([0.4] * 3, count))
    ]


def delay_labels(records, delay):
    sets = [{k: v for k, v in record.items() if k != "label"} for record in records]
    labels = [{k: record[k] for k in ("series", "time", "label")} for record in records]
    return sets[:delay] + [r for pair in zip(sets[delay:], labels, strict=False) for r in pair]


def get_rejection_reasons(engine, *records):
    return [
        r.reason for r in process_records(engine, [{"series": "m"} | r for r in records]).rejections
    ]


def test_label_set_is_issued_immediately_and_scored_by_its_label():
    engine = create_engine()
    first = process_records(
        engine, [{"series": "m", "time": START_TIME_S, "probabilities": {"1": 0.3, "2": 0.7}}]
    )
    common = {"series": "m", "time": "2025-06-15T15:06:40Z", "horizon": 1, "alpha": 0.1}
    common |= {"status": "warming", "labels": ["2", "1"]}
    assert (table_to_rows(first.label_sets), table_to_rows(first.scored_label_sets)) == (
        [common],
        [],
    )
    second = process_records(engine, [{"series": "m", "time": START_TIME_S, "label": 1}])
    scored = common | {"label": "1", "covered": True, "adjustment": 0, "coverage": 1}
    assert (table_to_rows(second.label_sets), table_to_rows(second.scored_label_sets)) == (
        [],
        [scored],
    )


@pytest.mark.parametrize(("method", "score"), [("auto", "lac"), ("split", "aps"), ("ncp", "raps")])
def test_the_engine_gives_the_sets_of_the_library(method, score):
    records, calibrator, expected = generate_predictions(300), SetCalibrator(method, 0.1, score), []
    for record in records:
        issued = calibrator.predict_one(record["probabilities"], record["embedding"])
        calibrator.learn_one(issued, record["label"])
        expected.append(issued.labels)
    table = process_records(create_engine(method=method, score=score), records).scored_label_sets
    assert table["labels"].tolist() == expected


def test_output_does_not_depend_on_batches_other_series_or_restores():
    sources = [
        delay_labels(generate_predictions(320), 20),
        generate_predictions(100, "n", 1),
        build_readings(random(0).random(100)),
    ]
    source_indices = random(0).permutation(np.arange(3).repeat([len(source) for source in sources]))
    iterators = [iter(source) for source in sources]
    stream = [next(iterators[source_index]) for source_index in source_indices]

    def compute_messages(records, size):
        engine, issued, scored = create_engine(alpha=(0.1, 0.3)), [], []
        for start in range(0, len(records), size):
            results = process_records(engine, records[start : start + size])
            messages = encode_results(results, ())
            issued += map(json.loads, messages["intervals"].values)
            scored += map(json.loads, messages["adjustments"].values)
            saved, engine = engine.get_state(), create_engine(alpha=(0.1, 0.3))
            for name, component in engine.get_state().items():
                component.load(saved[name].array.copy())
        return [json.dumps(row) for row in issued + scored]

    whole = compute_messages(stream, len(stream))
    assert whole == compute_messages(stream, 7)
    assert [row for row in whole if '"series": "s"' in row] == compute_messages(sources[2], 100)


def test_a_label_is_learned_once_and_only_against_a_set():
    engine, prediction = create_engine(), {"time": START_TIME_S, "probabilities": PROBABILITIES}
    label = {"time": START_TIME_S, "label": "cat"}
    assert get_rejection_reasons(engine, label, prediction, prediction) == [
        "unmatched_label",
        "duplicate",
    ]
    assert (
        get_rejection_reasons(engine, prediction | label, label, prediction | label)
        == ["duplicate"] * 2
    )
    assert get_rejection_reasons(engine, {"label": "cat"}) == ["unmatched_label"]


def test_undated_label_matches_the_oldest_pending_set():
    stream = [{"probabilities": {"a": 1}}, {"probabilities": {"b": 1}}, {"label": "b"}]
    scored = process_records(
        create_engine(), [{"series": "m"} | record for record in stream]
    ).scored_label_sets
    assert (scored["labels"].tolist(), scored["covered"].tolist()) == ([["a"]], [False])


@pytest.mark.parametrize(("limit", "size"), [("MAX_PENDING", 5), ("MAX_PENDING_BYTES", 700)])
def test_pending_sets_are_bounded(monkeypatch, limit, size):
    monkeypatch.setattr(label_sets, limit, size)
    engine = create_engine()
    process_records(engine, delay_labels(generate_predictions(50), 50))
    late = [{"time": START_TIME_S + step, "label": "cat"} for step in (44, 45)]
    assert get_rejection_reasons(engine, *late) == ["unmatched_label"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"probabilities": {}}, "from 0 to 1"),
        ({"probabilities": {"new": 1e300}}, "from 0 to 1"),
        ({"probabilities": {"new": -0.1}}, "from 0 to 1"),
        ({"probabilities": [0.5, 0.5]}, "Expected `object"),
        ({"probabilities": {str(i): 0 for i in range(5000)}}, "4,096 classes"),
        ({"probabilities": {f"{i:500}": 0 for i in range(300)}}, "100,000 characters"),
        ({"probabilities": {"new": 1}, "embedding": [1]}, "have 3 numbers, not 1"),
        ({"probabilities": {"new": 1}, "embedding": [1, 2, 1e31]}, "finite"),
        ({"probabilities": PROBABILITIES, "label": 0.5}, "$.label"),
    ],
)
def test_invalid_record_is_rejected_without_changing_state(fields, cause):
    engine = create_engine()
    process_records(engine, generate_predictions(3))
    before = engine.classifiers.by_slot.array.tobytes()
    (rejection,) = process_records(
        engine, [{"series": "m", "time": START_TIME_S + 9} | fields]
    ).rejections
    assert rejection.reason == "bad_field"
    assert cause in rejection.detail
    assert engine.classifiers.by_slot.array.tobytes() == before


def test_a_reading_may_have_a_label_field_of_its_own():
    results = process_records(create_engine(), [{"series": "s", "value": 1, "label": {"room": 4}}])
    assert (results.rejections, table_to_rows(results.scored_label_sets)) == ([], [])


def test_classifier_fires_coverage_and_silence_alerts_and_expires():
    engine, records = create_engine(method="split", expire_days=0.02), generate_predictions(1200)
    assert not process_records(engine, records[:1000]).alerts
    wrong = [r | {"label": min(PROBABILITIES, key=r["probabilities"].get)} for r in records[1000:]]
    assert process_records(engine, wrong).alerts[0]["kind"] == "coverage_low"
    ticks = [(START_TIME_S + 10 * step) * 10**9 for step in range(100)]
    assert "silent" in [
        a["kind"] for now in ticks for a in engine.apply_event(ControlEvent.create_tick(now)).alerts
    ]
    for tick in create_ticks(1000, START_TIME_S + 1000):
        engine.apply_event(tick)
    assert process_records(engine, records[:1]).label_sets["status"].tolist() == ["warming"]


def test_replay_writes_the_sets_in_every_format(tmp_path):
    source, records = (
        tmp_path / "in.jsonl",
        delay_labels(generate_predictions(400), 30) + build_readings([1, 2]),
    )
    source.write_text("\n".join(map(json.dumps, records)))
    expected = process_records(create_engine(), records).scored_label_sets["labels"].tolist()
    expected += [None, None]
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        done = run_driftband(
            "replay", source, "-o", tmp_path / name, "--report", tmp_path / "report.html"
        )
    assert "calibrated label sets" in done.stdout + done.stderr
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert pl.read_parquet(tmp_path / "out.parquet")["labels"].to_list() == expected
    assert [json.loads(line).get("labels") for line in lines] == expected
    with (tmp_path / "out.csv").open() as file:
        assert [json.loads(row["labels"] or "null") for row in csv.DictReader(file)] == expected
