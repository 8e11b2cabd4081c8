"""The `POST /readings` handler."""

import asyncio

from aiohttp import web

from ..connectors.ingestion import Ingestor
from ..schema.records import MAX_NAME_LENGTH
from .responses import create_json_response

MAX_BODY_BYTES = 16 * 2**20
"""After decompression."""
MAX_CONCURRENT_BODIES = 4
BODY_TIMEOUT_S = 60


class ReadingsEndpoint:
    """Reads request bodies within the size, time and concurrency limits, and stores them.

    Parameters
    ----------
    ingestor : Ingestor
        Decodes each body, and submits its readings to the transport.
    """

    def __init__(self, ingestor: Ingestor) -> None:
        self._ingestor = ingestor
        self._body_semaphore = asyncio.Semaphore(MAX_CONCURRENT_BODIES)

    async def post_readings(self, request: web.Request) -> web.Response:
        """Store the body of `request`, and respond with the ingestor's status and summary."""
        size_error = f"a body may have {MAX_BODY_BYTES:,} bytes: send several"
        if (request.content_length or 0) > MAX_BODY_BYTES:
            return _create_error_response(size_error, 413)
        async with self._body_semaphore:
            try:
                body = await asyncio.wait_for(request.read(), BODY_TIMEOUT_S)
            except web.HTTPRequestEntityTooLarge:
                return _create_error_response(size_error, 413)
            except web.RequestPayloadError:
                return _create_error_response("the body does not match its headers' encoding", 400)
            except TimeoutError:
                return _create_error_response(f"a body must arrive within {BODY_TIMEOUT_S} s", 408)
            topic = request.query.get("topic", "http")[:MAX_NAME_LENGTH]
            # A client that disconnects now must not leave part of its body stored.
            status, summary = await asyncio.shield(self._ingestor.ingest_body(body, topic))
        return create_json_response(summary, status)


def _create_error_response(message: str, status: int) -> web.Response:
    return create_json_response({"error": message}, status)
