"""Ranks, the live cohort methods, and the summaries that join partitions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    START_TIME_S,
    create_engine,
    create_ticks,
    exchange_cohort_summaries,
    process_records,
    table_to_rows,
)

from driftband.conformal import Calibrators
from driftband.conformal.metrics import tail_coverage
from driftband.conformal.numerics.quantile_tree import RankTree, downsample_entries
from driftband.streams.engine.cohorts import CohortSummary

random = np.random.default_rng
parametrize_cohort_methods = pytest.mark.parametrize("method", ["cohort", "tqa-b", "tqa-e"])


def compute_naive_rank(latest, member):
    others = [number for name, number in latest.items() if name != member]
    own = latest[member]
    return sum((n < own) + (n == own) / 2 for n in others) / len(others) if others else 0.5


def build_step_records(values, step, names=None, **fields):
    names = range(len(values)) if names is None else names
    return [
        {
            "series": f"s{name}",
            "time": START_TIME_S + 60 * step,
            "forecast": 0,
            "value": value,
            **fields,
        }
        for name, value in zip(names, values, strict=True)
    ]


def compute_online_radii(method, errors, alpha=0.1):
    """Radii for errors[step, series]. A step's intervals all go out before its values come."""
    calibrators, radii = Calibrators(method, alpha), []
    for row in errors:
        intervals = calibrators.predict_many(np.arange(len(row)), 0.0)
        calibrators.learn_many(intervals, row)
        radii.append(intervals.upper)
    return np.array(radii)


def test_ranks_match_the_oracle_as_members_move_and_are_removed():
    generator, ranking, trees = random(0), RankTree(), [{}, {}, {}]
    numbers = np.array([0.0, *(1.01 ** np.arange(40)), *(10.0 ** np.arange(-30, 31, 7))])
    for _ in range(60):
        members, tree_indices = generator.integers(0, (50, 3), (30, 2), np.int32).T.copy()
        values, expected = generator.choice(numbers, 30), []
        for member, tree, number in zip(members, tree_indices, values, strict=True):
            trees = [{m: n for m, n in latest.items() if m != member} for latest in trees]
            trees[tree][member] = number
            expected.append(compute_naive_rank(trees[tree], member))
        assert_allclose(ranking.rank_many(members, tree_indices, values), expected)
        ranking.remove_members(members[:3])
        trees = [{m: n for m, n in latest.items() if m not in members[:3]} for latest in trees]
    assert len(ranking.nodes.array) < 80


def test_every_adjustment_has_its_rank_in_its_own_cohort_and_horizon():
    engine, latest = create_engine(horizon=2, alpha=(0.1, 0.2), forecaster="last"), {}
    values = random(0).normal(size=(8, 120)) * np.arange(1, 121)
    stream = [
        {
            "series": f"s{i}",
            "time": START_TIME_S + step,
            "value": value,
            "cohort": "odd" if i % 2 else None,
        }
        for (step, i), value in np.ndenumerate(values)
    ]
    table = process_records(engine, stream).scored
    assert_array_equal(np.isnan(table["rank"]), ~table["has_interval"])
    for row in np.array(table_to_rows(table))[table["has_interval"]]:
        tree = latest.setdefault((int(row["series"][1:]) % 2, row["horizon"]), {})
        tree[row["series"]] = row["decayed_residual"]
        assert row["rank"] == pytest.approx(
            compute_naive_rank(tree, row["series"]), abs=1.01 / len(tree)
        )


@parametrize_cohort_methods
def test_an_expired_series_leaves_its_cohort(method):
    engine = create_engine(method=method, expire_days=0.01)
    for step in range(3):
        process_records(engine, build_step_records([9.0] * 5, step))
    for tick in create_ticks(900):
        engine.apply_event(tick)
    assert process_records(engine, build_step_records([1.0, 2.0], 0, "ab")).scored[
        "rank"
    ].tolist() == [
        0.5,
        1.0,
    ]
    assert not len(engine.method.ranking.get_local_entries())


def test_the_live_radius_is_the_split_quantile_of_the_last_steps_scaled_errors():
    errors = abs(random(0).normal(size=(12, 300))) * random(1).lognormal(0, 3, 300)
    radii = compute_online_radii("cohort", errors)

    def compute_scale(step):
        return errors[:step].mean(axis=0) * (1 + 1 / step + 1 / step**2)

    assert np.isinf(radii[:2]).all()
    for step in range(2, 12):
        scores = sorted(errors[step - 1] / compute_scale(step - 1))
        ratio = radii[step] / (scores[math.ceil(0.9 * 301) - 1] * compute_scale(step))
        assert ((ratio > 1 - 1e-6) & (ratio < 1.004)).all()


@parametrize_cohort_methods
@pytest.mark.parametrize(("alpha", "count"), [(0.1, 1), (0.1, 300), (0.01, 50), (0.7, 50)])
def test_exchangeable_series_are_covered_whatever_their_scale(method, alpha, count):
    errors = random(0).normal(size=(60_000 // count, count)) * np.logspace(-9, 9, count)
    bands = Calibrators(method, alpha).calibrate_many(
        np.arange(errors.size) % count, 0.0, errors.ravel()
    )
    missed = (abs(errors.ravel()) > bands.upper).reshape(errors.shape)[20:]
    assert missed.mean() == pytest.approx(alpha, rel=0.2)
    assert missed.mean(axis=0).max() < alpha + 5 * np.sqrt(alpha / len(missed))
    ratio = bands.upper.reshape(errors.shape) / np.quantile(abs(errors), 1 - alpha, axis=0)
    assert np.median(ratio) == pytest.approx(1, abs=0.2)


@parametrize_cohort_methods
def test_stuck_sensors_do_not_narrow_the_bands_of_the_others(method):
    errors = random(0).normal(size=(300, 60))
    errors[100:, :30] *= 1e-9 * (np.arange(30) % 2)
    covered = abs(errors) <= compute_online_radii(method, errors)
    assert covered[110:190, 30:].mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("steps", "factor"), [(slice(1), 1e20), (slice(150), 1e6), (slice(250), 1e-9), (slice(250), 0)]
)
def test_series_recovers_from_an_erroneous_scale(steps, factor):
    errors = random(0).normal(size=(300, 30))
    errors[steps, 0] *= factor
    assert np.median(compute_online_radii("cohort", errors)[270:, 0]) == pytest.approx(
        1.64, rel=0.4
    )


def test_live_tqa_e_bounds_the_misses_of_any_series():
    errors = random(0).normal(size=(1500, 20))
    errors[:, 0], errors[:, 1] = 1.04 ** np.arange(1500), np.arange(1500) // 120 % 2
    missed = (abs(errors) > compute_online_radii("tqa-e", errors))[2:]
    assert missed.mean(axis=0).max() <= 0.1 + 3 / len(missed)


def test_tqa_adjustments_improve_tail_coverage():
    errors = random(0).normal(size=(140, 400))
    errors[100:, :40] *= 3
    tails = [
        tail_coverage((abs(errors) <= compute_online_radii(method, errors))[110:130].mean(axis=0))
        for method in ("cohort", "tqa-b", "tqa-e")
    ]
    assert tails[0] + 0.05 < tails[1] < tails[2]


@parametrize_cohort_methods
def test_new_series_has_an_interval_after_one_error_unless_its_cohort_is_new(method):
    engine = create_engine(method=method)
    for step, values in enumerate(random(0).normal(size=(9, 50))):
        process_records(engine, build_step_records(values, step, cohort="old"))
    for cohort, bounded in (("old", True), ("new", False)):
        stream = [
            r for step in (9, 10) for r in build_step_records([1.0], step, [cohort], cohort=cohort)
        ]
        assert np.isfinite(process_records(engine, stream).scored["upper"]).tolist() == [
            False,
            bounded,
        ]


def compute_new_series_bounds(cohort, others):
    """`auto`'s bands for a series that starts after these others, and is a million times larger."""
    engine, values = create_engine(), 1e6 * random(1).normal(size=300)
    for step in range(60):
        process_records(
            engine, build_step_records(random(step).normal(size=30), step, cohort=others)
        )
    stream = [
        build_step_records([v], 60 + step, ["new"], cohort=cohort)[0]
        for step, v in enumerate(values)
    ]
    return process_records(engine, stream).scored["upper"] / 1e6


def test_new_series_uses_cohort_scores_for_its_first_bands():
    upper = compute_new_series_bounds("old", others="old")
    assert np.isfinite(upper).tolist() == [False] * 4 + [True] * 296
    assert np.median(upper[4:30]) == pytest.approx(1.64, rel=0.35)
    alone = compute_new_series_bounds(None, others="old")
    assert np.median(upper[100:] / alone[100:]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("cohort", "others"), [(None, None), (None, "old"), ("new", "old")])
def test_auto_uses_no_scores_of_another_cohort_or_the_default_cohort(cohort, others):
    upper = compute_new_series_bounds(cohort, others)
    assert np.isinf(upper[:10]).all()
    assert_array_equal(upper, compute_new_series_bounds(None, "far"))


def test_a_series_keeps_its_own_memory_when_it_names_an_emptier_cohort():
    stream = [build_step_records([v], step)[0] for step, v in enumerate(random(0).normal(size=250))]
    named = stream[:50] + [record | {"cohort": "late"} for record in stream[50:]]
    assert_array_equal(
        *(process_records(create_engine(), r).scored["upper"] for r in (stream, named))
    )


@pytest.mark.parametrize("method", ["auto", "cohort", "tqa-b", "tqa-e"])
def test_output_does_not_depend_on_batches_or_restores(method):
    generator, other = random(0), create_engine(method=method)
    stream = [
        record | {"cohort": f"c{int(record['series'][1:]) % 3}"}
        for step in range(60)
        for record in build_step_records(
            generator.normal(size=20), step, generator.permutation(30)[:20]
        )
    ]
    process_records(other, stream[::-1] + stream[:300])

    def compute_scored_rows(size, restore):
        engine, rows = create_engine(method=method), []
        for start in range(0, len(stream), size):
            if start == 600:
                engine.apply_event(
                    engine.cohorts.create_merge_event([other.cohorts.encode_summary()])
                )
            rows += table_to_rows(process_records(engine, stream[start : start + size]).scored)
            if restore:
                saved, engine = engine.get_state(), create_engine(method=method)
                for name, part in engine.get_state().items():
                    part.load(saved[name].array.copy())
        return rows

    assert compute_scored_rows(600, False) == compute_scored_rows(25, True)


def test_summaries_give_partitions_the_ranks_of_the_whole_cohort():
    """Each partition holds a third of the range of scales, and numbers its cohorts differently."""
    engines, scales = [create_engine(method="split") for _ in range(3)], np.logspace(0, 3, 3000)
    process_records(engines[0], build_step_records([1e9], 0, ["apart"], cohort="another"))
    for step in range(12):
        values = random(step).normal(size=3000) * scales
        tables = [
            process_records(
                engine, build_step_records(values[part], step, part, cohort="meters")
            ).scored
            for engine, part in zip(engines, np.split(np.arange(3000), 3), strict=True)
        ]
        exchange_cohort_summaries(engines)
    rank, decayed = (np.concatenate([t[c] for t in tables]) for c in ("rank", "decayed_residual"))
    assert abs(rank - decayed.argsort().argsort() / 2999).max() < 0.02


@parametrize_cohort_methods
def test_a_partition_calibrates_on_the_scores_of_the_others(method):
    small, large = engines = create_engine(method=method), create_engine(method=method)
    process_records(small, build_step_records([1.0], 0, ["lone"]))
    for step in range(30):
        process_records(large, build_step_records(random(step).normal(size=400), step))
    exchange_cohort_summaries(engines)
    assert process_records(small, build_step_records([1.0], 1, ["lone"])).scored["upper"][
        0
    ] / 3 == pytest.approx(2.06, abs=0.3)


def test_downsampling_preserves_totals_and_the_upper_tail():
    ranking, numbers = RankTree(), random(0).lognormal(0, 3, 20_000)
    members = np.arange(20_000, dtype=np.int32)
    ranking.rank_many(members, (members < 7).astype(np.int32), numbers)
    full = ranking.get_local_entries()
    downsampled = downsample_entries(full, 64)
    assert np.bincount(downsampled["tree_index"], downsampled["count"]).tolist() == [19_993, 7]
    assert (np.bincount(downsampled["tree_index"]) <= 64).all()
    exact, approximate = (
        np.sort(e["key"].repeat(e["count"] * (e["tree_index"] == 0))) for e in (full, downsampled)
    )
    assert (approximate >= exact).all()
    assert (approximate[:-630] <= exact[630:]).all()
    assert approximate[-200] <= exact[-130]


def test_a_summary_of_very_many_cohorts_fits_in_a_message():
    engine = create_engine(method="tqa-b")
    for step in range(3):
        stream = build_step_records(random(step).normal(size=20_000), step)
        process_records(engine, [r | {"cohort": r["series"].rjust(15, "c")} for r in stream])
    assert 500_000 < len(engine.cohorts.encode_summary()) < 950_000
    with pytest.raises(ValueError, match="format"):
        CohortSummary.from_bytes(b"\x02")
