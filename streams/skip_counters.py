"""Process-wide counters of data that is skipped without a reject. They never affect decoding."""

import logging
import time

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 600
"""The minimum time between two log lines for one reason."""


class SkipCounter:
    """Counts by reason, and logs each reason at most once per `LOG_INTERVAL_S`.

    Parameters
    ----------
    level : int
        The logging level.
    descriptions : dict of str to str
        By reason, the start of its log line.
    """

    def __init__(self, level: int, descriptions: dict[str, str]) -> None:
        self.counts = dict.fromkeys(descriptions, 0)
        self._level = level
        self._descriptions = descriptions
        self._next_log_time = dict.fromkeys(descriptions, 0.0)

    def add(self, reason: str, example: str, count: int = 1) -> None:
        """Add `count` to `reason`. `example` is a field, series or topic for the log line."""
        self.counts[reason] += count
        if (now := time.monotonic()) >= self._next_log_time[reason]:
            self._next_log_time[reason] = now + LOG_INTERVAL_S
            description = self._descriptions[reason]
            total = self.counts[reason]
            log.log(self._level, "%s: %r (%d so far).", description, example[:200], total)


SKIPPED_INPUT = SkipCounter(
    logging.INFO,
    {
        "not_numeric": "Skipped a field that is text, a boolean or null",
        "not_finite": "Skipped a field that is NaN or infinite",
        "identifier": "Skipped a quoted identifier or version (--field-path reads it)",
        "timestamp": "Skipped a date or time column (--field-path reads it)",
        "missing": "Skipped a value listed in --missing",
        "excluded_field": "Skipped a field listed in --skip-field",
        "excluded_message": "Skipped a message that matches --skip-topic or --skip-when",
        "unchanged": "Skipped an unchanged value (--changes-only)",
        "other_topic": "Skipped an MQTT message that matches no --mqtt-topic",
        "duplicate_delivery": "Skipped a second copy of an MQTT message",
    },
)
DROPPED_OUTPUT = SkipCounter(
    logging.WARNING,
    {
        "too_large": "Dropped an output larger than the MQTT broker's Maximum Packet Size",
        "refused": "The MQTT broker rejected an output",
        "disconnected": "Dropped an output that makes the MQTT broker disconnect; "
        "check its packet size limit and ACL",
        "queue_full": "The MQTT broker is behind; dropped the oldest outputs",
    },
)
