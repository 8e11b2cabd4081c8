"""Chooses the number of messages per poll from measured processing time."""

TARGET_CYCLE_S = 0.25
"""Tuned: short enough that a slow model cannot delay heartbeats or health checks."""
INITIAL_BATCH_SIZE = 64
MIN_BATCH_SIZE = 16
MAX_GROWTH_FACTOR = 4


class BatchSizer:
    """Adjusts `batch_size` so that a batch takes about `TARGET_CYCLE_S`."""

    def __init__(self) -> None:
        self.batch_size = INITIAL_BATCH_SIZE

    def record_duration(self, message_count: int, duration_s: float, max_batch_size: int) -> None:
        """Update `batch_size` after a batch that was full or too slow. Others are ignored."""
        if message_count >= self.batch_size or (message_count and duration_s > TARGET_CYCLE_S):
            target_size = int(message_count * TARGET_CYCLE_S / max(duration_s, 1e-6))
            limited_size = min(target_size, MAX_GROWTH_FACTOR * self.batch_size, max_batch_size)
            self.batch_size = max(MIN_BATCH_SIZE, limited_size)
