"""Real Apache Kafka in KRaft mode, from its Maven Central jars: one node, or a cluster of three.

Brokers run with Kafka's default settings, except for their listeners and the replication factors
that a single node needs. Run as a script, it serves on 127.0.0.1:$KAFKA_PORT with fresh data until
interrupted.
"""

import fcntl
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

POM = Path(__file__).with_name("kafka.pom.xml")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "driftband"
JARS = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
INSTALL_HINT = "install Java 25 (https://adoptium.net) and Maven 3.10 (https://maven.apache.org)"
START_TIMEOUT_S = 300
# The optimising compiler would take a core for as long as a test runs.
JAVA = ("java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
_SINGLE_NODE_SETTINGS = {
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
}


def is_available() -> bool:
    """Return whether Java is installed, with either the jars or Maven to download them."""
    return bool(shutil.which("java") and (JARS.exists() or shutil.which("mvn")))


def find_free_port() -> int:
    """Return a TCP port that is unused on loopback now."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_class_path() -> str:
    """Download the jars on first use. A file lock serializes concurrent first runs."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with JARS.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not JARS.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as directory:
                goals = ["enforcer:enforce", "dependency:copy-dependencies"]
                options = ["-DincludeScope=runtime", f"-DoutputDirectory={directory}/jars"]
                subprocess.run(["mvn", "-q", "-f", POM, *goals, *options], check=True)
                os.rename(f"{directory}/jars", JARS)
    return f"{JARS}/*"


class Broker:
    """One node that is both broker and controller. It can be stopped and started again.

    Parameters
    ----------
    directory
        Holds its data, its log, and in `plugins/` any extra Java classes.
    port
        Of the plaintext listener. By default a free one.
    secure
        One more listener, such as SASL_SSL://127.0.0.1:9094.
    controller_ports
        Of every node of its cluster, in order of node id. By default it is the only node.
    node_id
        Its position in `controller_ports`, from 1.
    **overrides
        Broker settings, for a test that is about them.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        secure: str = "",
        controller_ports: Sequence[int] = (),
        node_id: int = 1,
        **overrides: object,
    ) -> None:
        self.port = port or find_free_port()
        self.node_id = node_id
        self.address = f"127.0.0.1:{self.port}"
        self.log = directory / "broker.log"
        self._properties = directory / "server.properties"
        self._class_path = f"{get_class_path()}{os.pathsep}{directory / 'plugins'}"
        controllers = [f"127.0.0.1:{port}" for port in controller_ports or [find_free_port()]]
        listeners = ",".join(filter(None, (f"PLAINTEXT://{self.address}", secure)))
        settings = {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "listeners": f"{listeners},CONTROLLER://{controllers[node_id - 1]}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL"
            ),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{voter_id}@{address}" for voter_id, address in enumerate(controllers, 1)
            ),
            "log.dirs": directory / "data",
            **(_SINGLE_NODE_SETTINGS if len(controllers) == 1 else {}),
            **overrides,
        }
        directory.mkdir(parents=True, exist_ok=True)
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        arguments = ["format", "--cluster-id=ZHJpZnRiYW5kLWxvY2FsIQ", "--config", self._properties]
        tool = [*JAVA, "-cp", self._class_path, "kafka.tools.StorageTool"]
        subprocess.run([*tool, *arguments], check=True, stdout=subprocess.DEVNULL)

    def start(self) -> None:
        """Start the process, and wait until it serves."""
        self.spawn_process()
        self.wait_until_started()

    def spawn_process(self) -> None:
        """Start the process without waiting, since a cluster's nodes wait for each other."""
        command = [*JAVA, "-Dlog4j2.level=INFO", "-cp", self._class_path, "kafka.Kafka"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*command, self._properties], stdout=log, stderr=log)

    def wait_until_started(self) -> None:
        """Raise `RuntimeError` unless the log reports a start within `START_TIMEOUT_S`."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while "Kafka Server started" not in self.log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Kafka did not start:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self) -> None:
        """Kill the process, with no controlled shutdown."""
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Broker:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Cluster:
    """Three nodes with their data under `directory`. It keeps its quorum without any one."""

    def __init__(self, directory: Path) -> None:
        ports: set[int] = set()
        while len(ports) < 6:
            ports.add(find_free_port())
        controller_ports = [ports.pop() for _ in range(3)]
        self.brokers = [
            Broker(directory / f"node-{node_id}", port, "", controller_ports, node_id)
            for node_id, port in enumerate(ports, 1)
        ]
        self.address = ",".join(broker.address for broker in self.brokers)

    def __enter__(self) -> Cluster:
        for broker in self.brokers:
            broker.spawn_process()
        try:
            for broker in self.brokers:
                broker.wait_until_started()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers:
            broker.stop()


def main() -> None:
    if not is_available():
        sys.exit(f"To run Kafka, {INSTALL_HINT}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = int(os.environ.get("KAFKA_PORT", "9092"))
    try:
        with tempfile.TemporaryDirectory() as directory, Broker(Path(directory), port) as broker:
            print(f"Kafka is ready on {broker.address}. Its log is {broker.log}.", flush=True)
            sys.exit(broker.process.wait())
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
