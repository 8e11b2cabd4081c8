"""Remote procedure calls from one worker to all others, over the transport's shared store.

A caller writes a request under `web1/ask/CALLER_ID`. Each other worker that serves a partition
writes a reply under `web1/answer/CALLER_ID/WORKER_ID`. Both sides poll their local copy of the
store. So the dashboard covers every worker without a network route between them. Nothing is
written while no query is pending, or while one worker serves every partition.

Workers of different versions exchange these messages, so keys and field names are fixed.
"""

import asyncio
import logging
import secrets
import time
import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from ..dashboard.views import encode_json
from ..runtime.transport import MAX_PAYLOAD_BYTES, Transport

log = logging.getLogger(__name__)

RPC_TIMEOUT_S = 3
"""How long a request waits for replies that cover every partition."""
MAX_QUERIES_PER_REQUEST = 8
MAX_PENDING_QUERIES = 64
"""Further queries return only this worker's result."""
POLL_INTERVAL_S = 0.05
MESSAGE_LIFETIME_S = 60
"""A message that is unchanged for this long is deleted from the store."""

_KEY_PREFIX = "web1/"
_REQUEST_PREFIX = f"{_KEY_PREFIX}ask/"
_REPLY_PREFIX = f"{_KEY_PREFIX}answer/"


class OverviewQuery(msgspec.Struct, tag="overview", array_like=True, frozen=True):
    """Asks for a worker's overview, listing the series that match `search`."""

    search: str


class SeriesQuery(msgspec.Struct, tag="series", array_like=True, frozen=True):
    """Asks for the view of the series `name`, with its readings later than `after_s`."""

    name: str
    after_s: float | None


type Query = OverviewQuery | SeriesQuery


class RpcRequest(msgspec.Struct):
    """A batch of queries. It is stored as JSON."""

    request_id: str = msgspec.field(name="tag")
    queries: list[Query] = msgspec.field(name="questions")


class RpcReply(msgspec.Struct):
    """One worker's result for each query. It is stored as the request id, then compressed JSON."""

    partitions: list[int] = msgspec.field(name="served")
    results: list[msgspec.Raw] = msgspec.field(name="answers")


class _SeenMessage(NamedTuple):
    value: bytes
    first_seen_s: float


class WorkerRpc:
    """Both sides of the protocol. `run_query_loop` and `run_reply_loop` must be running.

    Parameters
    ----------
    transport : Transport
        Provides the shared store, and the partitions that this worker serves.
    execute_query : callable
        Returns this worker's result for a query, in a form that `encode_json` accepts.
    """

    def __init__(self, transport: Transport, execute_query: Callable[[Query], Any]) -> None:
        self._transport = transport
        self._execute_query = execute_query
        self._worker_id = secrets.token_hex(8)
        self._request_key = _REQUEST_PREFIX + self._worker_id
        self._pending_queries: dict[Query, asyncio.Future[list[Any]]] = {}

    async def query_workers(self, query: Query) -> list[Any]:
        """Return this worker's result for `query`, then those that arrived within the timeout."""
        remote_results = []
        has_remote_partitions = len(self._transport.engines) < self._transport.partition_count
        if has_remote_partitions and len(self._pending_queries) < MAX_PENDING_QUERIES:
            future = self._pending_queries.setdefault(query, asyncio.Future())
            remote_results = await asyncio.shield(future)
        return [self._execute_query(query), *remote_results]

    async def run_query_loop(self) -> None:
        """Send the pending queries, one request at a time, until cancelled."""
        while True:
            if not (queries := list(islice(self._pending_queries, MAX_QUERIES_PER_REQUEST))):
                await asyncio.sleep(POLL_INTERVAL_S)
                continue
            replies = await self._send_request(RpcRequest(secrets.token_hex(8), queries))
            for index, query in enumerate(queries):
                results = [msgspec.json.decode(reply.results[index]) for reply in replies]
                self._pending_queries.pop(query).set_result(results)

    async def run_reply_loop(self) -> None:
        """Reply to new requests, and delete any worker's expired messages, until cancelled."""
        seen: dict[str, _SeenMessage] = {}
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            store = self._transport.shared_store
            seen = {key: entry for key, entry in seen.items() if store.get(key) == entry.value}
            for key, value in list(store.items()):
                if key in seen:
                    if time.monotonic() > seen[key].first_seen_s + MESSAGE_LIFETIME_S:
                        del seen[key]
                        await self._put_message(key, None)
                elif key.startswith(_KEY_PREFIX):
                    seen[key] = _SeenMessage(value, time.monotonic())
                    is_remote_request = key.startswith(_REQUEST_PREFIX) and key != self._request_key
                    if is_remote_request and self._transport.engines:
                        await self._send_reply(key.removeprefix(_REQUEST_PREFIX), value)

    async def _send_request(self, request: RpcRequest) -> list[RpcReply]:
        """Return the replies, once they cover every partition or `RPC_TIMEOUT_S` has passed."""
        transport = self._transport
        request_id = request.request_id.encode()
        deadline = time.monotonic() + RPC_TIMEOUT_S
        replies: dict[str, RpcReply] = {}
        await self._put_message(self._request_key, msgspec.json.encode(request))
        while True:
            for key, value in transport.shared_store.items():
                is_reply = key.startswith(_REPLY_PREFIX) and value.startswith(request_id)
                if is_reply and key not in replies:
                    body = zlib.decompress(value.removeprefix(request_id))
                    replies[key] = msgspec.json.decode(body, type=RpcReply)
            covered = set(transport.engines).union(*(r.partitions for r in replies.values()))
            if len(covered) >= transport.partition_count or time.monotonic() > deadline:
                return list(replies.values())
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _send_reply(self, caller_id: str, encoded_request: bytes) -> None:
        try:
            request = msgspec.json.decode(encoded_request, type=RpcRequest)
        except msgspec.DecodeError as error:  # A newer worker may send an unknown query.
            log.debug("Ignoring a request from worker %s: %s", caller_id, error)
            return
        results = [msgspec.Raw(encode_json(self._execute_query(q))) for q in request.queries]
        body = msgspec.json.encode(RpcReply(list(self._transport.engines), results))
        value = request.request_id.encode() + zlib.compress(body, level=1)
        if len(value) <= MAX_PAYLOAD_BYTES:
            await self._put_message(f"{_REPLY_PREFIX}{caller_id}/{self._worker_id}", value)

    async def _put_message(self, key: str, value: bytes | None) -> None:
        """Write or delete `key`. The dashboard shows a failure as partitions with no reply."""
        try:
            async with asyncio.timeout(RPC_TIMEOUT_S):
                await self._transport.put_value(key, value)
        except OSError as error:
            log.debug("Cannot write %s to the shared store: %s", key, error)
