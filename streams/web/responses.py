"""The JSON response that the handlers share."""

from aiohttp import web

from ..dashboard.views import encode_json


def create_json_response(content: object, status: int = 200) -> web.Response:
    """Return `content`, which may hold NumPy arrays, as a JSON response."""
    return web.Response(body=encode_json(content), status=status, content_type="application/json")
