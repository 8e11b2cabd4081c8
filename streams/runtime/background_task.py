"""Supervision of the tasks that run beside the processing loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

SHUTDOWN_TIMEOUT_S = 5


@asynccontextmanager
async def run_background_task(
    coroutine: Coroutine[Any, Any, None], request_stop: Callable[[], None] | None = None
) -> AsyncIterator[None]:
    """Run `coroutine` as a task for the duration of an `async with` block.

    If the task raises, the block is cancelled and the task's exception is raised in its place,
    so the service cannot keep running without the task. The task may return early.

    Parameters
    ----------
    coroutine : coroutine
        The body of the task. It must handle the errors that it can recover from.
    request_stop : callable, optional
        Called when the block exits, to make the task finish its pending work and return. The task
        is cancelled `SHUTDOWN_TIMEOUT_S` seconds later, or at once if this is None.
    """
    try:
        async with asyncio.TaskGroup() as task_group:
            task = task_group.create_task(_reject_unrequested_cancellation(coroutine))
            # A task that is cancelled before its first step never awaits `coroutine`.
            task.add_done_callback(lambda _: coroutine.close())
            try:
                yield
            finally:
                if request_stop:
                    request_stop()
                    await asyncio.wait([task], timeout=SHUTDOWN_TIMEOUT_S)
                task.cancel()
    except BaseExceptionGroup as group:
        # Callers handle errors by type. The first is the cause of any others.
        first_error = group.exceptions[0]
    else:
        return
    raise first_error


async def _reject_unrequested_cancellation(coroutine: Coroutine[Any, Any, None]) -> None:
    """Report awaiting a cancelled future as an error, which a `TaskGroup` would ignore."""
    try:
        await coroutine
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"background task {coroutine.__qualname__} was cancelled") from error
