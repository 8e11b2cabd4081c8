"""Output that is published again after a tail was replayed by another algorithm version.

The replay may compute other bounds than were published, and later values are scored against the
recomputed ones. Publishing those keeps the rule that a value meets only published bounds.
"""

import numpy as np

from ..codecs.result_encoder import encode_json_lines, encode_results
from ..engine import Engine
from ..schema.alerts import Alert
from ..schema.messages import MessageBatch
from ..schema.records import Records
from ..schema.results import Results, Table

type _Message = tuple[bytes, bytes]
"""A key and a value."""
type _AlertKey = tuple[str, str | None, str | None]
"""An alert's kind, series and cohort."""


class ReissueTracker:
    """Collects, from the results of a replay, the output that is still in effect at its end."""

    def __init__(self) -> None:
        self._intervals: dict[tuple[int, float], _Message] = {}
        """By prediction index and alpha. An index is reused once its interval has been scored."""
        self._label_sets: dict[tuple[str, int, float], _Message] = {}
        """By series, time and alpha."""
        self._resolved_alerts: dict[_AlertKey, Alert] = {}

    def add_results(self, results: Results) -> None:
        """Add the `results` of the replay's next batch or event."""
        intervals = results.intervals
        keys = zip(intervals["prediction_index"].tolist(), intervals["alpha"].tolist(), strict=True)
        for key, message in zip(keys, _encode_messages(intervals), strict=True):
            self._intervals.pop(key, None)  # So that the dict stays in the order of issue.
            self._intervals[key] = message
        set_keys = _get_label_set_keys(results.label_sets)
        self._label_sets.update(zip(set_keys, _encode_messages(results.label_sets), strict=True))
        for key in _get_label_set_keys(results.scored_label_sets):
            self._label_sets.pop(key, None)
        for alert in results.alerts:
            if alert["state"] == "resolved":
                self._resolved_alerts[_get_alert_key(alert)] = alert

    def build_reissue(self, engine: Engine) -> tuple[Results, dict[str, MessageBatch]]:
        """Return what to publish again, given the `engine` at the end of the replay.

        Returns
        -------
        results : Results
            The alerts that are firing or were resolved in the replay, and empty tables.
        outputs : dict of str to MessageBatch
            Those alerts, and the pending intervals and label sets, all with `"reissued": true`.
        """
        firing_alerts = {_get_alert_key(alert): alert for alert in engine.get_firing_alerts()}
        final_alerts = self._resolved_alerts | firing_alerts
        alerts = [alert | {"reissued": True} for alert in final_alerts.values()]
        results = engine.process_records(Records.create_empty())._replace(alerts=alerts)
        pending_indices = set(engine.get_pending_prediction_indices().tolist())
        messages = [
            message for (index, _), message in self._intervals.items() if index in pending_indices
        ]
        messages += self._label_sets.values()
        intervals = MessageBatch([key for key, _ in messages], [value for _, value in messages])
        return results, encode_results(results, ()) | {"intervals": intervals}


def _encode_messages(table: Table) -> list[_Message]:
    series = table["series"].tolist()
    lines = encode_json_lines(table | {"reissued": np.ones(len(series), np.bool_)}).splitlines()
    return list(zip(map(str.encode, series), lines, strict=True))


def _get_label_set_keys(table: Table) -> list[tuple[str, int, float]]:
    columns = table["series"], table["time"].view(np.int64), table["alpha"]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _get_alert_key(alert: Alert) -> _AlertKey:
    return alert["kind"], alert.get("series"), alert.get("cohort")
