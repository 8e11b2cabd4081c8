"""Passes messages from a thread that reads them to a task that stores them."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence

from .ingestion import ReceivedMessage

MAX_QUEUED_BYTES = 4 * 2**20

_OVERHEAD_BYTES = 200


class ThreadToAsyncQueue[Item]:
    """Iteration yields lists of all queued items, until the queue is closed and empty."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._queued_bytes = 0
        self._is_closed = False
        self._has_capacity = threading.Condition()
        self._has_items = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def put(self, item: Item, messages: Sequence[ReceivedMessage]) -> None:
        """Append `item`, sized by its `messages`. Block while full, and drop it once closed."""
        size = sum([len(m.topic) + len(m.value) + _OVERHEAD_BYTES for m in messages])
        with self._has_capacity:
            while self._queued_bytes > MAX_QUEUED_BYTES and not self._is_closed:
                self._has_capacity.wait()
            if not self._is_closed:
                if not self._items:
                    self._loop.call_soon_threadsafe(self._has_items.set)
                self._items.append(item)
                self._queued_bytes += size

    def close(self) -> None:
        """Accept no more items, and unblock `put`. It may be called from any thread."""
        with self._has_capacity:
            if not self._is_closed:
                self._is_closed = True
                self._has_capacity.notify()
                self._loop.call_soon_threadsafe(self._has_items.set)

    async def __aiter__(self) -> AsyncIterator[list[Item]]:
        is_closed = False
        while not is_closed:
            await self._has_items.wait()
            with self._has_capacity:
                items, self._items = self._items, []
                is_closed = self._is_closed
                self._queued_bytes = 0
                self._has_items.clear()
                self._has_capacity.notify()
            if items:
                yield items
