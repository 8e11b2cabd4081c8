"""Draws docs/bands.png, from the water-flow series that ships inside river."""

import tempfile
from pathlib import Path

import matplotlib.dates as dates
import matplotlib.pyplot as plt
import polars as pl
from river.datasets import WaterFlow

from driftband.streams.cli import main

VIEWS = {"An ordinary week": slice(1000, 1168), "A loss of flow, and after": slice(865, 935)}

with tempfile.TemporaryDirectory() as directory:
    output_path = Path(directory, "out.parquet")
    main(["replay", str(WaterFlow().path), "-o", str(output_path)], standalone_mode=False)
    table = pl.read_parquet(output_path)

figure, axes = plt.subplots(2, figsize=(9, 5.5), layout="constrained")
for (title, row_range), axis in zip(VIEWS.items(), axes, strict=True):
    rows = table[row_range]
    missed = rows.filter(~pl.col("covered"))
    axis.fill_between(rows["time"], rows["lower"], rows["upper"], color="#b3d2f4", label="90% band")
    axis.plot(rows["time"], rows["value"], color="#15304f", linewidth=0.9, label="reading")
    axis.plot(missed["time"], missed["value"], ".", color="#d1352b", label="miss")
    axis.set_title(title, loc="left", fontsize=11)
    axis.set_ylabel("litres a second")
    axis.spines[["top", "right"]].set_visible(False)
    axis.xaxis.set_major_locator(dates.DayLocator())
    axis.xaxis.set_major_formatter(dates.DateFormatter("%d %b"))
axes[1].legend(frameon=False, loc="lower right")
figure.savefig(Path(__file__).parents[1] / "docs/bands.png", dpi=110)
