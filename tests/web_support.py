"""Clients for a worker's web server: urllib and Chromium."""

import json
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from support import require_dependency, start_server

XSS_PAYLOAD = "<script>alert(1)</script>"
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WebClient:
    def __init__(self, address):
        self.address = address
        self.port = int(address.rpartition(":")[2])

    def open(self, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            return _opener.open(
                urllib.request.Request(self.address + path, body, headers), timeout=60
            )
        except urllib.error.HTTPError as error_response:
            return error_response

    def get_status(self, *arguments, **headers):
        with self.open(*arguments, **headers) as response:
            return response.status

    def get(self, path, **query):
        with self.open(f"{path}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response) if response.status == 200 else None

    def post(self, records, **headers):
        with self.open(
            "/readings", "\n".join(map(json.dumps, records)).encode(), **headers
        ) as response:
            assert response.status == 202
            return json.load(response)


def find_web_client(log):
    match = re.search(r"Dashboard: (\S+)", log.read_text())
    return match and WebClient(match[1])


@contextmanager
def start_web_worker(directory, *arguments):
    with start_server(directory, *arguments):
        yield find_web_client(directory / "serve.log")


@contextmanager
def open_browser_page(**options):
    """Yield a page; assert no script error, dialog, blocked resource or external request."""
    require_dependency(shutil.which("chromium"), "needs chromium on PATH")
    violations = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_CHROMIUM_FLAGS
        )
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: violations.append(error.stack))
        page.on("dialog", lambda dialog: (violations.append("dialog"), dialog.dismiss()))
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and violations.append(message.text),
        )
        local_prefixes = ("http://127.0.0.1:", "file:")
        page.on(
            "request",
            lambda request: (
                request.url.startswith(local_prefixes) or violations.append(request.url)
            ),
        )
        yield page
        browser.close()
    assert not violations
