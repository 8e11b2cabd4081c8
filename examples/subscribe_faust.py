"""Print intervals from an ordinary Faust app: python subscribe_faust.py

Faust reads uncommitted messages by default, so after a Driftband worker's crash it may see an
interval twice. `series`, `time`, `horizon` and `alpha` identify such duplicates.
"""

import os

import faust

BROKER = os.environ.get("DRIFTBAND_BROKER", "127.0.0.1:9092")
PREFIX = os.environ.get("DRIFTBAND_PREFIX", "driftband")


class Interval(faust.Record):
    series: str
    time: str
    lower: float | None
    upper: float | None
    status: str


app = faust.App(f"{PREFIX}-watcher", broker=f"kafka://{BROKER}", web_enabled=False)


@app.agent(app.topic(f"{PREFIX}.intervals", key_type=bytes, value_type=Interval))
async def print_intervals(stream):
    async for interval in stream:
        if interval.status == "calibrated":
            bounds = f"{interval.lower} to {interval.upper}"
            print(f"{interval.series} at {interval.time}: {bounds}", flush=True)


if __name__ == "__main__":
    # `app.main()` would start Faust's web server on all interfaces, ignoring `web_enabled`.
    faust.Worker(app, loglevel="warning", redirect_stdouts=False).execute_from_commandline()
