"""The SQLite file of a data directory, used from one thread outside the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# Table and column names are part of the stored format.
_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS head (only INTEGER PRIMARY KEY, json BLOB);
    CREATE TABLE IF NOT EXISTS input (stop INTEGER PRIMARY KEY, timestamp INTEGER, packed BLOB);
    CREATE TABLE IF NOT EXISTS facts (offset INTEGER, kind TEXT, payload BLOB);
    CREATE TABLE IF NOT EXISTS output (
        stop INTEGER PRIMARY KEY, name TEXT, message_count INTEGER, time_s INTEGER, packed BLOB
    );
    CREATE TABLE IF NOT EXISTS output_metadata (key TEXT PRIMARY KEY, value INTEGER);
    COMMIT;
"""


class Database:
    """An exclusively locked connection to `path`. Its methods raise `OSError` if SQLite fails.

    Parameters
    ----------
    path : Path
        The database file, which `open` creates if needed.
    description : str
        The start of error messages.
    """

    def __init__(self, path: Path, description: str) -> None:
        self.path = path
        self._description = description
        self._executor = ThreadPoolExecutor(1)

    async def open(self) -> None:
        """Connect, take the lock, and create any missing table."""
        self._connection = await self._run_in_thread(lambda: sqlite3.connect(self.path, timeout=0))
        await self._run_in_thread(lambda: self._connection.executescript(_SCHEMA))

    async def close(self) -> None:
        """Release the lock and the thread, also after a failed `open`."""
        with self._executor:
            if hasattr(self, "_connection"):
                await self._run_in_thread(self._connection.close)

    async def run_transaction[Result](
        self, function: Callable[[sqlite3.Connection], Result]
    ) -> Result:
        """Call `function` in the database thread. Its changes are committed unless it raises."""

        def call_and_commit() -> Result:
            with self._connection as connection:
                return function(connection)

        return await self._run_in_thread(call_and_commit)

    async def execute(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement as a transaction, and return its rows."""
        return await self.run_transaction(
            lambda connection: connection.execute(sql, parameters).fetchall()
        )

    async def _run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        try:
            return await asyncio.wrap_future(self._executor.submit(function))
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise OSError(f"{self._description} is in use by another process") from None
            raise OSError(f"{self._description}: {error}") from error
