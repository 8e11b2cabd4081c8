"""Compiles kernels ahead of their first call, so that compilation never blocks the event loop.

Numba compiles a kernel inside its first call, for seconds. A worker that paused that long would
fail its health checks and lose its Kafka partitions. So sample records go through scratch state
first: readings before the service starts, and classifier records in a thread when the first one
arrives, because most services never see one.
"""

import asyncio
import threading
from typing import Any

import numpy as np
import orjson

from ..codecs.record_decoder import decode_records
from ..codecs.result_encoder import encode_results
from ..codecs.timestamps import get_arrival_times
from ..engine import Engine
from ..engine.label_sets import LabelSetProcessor
from ..engine.name_index import NameIndex
from ..engine.result_tables import TableBuilder
from ..engine.settings import EngineSettings
from ..schema.events import ControlEvent
from ..schema.messages import StoredMessage
from ..schema.records import Records
from ..schema.rejections import ACCEPTED
from ..schema.results import Results, Table

_START_TIME_S = 10**9
_READING_SAMPLES: list[dict[str, Any]] = [
    {"time": float(_START_TIME_S), "value": 1, "features": {"f": 1}},
    {"time": _START_TIME_S + 1, "value": 1, "features": {"f": 1}},
    {"time": "2001-09-09T01:46:42Z", "value": 1},
    {"time": _START_TIME_S + 3, "value": 1, "forecast": 1, "forecast_sd": 1},
    {"time": _START_TIME_S + 0.5, "value": 1},  # Late, and so scored by a second engine.
]
_CLASSIFIER_SAMPLE = {"probabilities": {"a": 1}, "embedding": [1], "label": "a"}

_label_set_kernels_compiled = threading.Event()


def compile_reading_kernels(engine: Engine) -> list[Results]:
    """Compile, or load from the cache, every kernel of an engine except those of label sets.

    Parameters
    ----------
    engine : Engine
        A scratch engine with the service's settings. Its state is of no use afterwards.

    Returns
    -------
    list of Results
        The results of the samples, for compiling the kernels that consume results.
    """
    sample_results = []
    for message in map(_create_message, _READING_SAMPLES):
        sample_results.append(
            engine.process_records(*decode_records([message.value], get_arrival_times([message])))
        )
        encode_results(sample_results[-1], [message])
    engine.apply_event(ControlEvent.create_tick(1))
    engine.apply_event(ControlEvent.create_flush())
    engine.apply_event(engine.cohorts.create_merge_event([engine.cohorts.encode_summary()]))
    if engine.settings.model:
        _compile_model_update_kernel(engine.method)
    # Unlike the tick, a move to another partition passes slots in the dtype of `find_indices`.
    engine.reset_series(engine.registry.series_names.find_indices(["s"]))
    return sample_results


async def compile_label_set_kernels(records: Records) -> None:
    """Compile the label-set kernels in a thread, if `records` are the first to need them.

    Parameters
    ----------
    records : Records
        A decoded batch that an engine is about to process.
    """
    if records.classifications and not _label_set_kernels_compiled.is_set():
        await asyncio.to_thread(_process_classifier_sample)


def _process_classifier_sample() -> None:
    """Every method and score shares the same kernels, so the default settings compile them all."""
    message = _create_message(_CLASSIFIER_SAMPLE)
    records, _ = decode_records([message.value], get_arrival_times([message]))
    slots = np.zeros(1, np.int32)
    status_codes = np.full(1, ACCEPTED, np.uint8)
    record_columns: Table = dict.fromkeys(("message_index", "slot", "cohort_index"), slots)
    tables = TableBuilder(record_columns, NameIndex(), np.empty(0))
    LabelSetProcessor(EngineSettings()).process_records(records, slots, status_codes, tables)
    _label_set_kernels_compiled.set()


def _create_message(sample: dict[str, Any]) -> StoredMessage:
    return StoredMessage(
        "", 0, 0, _START_TIME_S * 1000, None, orjson.dumps({"series": "s"} | sample)
    )


def _compile_model_update_kernel(hopcpt_method: Any) -> None:
    """HopCPT runs this kernel only when its model file changes."""
    from ...models.hopcpt.attention import recompute_keys

    recompute_keys(hopcpt_method.weights.model.encoder, hopcpt_method.memories.array)
