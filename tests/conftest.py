import os
import uuid
from pathlib import Path

import broker
import pytest
from support import require_dependency


@pytest.fixture(scope="session")
def shared():
    """The directory of reference data, which is not part of the project."""
    directory = Path(os.environ.get("DRIFTBAND_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip(f"no reference data in {directory}: set DRIFTBAND_SHARED to its directory")
    return directory


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    require_dependency(broker.is_available(), f"needs Kafka: {broker.INSTALL_HINT}")
    with broker.Broker(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture
def prefix():
    return f"test-{uuid.uuid4().hex[:8]}"
