"""Label sets and NCP in the library, against oracles and their guarantees."""

import math

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import START_TIME_S, create_engine, process_records

from driftband.conformal import Calibrators, SetCalibrator
from driftband.conformal.label_sets.calibrator import SET_METHODS, SET_SCORES
from driftband.conformal.label_sets.state import DEPTH_COLUMN, MAX_KEY_SIZE
from driftband.conformal.metrics import compute_winkler_score
from driftband.conformal.numerics.nearest_neighbors import (
    find_nearest_neighbors,
    hash_integer,
    store_key,
)

create_rng = np.random.default_rng
every_method = pytest.mark.parametrize("method", SET_METHODS)


def generate_records(count, classes=6, seed=0):
    """Return calibrated probabilities, their labels, and embeddings that identify the label."""
    generator = create_rng(seed)
    probabilities = generator.dirichlet([0.3] * classes, count).astype(np.float32)
    labels = (
        (probabilities.cumsum(axis=1) < generator.random((count, 1)))
        .sum(axis=1)
        .clip(0, classes - 1)
    )
    return (
        probabilities,
        labels,
        4 * np.eye(classes)[labels] + generator.normal(size=(count, classes)),
    )


def compute_coverage(members, labels):
    return members[np.arange(len(labels)), labels].mean()


def compute_naive_scores(score, probabilities, draw):
    if score == "lac":
        return [1 - float(p) for p in probabilities]
    above = [[float(q) for q in probabilities if q > p] for p in probabilities]
    penalty = 0.1 * (score == "raps")
    return [
        sum(qs) + (1 - draw) * float(p) + penalty * max(len(qs) - 1, 0)
        for p, qs in zip(probabilities, above, strict=True)
    ]


def compute_naive_threshold(scores, alpha):
    rank = math.ceil(round((1 - alpha) * (len(scores) + 1), 9))
    return sorted(scores)[rank - 1] if rank <= len(scores) else math.inf


@pytest.mark.parametrize("score", SET_SCORES)
def test_split_matches_oracle(score):
    probabilities, labels, _ = generate_records(300)
    members, past_scores = (
        SetCalibrator("split", 0.2, score).calibrate_many(probabilities, labels).members,
        [],
    )
    for i, label in enumerate(labels):
        scores = compute_naive_scores(score, probabilities[i], (hash_integer(i) + 0.5) / 2**32)
        scores[probabilities[i].argmax()] = -math.inf
        assert members[i].tolist() == [
            s <= compute_naive_threshold(past_scores, 0.2) for s in scores
        ]
        past_scores.append(scores[label])


def test_ncp_matches_oracle():
    probabilities, labels, embeddings = generate_records(300)
    members = SetCalibrator("ncp", 0.2).calibrate_many(probabilities, labels, embeddings).members
    raw, past_scores, alpha = 1 - probabilities.astype(float), [], 0.2
    for i, label in enumerate(labels):
        scores = raw[0] - 1
        if i:
            distances = np.linalg.norm(embeddings[:i] - embeddings[i], axis=1)
            nearest = distances.argsort()[:50]
            weights = np.exp(-2 * distances[nearest] / distances[nearest].max())
            scores = (raw[nearest, labels[nearest]] < raw[i, :, None]) @ weights / weights.sum()
        scores[raw[i].argmin()] = -math.inf
        expected = scores <= compute_naive_threshold(past_scores, alpha) + 1e-7
        assert_array_equal(members[i], expected)
        past_scores.append(scores[label])
        alpha = min(alpha + 0.01 * (0.2 - (not expected[label])) * (i >= 4), 0.25)


@pytest.mark.parametrize("size", [1, 7, 64, 150])
@pytest.mark.parametrize("values", [1, 3, 1000])
def test_nearest_neighbors_match_stable_sort_with_ties(size, values):
    stored = create_rng(0).integers(0, values, (size + 1, 3)).astype(np.float32)
    keys, scales = np.zeros((3, 3, 64), np.float32), np.array([1, 0, 2], np.float32)
    for buffer_index in range(size):
        store_key(keys, buffer_index, stored[buffer_index])
    buffer_indices, squared_distances = find_nearest_neighbors(keys, size, stored[size], scales, 20)
    exact = (((stored[:size] - stored[size]) * [1, 0, 0.5]) ** 2).sum(axis=1)
    assert_array_equal(buffer_indices, np.sort(exact.argsort(kind="stable")[:20]))
    assert_allclose(squared_distances, exact[buffer_indices])


def test_hash_is_uniform_and_uncorrelated():
    draws = np.array([hash_integer(i) for i in range(20_000)]) / 2**32
    assert abs(np.sort(draws) - np.linspace(0, 1, len(draws))).max() < 0.012
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.025


@every_method
@pytest.mark.parametrize("score", SET_SCORES)
def test_nested_sets_cover_exchangeable_records(method, score):
    probabilities, labels, embeddings = generate_records(5000, classes=12)
    embeddings += create_rng(1).normal(0, 4, embeddings.shape)  # Singletons would over-cover.
    calibrator = SetCalibrator(method, [0.2, 0.05], score)
    members = calibrator.calibrate_many(probabilities, labels, embeddings).members
    assert compute_coverage(members[..., 0], labels) == pytest.approx(0.8, abs=0.02)
    assert compute_coverage(members[..., 1], labels) == pytest.approx(0.95, abs=0.01)
    assert (members[..., 0] <= members[..., 1]).all()


@every_method
def test_single_record_api_equals_batch(method):
    probabilities, labels, embeddings = generate_records(600)
    batch_result = SetCalibrator(method, score="aps").calibrate_many(
        probabilities, labels, embeddings
    )
    calibrator = SetCalibrator(method, score="aps")
    for i, label in enumerate(labels.tolist()):
        issued = calibrator.predict_one(dict(enumerate(probabilities[i])), embeddings[i])
        assert sorted(issued.labels) == np.flatnonzero(batch_result.members[i]).tolist()
        assert issued.calibrated == batch_result.calibrated[i] == (i >= 9)
        calibrator.learn_one(issued, label)


@every_method
def test_set_ignores_own_label_and_missing_label_preserves_state(method):
    probabilities, labels, embeddings = generate_records(400)
    partial_labels = np.where(np.arange(400) < 300, labels, -1)
    batch_result = (
        SetCalibrator(method).calibrate_many(probabilities, partial_labels, embeddings).members
    )
    calibrator = SetCalibrator(method)
    calibrator.calibrate_many(probabilities[:300], labels[:300], embeddings[:300])
    assert_array_equal(
        calibrator.predict_many(probabilities[300:], embeddings[300:]).members, batch_result[300:]
    )
    fully_labeled = SetCalibrator(method).calibrate_many(probabilities, labels, embeddings).members
    assert_array_equal(fully_labeled[:301], batch_result[:301])


@pytest.mark.parametrize("padding", [0, 3 * MAX_KEY_SIZE])
def test_auto_uses_informative_embedding_and_tolerates_noise_embedding(padding):
    probabilities, labels, embeddings = generate_records(4000)
    embeddings = np.pad(embeddings, ((0, 0), (padding, 0)))
    noise = create_rng(1).normal(size=embeddings.shape)
    split, uninformative, informative = (
        SetCalibrator(method).calibrate_many(probabilities, labels, vectors).members[1000:].sum()
        for method, vectors in (("split", None), ("auto", noise), ("auto", embeddings))
    )
    assert uninformative < 1.03 * split
    assert informative < 0.5 * split


def test_auto_selects_informative_dimensions():
    probabilities, labels, embeddings = generate_records(4000)
    noisy_embeddings = np.hstack((embeddings, 100 * create_rng(1).normal(size=(4000, 120))))
    clean_size, noisy_size = (
        SetCalibrator().calibrate_many(probabilities, labels, vectors).members[2000:].sum()
        for vectors in (embeddings, noisy_embeddings)
    )
    assert noisy_size < 1.03 * clean_size


@every_method
def test_large_label_batches_preserve_coverage(method):
    calibrator, batches = (
        SetCalibrator(method),
        [generate_records(3000, 12, seed) for seed in range(4)],
    )
    for batch_index, (probabilities, labels, embeddings) in enumerate(batches):
        issued = calibrator.predict_many(
            probabilities, embeddings + create_rng(9).normal(0, 2, (3000, 12))
        )
        calibrator.learn_many(issued, labels)
        assert compute_coverage(issued.members, labels) > 0.85
        assert issued.members.mean() < 0.6 or batch_index == 0


@pytest.mark.parametrize(
    ("method", "is_covered"), [("split", False), ("ncp", True), ("auto", True)]
)
def test_feedback_maintains_coverage_as_accuracy_decays(method, is_covered):
    probabilities, labels, _ = generate_records(6000)
    is_corrupted = create_rng(1).random(6000) < np.linspace(0, 1, 6000)
    probabilities[is_corrupted] = np.roll(probabilities[is_corrupted], 1, axis=1)
    members = SetCalibrator(method).calibrate_many(probabilities, labels).members
    assert (compute_worst_coverage(members, labels, 1400) > 0.88) == is_covered
    assert compute_coverage(members, labels) < 0.96


def generate_classifier_outputs(accuracies, seed):
    """Confident probabilities and an embedding, each right with a record's given probability."""
    generator, count = create_rng(seed), len(accuracies)
    labels = generator.integers(0, 5, count)
    is_right = generator.random((2, count)) < accuracies
    guesses = np.where(is_right, labels, (labels + generator.integers(1, 5, (2, count))) % 5)
    logits, embeddings = 6 * np.eye(5)[guesses] + generator.normal(size=(2, count, 5))
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), labels, embeddings


def compute_worst_coverage(members, labels, window_length):
    covered = members[np.arange(len(labels)), labels]
    return np.convolve(covered, np.ones(window_length), "valid").min() / window_length


@every_method
@pytest.mark.parametrize("score", SET_SCORES)
def test_accurate_classifier_gets_singleton_sets(method, score):
    probabilities, labels, embeddings = generate_classifier_outputs(np.full(5000, 0.99), seed=10)
    members = (
        SetCalibrator(method, 0.1, score).calibrate_many(probabilities, labels, embeddings).members
    )
    assert members.any(axis=1).all()
    assert method == "auto" or members[np.arange(5000), probabilities.argmax(axis=1)].all()
    assert members[100:].sum(axis=1).mean() < 1.01
    assert compute_worst_coverage(members, labels, 500) > 0.96


@pytest.mark.parametrize("method", ["auto", "ncp"])
@pytest.mark.parametrize("alpha", [0.1, 0.03])
@pytest.mark.parametrize("accuracies", [(0.99, 0.99, 0.6), (0.5, 0.99, 0.6)])
def test_over_coverage_is_not_offset_by_later_under_coverage(method, alpha, accuracies):
    probabilities, labels, embeddings = generate_classifier_outputs(
        np.repeat(accuracies, 2500), seed=11
    )
    members = SetCalibrator(method, alpha).calibrate_many(probabilities, labels, embeddings).members
    for window_length in (500, 1400, 3000):
        worst_coverage = compute_worst_coverage(members, labels, window_length)
        assert worst_coverage >= 1 - alpha - 45 / window_length


def test_restored_empty_set_is_scored_as_published():
    engine, restored_engine = create_engine(), create_engine()
    record = {"series": "m", "probabilities": {"a": 0.6, "b": 0.4}}
    for each_engine in (engine, restored_engine):
        process_records(
            each_engine, [record | {"time": START_TIME_S + i, "label": "a"} for i in range(20)]
        )
    process_records(engine, [record | {"time": START_TIME_S + 20}])
    # Format 1 could hold a pending set without members, and an adjustment of 3 alpha.
    (classifier,) = engine.classifiers.by_slot.values()
    (pending_set,) = classifier.pending_sets.values()
    pending_set.context.classes[:, DEPTH_COLUMN] = 0
    classifier.calibrator.levels["adjustment"] = pending_set.context.terms[0] = 0.3
    restored_engine.classifiers.by_slot.load(engine.classifiers.by_slot.array)
    scored = process_records(
        restored_engine, [{"series": "m", "time": START_TIME_S + 20, "label": "a"}]
    ).scored_label_sets
    assert (scored["labels"].tolist(), scored["covered"].tolist()) == ([[]], [False])
    assert scored["adjustment"][0] == pytest.approx(0.025)


@every_method
def test_unlisted_class_is_missed_once_then_covered(method):
    calibrator, hits = SetCalibrator(method), []
    for i, probability in enumerate(create_rng(0).random(900).tolist()):
        label = "owl" if i >= 300 and i % 3 == 0 else "cat" if probability > 0.5 else "dog"
        issued = calibrator.predict_one(
            {"cat": probability, "dog": 1 - probability}, [label == "owl", probability]
        )
        calibrator.learn_one(issued, label)
        hits.append(label in issued.labels)
    assert not hits[300]
    assert np.mean(hits[600:]) > 0.85
    assert np.mean(hits[600::3]) > 0.6


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda c: SetCalibrator("aci"), "method must be one of"),
        (lambda c: SetCalibrator(alpha=1e-4), "alpha of 1/2048"),
        (lambda c: c.predict_many([0.5, 0.5]), "a column per class"),
        (lambda c: c.predict_many([[np.nan, 0.5]]), "from 0 to 1"),
        (lambda c: c.predict_many([[0.5, 0.5]], [[1], [2]]), "each record's embedding"),
        (lambda c: c.calibrate_many([[0.5, 0.5]], [2]), "column numbers below 2"),
        (lambda c: c.learn_many(c.calibrate_many([[1]], [0]), [0]), "learned already"),
        (lambda c: c.learn_one(SetCalibrator().predict_one({1: 1}, [1]), 1), "another calibrator"),
    ],
)
def test_invalid_argument_error_names_cause(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(SetCalibrator())


@pytest.mark.parametrize("alpha", [0.1, 0.01])
def test_ncp_intervals_adapt_to_noise_feature(alpha):
    is_noisy = create_rng(0).random(8000) < 0.3
    values, features = (
        create_rng(1).normal(size=8000) * np.where(is_noisy, 10, 1),
        is_noisy[:, None],
    )
    ncp, split = (
        Calibrators(method, alpha).calibrate_many([0] * 8000, 0.0, values, features=features)
        for method in ("ncp", "split")
    )
    missed = ((values < ncp.lower) | (values > ncp.upper))[1000:]
    assert missed.mean() == pytest.approx(alpha, rel=0.25)
    assert missed[is_noisy[1000:]].mean() < 2 * alpha
    ncp_score, split_score = (
        compute_winkler_score(b.lower, b.upper, values, alpha)[1000:].mean() for b in (ncp, split)
    )
    assert ncp_score < 0.75 * split_score


@every_method
def test_imported_state_continues_identically(method):
    probabilities, labels, embeddings = generate_records(600)
    original, restored = SetCalibrator(method), SetCalibrator(method)
    original.enrol("abcdef")
    original.calibrate_many(probabilities[:300], labels[:300], embeddings[:300])
    restored.enrol(["stale"])
    restored.import_state(msgspec.msgpack.decode(msgspec.msgpack.encode(original.export_state())))
    expected, actual = (
        calibrator.calibrate_many(probabilities[300:], labels[300:], embeddings[300:]).members
        for calibrator in (original, restored)
    )
    assert_array_equal(actual, expected)
    assert restored.enrol("fa") == [5, 0]


def test_import_rejects_other_alpha_count_and_preserves_state():
    calibrator = SetCalibrator(alpha=[0.1, 0.2])
    calibrator.enrol(["cat"])
    expected = calibrator.export_state()
    with pytest.raises(ValueError, match="bytes, expected"):
        calibrator.import_state(SetCalibrator().export_state())
    assert calibrator.export_state() == expected
