"""The settings of the web server."""

import ipaddress
import re
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from ..settings import Settings

DEFAULT_PORT = 8642


class WebSettings(Settings):
    """The address of the web server, and its token."""

    host: str = "127.0.0.1"
    """The address that the web server listens on. Any address but loopback needs a token."""
    port: Annotated[int, Field(ge=0, le=65_535)] | None = None
    """The web port; 0 is any free port. By default 8642, or a free port if that is in use."""
    token: SecretStr | None = None
    """The bearer token that web clients must send. Prefer DRIFTBAND_TOKEN to the flag."""

    @model_validator(mode="after")
    def _validate_token(self) -> Self:
        if self.token is None and not is_loopback(self.host):
            raise ValueError(f"--host {self.host} is not loopback, so it needs DRIFTBAND_TOKEN")
        if self.token is not None and not re.fullmatch(
            r"[!-~]{16,}", self.token.get_secret_value()
        ):
            raise ValueError("the token needs 16 or more ASCII characters, and no spaces")
        return self


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
