"""The TLS context of the Kafka and MQTT clients."""

import ssl
from pathlib import Path


def create_tls_context(
    flag_prefix: str, ca_path: Path | None, certificate_path: Path | None, key_path: Path | None
) -> ssl.SSLContext:
    """Return a client context that verifies the server's certificate and host name.

    Parameters
    ----------
    flag_prefix : str
        The start of the flags that gave the paths, such as `--mqtt`, for the error message.
    ca_path : Path or None
        The certificates to trust. None trusts the system's.
    certificate_path : Path or None
        The client certificate, if there is one.
    key_path : Path or None
        Its private key, unless `certificate_path` holds that too.

    Raises
    ------
    OSError
        If one of the files cannot be loaded.
    """
    try:
        context = ssl.create_default_context(cafile=ca_path)
        if certificate_path:
            context.load_cert_chain(certificate_path, key_path)
    except OSError as error:
        flags = f"{flag_prefix}-ca, {flag_prefix}-cert or {flag_prefix}-key"
        raise OSError(f"cannot load {flags}: {error}") from error
    return context
