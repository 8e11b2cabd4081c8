"""The size and coverage of label sets, and their CPU time compared with MAPIE and crepes."""

import numpy as np
import orjson
from crepes import ConformalClassifier
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from driftband.conformal import SetCalibrator
from driftband.conformal.label_sets.calibrator import SET_SCORES
from driftband.streams.codecs.result_encoder import encode_json_lines
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

from .classifiers import run_classifier
from .common import decode_payloads, get_reference_path, measure_cpu_seconds, print_table

CONFIGURATIONS = [
    ("auto", "lac"),
    *((method, score) for score in SET_SCORES for method in ("split", "ncp")),
]
CALIBRATION_COUNT = 4096
TIMED_COUNT = 1000


def predict_sets(method, score, stream, batch_size):
    """Return the membership matrix. Labels are revealed after each `batch_size` sets."""
    calibrator = SetCalibrator(method, 0.1, score)
    if batch_size == 1:
        return calibrator.calibrate_many(*stream).members
    members = []
    for start in range(0, len(stream.labels), batch_size):
        batch = stream.select_rows(start, start + batch_size)
        label_sets = calibrator.predict_many(batch.probabilities, batch.embeddings)
        calibrator.learn_many(label_sets, batch.labels)
        members.append(label_sets.members)
    return np.concatenate(members)


def format_metrics(method, score, stream, unscored_count, batch_size):
    members = predict_sets(method, score, stream, batch_size)[unscored_count:]
    labels = stream.labels[unscored_count:]
    coverage = members[np.arange(len(labels)), labels].mean()
    return f"{coverage:.1%} / {members.sum(axis=1).mean():.2f}"


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """Returns its input as the probabilities, so that MAPIE's time includes no model."""

    def fit(self, probabilities, labels):
        self.classes_ = np.unique(labels)
        return self

    def predict_proba(self, probabilities):
        return probabilities

    def predict(self, probabilities):
        return probabilities.argmax(axis=1)


def measure_peers(calibration, timed):
    """Return the CPU seconds of crepes and MAPIE to issue the sets. Neither learns the labels."""
    probabilities, labels, _ = calibration
    scores = 1 - probabilities[np.arange(len(labels)), labels]
    crepes = ConformalClassifier().fit(scores[-2048:])
    mapie = SplitConformalClassifier(IdentityClassifier().fit(probabilities, labels), 0.9)
    mapie.conformalize(probabilities, labels)
    rows = timed.probabilities[:, None]
    return [
        measure_cpu_seconds(lambda: [crepes.predict_set(1 - row, confidence=0.9) for row in rows]),
        measure_cpu_seconds(lambda: [mapie.predict_set(row) for row in rows]),
    ]


def encode_payloads(stream, start_index):
    rows = zip(*(column.tolist() for column in stream), strict=True)
    return [
        orjson.dumps(
            {
                "series": "letters",
                "time": 1_750_000_000 + index,
                "probabilities": {str(name): value for name, value in enumerate(probabilities)},
                "embedding": embedding,
                "label": label,
            }
        )
        for index, (probabilities, label, embedding) in enumerate(rows, start_index)
    ]


def measure_driftband(method, calibration, timed):
    """Return CPU seconds to issue sets and learn labels: batched, singly, and JSON to JSON."""
    calibrator = SetCalibrator(method)
    engine = Engine(EngineSettings(method=method))
    probability_maps = [dict(enumerate(row)) for row in timed.probabilities.tolist()]
    records = list(zip(probability_maps, timed.labels.tolist(), timed.embeddings, strict=True))

    def process_singly(records):
        for probabilities, label, embedding in records:
            calibrator.learn_one(calibrator.predict_one(probabilities, embedding), label)

    def process_payloads(payloads):
        results = engine.process_records(*decode_payloads(payloads))
        encode_json_lines(results.label_sets)
        encode_json_lines(results.scored_label_sets)

    calibrator.calibrate_many(*calibration)
    process_singly(records[:1])
    process_payloads(encode_payloads(calibration, 0))
    return [
        measure_cpu_seconds(calibrator.calibrate_many, *timed),
        measure_cpu_seconds(process_singly, records),
        measure_cpu_seconds(process_payloads, encode_payloads(timed, CALIBRATION_COUNT)),
    ]


def compare_set_sizes(letter, gas):
    noise = np.random.default_rng(0).normal(size=letter.embeddings.shape)
    padded = np.hstack((letter.embeddings, noise))
    cases = {  # The stream, the number of unscored sets, and the label batch size.
        "letter": (letter, 4000, 1),
        "letter, noise as embedding": (letter._replace(embeddings=noise), 4000, 1),
        "letter, half the dimensions noise": (letter._replace(embeddings=padded), 4000, 1),
        "letter, labels in batches of 4,000": (letter, 4000, 4000),
        "gas_sensor_drift": (gas, 0, 1),
        "gas_sensor_drift, labels in batches of 100": (gas, 0, 100),
    }
    rows = [
        (method, score, *(format_metrics(method, score, *case) for case in cases.values()))
        for method, score in CONFIGURATIONS
    ]
    print_table("Coverage / mean size, at alpha 0.1", ["Method", "Score", *cases], rows)


def compare_cpu_times(stream):
    calibration = stream.select_rows(0, CALIBRATION_COUNT)
    timed = stream.select_rows(CALIBRATION_COUNT, CALIBRATION_COUNT + TIMED_COUNT)
    rows = []
    for method in ("split", "ncp", "auto"):
        times_s = [
            measure_driftband(method, calibration, timed) + measure_peers(calibration, timed)
            for _ in range(3)
        ]
        rows.append((method, *(np.min(times_s, axis=0) / TIMED_COUNT * 1e6)))
    header = ["Method", "Batch", "One at a time", "JSON to JSON", "crepes, split", "MAPIE, split"]
    print_table("CPU µs per record on letter, best of three", header, rows)


def main():
    letter = run_classifier(get_reference_path("data/letter.parquet"), training_count=2000)
    gas = run_classifier(get_reference_path("data/gas_sensor_drift.parquet"), training_count=445)
    compare_set_sizes(letter, gas)
    compare_cpu_times(letter)
