"""`serve --stdin`: messages from standard input, and intervals on standard output."""

import codecs
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from io import BufferedReader
from itertools import chain
from typing import BinaryIO, cast

from ..feeds.mapping import MAX_MESSAGE_BYTES, STDIN_TOPIC
from ..feeds.settings import MappingSettings
from ..runtime.background_task import run_background_task
from ..runtime.service import Service
from ..runtime.transport import BatchResult
from .ingestion import Ingestor, ReceivedMessage, get_time_ms
from .settings import FeedSettings
from .thread_queue import ThreadToAsyncQueue

_READ_BYTES = 1 << 18


@asynccontextmanager
async def run_stdin_connector(
    service: Service, settings: FeedSettings, mapping: MappingSettings
) -> AsyncIterator[None]:
    """With `--stdin`, submit each line as a message, and end the service after the last."""
    if not settings.stdin:
        yield
        return
    queue: ThreadToAsyncQueue[list[ReceivedMessage]] = ThreadToAsyncQueue()
    errors: list[Exception] = []

    def read_input() -> None:
        try:
            # Not `sys.stdin`: Python aborts at exit if a thread is still waiting on that.
            with open(0, "rb", _READ_BYTES, closefd=False) as file:
                for messages in _read_messages(cast(BufferedReader, file)):
                    queue.put(messages, messages)
        except Exception as error:
            errors.append(error)
        queue.close()

    async def store_input() -> None:
        ingestor = Ingestor(service.transport, mapping)
        async for batches in queue:
            await ingestor.ingest_messages(list(chain.from_iterable(batches)))
        service.input_ended = True

    def print_outputs(result: BatchResult) -> None:
        try:
            _write_lines(result.outputs["intervals"].values, sys.stdout.buffer)
            _write_lines(result.outputs["alerts"].values, sys.stderr.buffer)
            _write_lines(result.outputs["rejects"].values, sys.stderr.buffer)
        except OSError as error:
            errors.append(error)
            service.stopping.set()

    service.listeners.append(print_outputs)
    threading.Thread(target=read_input, daemon=True).start()
    async with run_background_task(store_input(), queue.close):
        yield
    if errors:
        raise errors[0]


def _read_messages(file: BufferedReader) -> Iterator[list[ReceivedMessage]]:
    """Yield the lines as they arrive. One that is too long is truncated, and rejected later."""
    partial_line = b""
    line_count = 0
    for block in chain(iter(file.read1, b""), [b"\n"]):
        *lines, partial_line = (partial_line + block).removeprefix(codecs.BOM_UTF8).split(b"\n")
        partial_line = partial_line[: MAX_MESSAGE_BYTES + 1]
        now_ms = get_time_ms()
        numbered = enumerate(lines, line_count + 1)
        yield [
            ReceivedMessage(STDIN_TOPIC, number, now_ms, line)
            for number, line in numbered
            if line.strip()
        ]
        line_count += len(lines)


def _write_lines(lines: Sequence[bytes], file: BinaryIO) -> None:
    if lines:
        file.write(b"\n".join(lines) + b"\n")
        file.flush()
