"""The `/api/overview` and `/api/series` handlers, which cover all workers."""

import time
from collections.abc import Mapping

import orjson
from aiohttp import web

from ..dashboard.views import MAX_REJECTS, DashboardViews, JsonObject, merge_overviews
from ..runtime.transport import BatchResult, Transport
from ..schema.records import MAX_NAME_LENGTH
from .responses import create_json_response
from .worker_rpc import OverviewQuery, Query, SeriesQuery, WorkerRpc

MAX_REJECT_FIELD_LENGTH = 200
"""The dashboard shows this many characters of each field of a reject."""


class DashboardApi:
    """Serves the dashboard's data, from this worker's views and those of the other workers.

    Parameters
    ----------
    transport : Transport
        Carries the queries to the other workers.
    views : DashboardViews
        The views of this worker's partitions. `add_batch` updates them.
    """

    def __init__(self, transport: Transport, views: DashboardViews) -> None:
        self._transport = transport
        self._views = views
        self.rpc = WorkerRpc(transport, self._execute_query)

    def add_batch(self, batch_result: BatchResult) -> None:
        """Add a committed batch to the views."""
        self._views.add_results(batch_result.batch.partition, batch_result.results)
        for message in batch_result.outputs["rejects"].values[-MAX_REJECTS:]:
            self._views.rejects.append(_summarize_reject(orjson.loads(message)))

    async def get_overview(self, request: web.Request) -> web.Response:
        """Respond with the merged overview, listing the series that match `search`."""
        query = OverviewQuery(request.query.get("search", "")[:MAX_NAME_LENGTH])
        overview = merge_overviews(await self.rpc.query_workers(query))
        return create_json_response(overview | {"partitions": self._transport.partition_count})

    async def get_series(self, request: web.Request) -> web.Response:
        """Respond with the view of the series `name`, with its readings later than `after`."""
        try:
            query = SeriesQuery(request.query["name"], float(request.query.get("after", "-inf")))
        except KeyError, ValueError:
            text = "Give a series' `name`, and optionally `after` in seconds since 1970.\n"
            raise web.HTTPBadRequest(text=text) from None
        view = self._execute_query(query)
        if view is None:
            view = next(filter(None, await self.rpc.query_workers(query)), None)
        if view is None:
            raise web.HTTPNotFound(text="No worker that replied has a series of that name.\n")
        return create_json_response(view)

    def _execute_query(self, query: Query) -> JsonObject | None:
        if isinstance(query, OverviewQuery):
            return self._views.build_overview(query.search)
        return self._views.build_series_view(query.name, query.after_s)


def _summarize_reject(reject: Mapping[str, str]) -> JsonObject:
    fields = {key: reject[key][:MAX_REJECT_FIELD_LENGTH] for key in ("reason", "detail", "text")}
    return {**fields, "time": time.time()}
