"""Import isolation, docstring examples, the wheel and the documented import paths."""

import doctest
import importlib
import pkgutil
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import REPOSITORY_ROOT

PACKAGE_DIRECTORIES = ("conformal", "models", "streams")
DOCUMENTED_NAMES = {
    "conformal": (
        "Calibrator.predict_one Calibrator.learn_one Interval Intervals "
        "Calibrators.predict_many Calibrators.learn_many Calibrators.calibrate_many "
        "SetCalibrator.predict_one SetCalibrator.learn_one SetCalibrator.predict_many "
        "SetCalibrator.learn_many SetCalibrator.calibrate_many SetCalibrator.enrol LabelSet "
        "LabelSets CohortSplit TQAB TQAE bonferroni_radii copula_radii"
    ),
    "conformal.metrics": "tail_coverage",
    "conformal.rows": "Rows.reach record",
    "models.forecaster": (
        "Forecaster.forecast_many Forecaster.slow Forecasts.spread Forecasts.details "
        "Readings.slot Readings.time Readings.cadence Readings.value Readings.features"
    ),
    "models.river": "ConformalForecaster ConformalRegressor",
}
"""By module, the names that released documentation has shown. User programs import them."""


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize(
    ("module", "heavy_libraries"),
    [
        ("conformal", {"torch", "faust", "polars"}),
        ("streams.engine", {"torch", "faust", "polars", "aiohttp"}),
        ("streams.cli.serve", {"torch", "river"}),
    ],
)
def test_import_does_not_load_heavy_libraries(module, heavy_libraries):
    code = f"import sys, driftband.{module}; print(*sys.modules)"
    assert not heavy_libraries & set(run_command(sys.executable, "-c", code).split())


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_resolve(module):
    for name in DOCUMENTED_NAMES[module].split():
        assert pkgutil.resolve_name(f"driftband.{module}:{name}") is not None


def test_docstring_examples_run():
    module_paths = [
        path.relative_to(REPOSITORY_ROOT).with_suffix("")
        for directory in PACKAGE_DIRECTORIES
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
        if ">>>" in path.read_text()
    ]
    results = [
        doctest.testmod(importlib.import_module(".".join(("driftband", *path.parts))))
        for path in module_paths
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_wheel_contains_every_source_file_under_driftband(tmp_path):
    shutil.copytree(
        REPOSITORY_ROOT, tmp_path / "src", ignore=shutil.ignore_patterns(".*", "__pycache__")
    )
    run_command(sys.executable, "-m", "uv", "build", "--wheel", "-o", tmp_path, tmp_path / "src")
    wheel_paths = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    sources = (
        path
        for directory in PACKAGE_DIRECTORIES
        for path in (tmp_path / "src" / directory).rglob("*.*")
    )
    assert {name for name in wheel_paths if ".dist-info/" not in name} == {
        f"driftband/{path.relative_to(tmp_path / 'src')}" for path in sources
    }
