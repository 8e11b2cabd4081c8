"""Authentication, and protection against requests from other sites.

- With a token, every path that holds data requires it in a header. No cookie is set, so a browser
  adds no credentials to a cross-site request.
- Without a token the server listens on loopback, and the `Host` header must name loopback too.
  This rejects a site that resolves its own name to 127.0.0.1 (DNS rebinding).
- A cross-origin request from a browser is rejected.
"""

import hmac
from collections.abc import Container

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr

from .settings import is_loopback

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_access_middleware(token: SecretStr | None, public_paths: Container[str]) -> Middleware:
    """Create the middleware that enforces this module's rules.

    Parameters
    ----------
    token : SecretStr or None
        The bearer token that clients must send.
    public_paths : container of str
        Paths that hold no data. They need no token, and any site may link to them.
    """

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not token and not _has_loopback_host(request):
            text = "Without a token, this server answers only as localhost or 127.0.0.1.\n"
            raise web.HTTPForbidden(text=text)
        if request.path not in public_paths:
            if _is_cross_origin(request):
                raise web.HTTPForbidden(text="Pages of other sites may not use this server.\n")
            if not is_authorized(request, token):
                text = "Send the server's token in the header `Authorization: Bearer TOKEN`.\n"
                raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    return check_access


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Add `SECURITY_HEADERS` to `response`."""
    response.headers.update(SECURITY_HEADERS)


def _is_cross_origin(request: web.Request) -> bool:
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


def _has_loopback_host(request: web.Request) -> bool:
    try:
        return is_loopback(request.url.host or "")
    except ValueError:
        return False


def is_authorized(request: web.Request, token: SecretStr | None) -> bool:
    """Return whether `request` carries `token` as a bearer token, or `token` is None."""
    if token is None:
        return True
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    matches = credentials.isascii() and hmac.compare_digest(credentials, token.get_secret_value())
    return scheme.lower() == "bearer" and matches
