"""Runs a file through the engine that the service uses."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TaskID

from ...conformal.intervals.cohort import COHORT_RULES
from ..dashboard.report import open_report_writer
from ..engine import Engine
from ..engine.memory_budget import MemoryBudget
from ..engine.settings import EngineSettings
from ..files.chunk import FileChunk
from ..files.reader import read_file
from ..files.settings import FileSettings
from ..files.writer import open_result_writer
from ..memory_limit import read_memory_limit_bytes
from ..schema.errors import ConfigurationError
from ..schema.results import Results, interleave_tables
from ..settings import Settings
from .alert_writer import open_alert_writer
from .run_summary import RunSummary
from .state_writer import save_state_on_exit
from .training_data import run_engine
from .unscored_intervals import UnscoredIntervals


class OutputSettings(Settings):
    """The files that a replay writes besides its results."""

    report: Path | None = None
    """Write the dashboard's views of this run to one HTML file."""
    alerts: Path | None = None
    """Write the alerts to this JSON Lines file."""
    save_state: Path | None = None
    """Save what was learned to this file, for `serve --load-state`."""


class ReplaySettings(Settings):
    """The settings of `driftband replay`. Create them with `from_flat`."""

    engine: EngineSettings
    file: FileSettings
    outputs: OutputSettings


def replay_file(source: Path, output: Path | None, settings: ReplaySettings) -> RunSummary:
    """Run `source` through a new engine, and return the summary.

    Parameters
    ----------
    source : Path
        The input file, or `-` for standard input.
    output : Path or None
        The file for the scored rows, or `-` for standard output.
    settings : ReplaySettings
        The engine, the file format and the other outputs.

    Raises
    ------
    ConfigurationError
        If an output would overwrite the input or another output.
    InputFormatError
        If `source` is invalid or ambiguous.
    """
    outputs = settings.outputs
    output_paths = [
        path for path in (output, outputs.alerts, outputs.report, outputs.save_state) if path
    ]
    for path in output_paths:
        if path.is_file() and source.is_file() and path.samefile(source):
            raise ConfigurationError(f"the output {path} is the input file: write to another file")
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise ConfigurationError("two outputs name the same file: give each its own")
    engine = Engine(settings.engine)
    summary = RunSummary()
    console = Console(stderr=True)
    is_pooled = settings.engine.method in COHORT_RULES
    chunks = read_file(source, settings.file, engine.batch_size, is_pooled)
    unscored = UnscoredIntervals()
    write = None
    with ExitStack() as stack:
        sinks = [
            summary.add_results,
            unscored.add_results,
            stack.enter_context(save_state_on_exit(engine, outputs.save_state)),
            stack.enter_context(open_alert_writer(outputs.alerts)),
            stack.enter_context(open_report_writer(engine, outputs.report)),
        ]
        if output:
            write = stack.enter_context(open_result_writer(output))
            sinks.append(
                lambda results: write(interleave_tables(results.scored, results.scored_label_sets))
            )
        progress_bar = Progress(
            console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        task = stack.enter_context(progress_bar).add_task("Reading", total=None)
        batches = run_engine(engine, _report_progress(chunks, progress_bar, task))
        for results in _enforce_memory_budget(engine, batches):
            for sink in filter(None, sinks):
                sink(results)
        if table := unscored.build_table():
            summary.unscored_count = len(table["time"]) // len(settings.engine.alpha)
            if write:
                write(table)
    return summary


def _report_progress(
    chunks: Iterable[FileChunk], progress_bar: Progress, task: TaskID
) -> Iterator[FileChunk]:
    """Yield `chunks`, and update `task` after each has been processed."""
    for chunk in chunks:
        yield chunk
        progress_bar.update(task, description="Replaying", completed=chunk.progress, total=1)


def _enforce_memory_budget(engine: Engine, batches: Iterable[Results]) -> Iterator[Results]:
    """Yield `batches`, each followed by the results of a series limit event if one is due."""
    budget = MemoryBudget(engine.settings, read_memory_limit_bytes())
    for results in batches:
        yield results
        # Small runs skip the budget, because measuring a series compiles kernels they may not need.
        is_large = engine.get_state_size_bytes() > budget.state_bytes / 16
        if (is_large or engine.is_eviction_due) and (event := budget.create_event(engine)):
            yield engine.apply_event(event)
