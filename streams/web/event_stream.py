"""`GET /api/events`: the output of all workers as server-sent events.

Each event's id is its position in the output, so `Last-Event-ID` resumes a stream after it.
"""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, suppress
from itertools import batched

import msgspec
from aiohttp import web

from ..runtime.background_task import run_background_task
from ..runtime.outputs import OutputChunk, OutputMarker
from ..runtime.transport import Transport
from ..schema.messages import OUTPUT_NAMES

MAX_STREAMS = 16
KEEP_ALIVE_INTERVAL_S = 15
WRITE_TIMEOUT_S = 30
"""A client that reads nothing for this long is disconnected. It can resume from its last id."""
_EVENTS_PER_WRITE = 200
_GAP_EVENT = b'event: gap\ndata: {"detail":"some earlier output is no longer retained"}\n'


class _SeriesField(msgspec.Struct, gc=False):
    series: str | None = None


_decode_series_field = msgspec.json.Decoder(_SeriesField).decode


class EventStream:
    """Serves up to `MAX_STREAMS` event streams at a time.

    Parameters
    ----------
    transport : Transport
        The source of committed output messages.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._stream_semaphore = asyncio.Semaphore(MAX_STREAMS)

    async def stream_events(self, request: web.Request) -> web.StreamResponse:
        """Stream the requested `output` and `series` until the client disconnects."""
        outputs = set(request.query.getall("output", ["intervals"]))
        series_names = set(request.query.getall("series", []))
        if not outputs <= set(OUTPUT_NAMES):
            raise web.HTTPBadRequest(text=f"An output is one of {', '.join(OUTPUT_NAMES)}.\n")
        if self._stream_semaphore.locked():
            raise web.HTTPTooManyRequests(text=f"A worker serves {MAX_STREAMS} event streams.\n")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        position = request.headers.get("Last-Event-ID") or None
        stream = self._transport.stream_outputs(outputs, position)
        async with self._stream_semaphore, aclosing(stream):
            writer = _EventWriter(response, series_names)
            try:
                # The starting position is fixed before the client learns that it is connected.
                marker = await anext(stream)
            except OSError as error:
                raise web.HTTPServiceUnavailable(text="The output cannot be read.\n") from error
            await response.prepare(request)
            try:
                await writer.write_item(marker)
                async with run_background_task(writer.send_keep_alives()):
                    async for item in stream:
                        await writer.write_item(item)
            except OSError:  # The client or the broker disconnected or timed out.
                response.force_close()
        return response


class _EventWriter:
    """Writes the messages of `series_names`, or of all series if that is empty, to `response`."""

    def __init__(self, response: web.StreamResponse, series_names: set[str]) -> None:
        self._response = response
        self._series_names = series_names
        self._position = ""
        """The position after the last message that was written or filtered out."""

    async def write_item(self, item: OutputChunk | OutputMarker) -> None:
        if isinstance(item, OutputMarker):
            self._position = item.position
            await self._write_position(_GAP_EVENT if item.is_gap else b":\n")
            return
        for events in batched(self._format_events(item), _EVENTS_PER_WRITE, strict=False):
            self._position = ""  # A keep-alive must not move the client's id backward.
            await self._write(b"".join(events))
        self._position = f"{item.position_prefix}{item.next_offsets[-1]}"

    async def send_keep_alives(self) -> None:
        """Write a comment periodically, so that proxies do not close an idle stream."""
        with suppress(OSError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_INTERVAL_S)
                await self._write_position(b":\n")

    def _format_events(self, chunk: OutputChunk) -> Iterator[bytes]:
        """Yield an event per message. It is JSON on one line, so it cannot end its event early."""
        name = chunk.output_name.encode()
        prefix = chunk.position_prefix.encode()
        for value, offset in zip(chunk.messages.values, chunk.next_offsets, strict=True):
            if not self._series_names or _decode_series_field(value).series in self._series_names:
                yield b"event: %s\ndata: %s\nid: %s%d\n\n" % (name, value, prefix, offset)

    async def _write_position(self, preceding_lines: bytes) -> None:
        id_line = f"id: {self._position}\n".encode() if self._position else b""
        await self._write(preceding_lines + id_line + b"\n")

    async def _write(self, data: bytes) -> None:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await self._response.write(data)
