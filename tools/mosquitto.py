"""A real Mosquitto on loopback, for tests and benchmarks."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

EXECUTABLE = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
INSTALL_HINT = "needs Mosquitto (on Debian: apt-get install mosquitto)"


class Mosquitto:
    """Keeps its sessions in `directory`, so that it can be stopped and started again."""

    def __init__(self, directory: Path, port: int, **overrides: object) -> None:
        self.port = port
        self.url = f"mqtt://127.0.0.1:{port}"
        self.log = directory / "mosquitto.log"
        self._config = directory / "mosquitto.conf"
        settings = {
            "user": getpass.getuser(),
            "listener": f"{port} 127.0.0.1",
            "allow_anonymous": "true",
            "persistence": "true",
            "persistence_location": f"{directory}/",
            "max_queued_messages": 1_000_000,
        } | overrides
        self._config.write_text("".join(f"{key} {value}\n" for key, value in settings.items()))

    def start(self) -> Mosquitto:
        """Start the process, and wait until it accepts connections."""
        with self.log.open("a") as log:
            self._process = subprocess.Popen([EXECUTABLE or "", "-c", self._config], stderr=log)
        while self._process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return self
            time.sleep(0.02)
        raise OSError(self.log.read_text())

    def stop(self, *_: object) -> None:
        """Stop the process, which saves its sessions."""
        self._process.terminate()
        self._process.wait()

    __enter__, __exit__ = start, stop
