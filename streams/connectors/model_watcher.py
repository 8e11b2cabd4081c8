"""Reloads the HopCPT model of a running service whenever its file changes.

The model is a journaled event, so a restore replays each batch with the model that computed it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ..engine.settings import EngineSettings
from ..runtime.background_task import run_background_task
from ..runtime.service import Service
from ..schema.events import ControlEvent

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 1.0


@asynccontextmanager
async def run_model_watcher(service: Service, settings: EngineSettings) -> AsyncIterator[None]:
    """Poll `settings.model`, if it is set, for the duration of an `async with` block."""
    if settings.model is None:
        yield
        return
    watcher = _ModelWatcher(service, settings.model, settings.weights)
    service.restore_callbacks.append(lambda *_: watcher.enqueue_model())
    async with run_background_task(watcher.watch_file()):
        yield


class _ModelWatcher:
    def __init__(self, service: Service, path: Path, model: bytes) -> None:
        self._service = service
        self._path = path
        self._model = model

    def enqueue_model(self) -> None:
        self._service.transport.enqueue_event(ControlEvent("model", self._model))

    async def watch_file(self) -> None:
        error_message = ""
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            try:
                self._reload_model()
                error_message = ""
            except (OSError, ValueError) as error:
                if error_message != (error_message := str(error)):
                    log.warning("Keeping the current model: %s", error_message)

    def _reload_model(self) -> None:
        from ...models.hopcpt.model import HopCPTModel, read_hopcpt_file, validate_replacement

        if (model := read_hopcpt_file(self._path)) != self._model:
            validate_replacement(HopCPTModel.from_bytes(self._model), HopCPTModel.from_bytes(model))
            self._model = model
            self.enqueue_model()
            log.info("Loading the new model in %s.", self._path)
