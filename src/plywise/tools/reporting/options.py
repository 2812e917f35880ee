"""Options of `report`."""

import dataclasses
from typing import Literal

from plywise.core.option_conditions import Condition
from plywise.core.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    out: str = option("report.html", "the HTML file to write")
    title: str | None = option(None, "the report's title; unset, it names the environments")
    metrics: tuple[str, ...] = option(
        (), "additional metrics to plot, such as info/success or 'model/*'"
    )
    csv: str | None = option(
        None, "output directory for CSV files of the scores, runs, curves and metrics"
    )
    figures: str | None = option(
        None, "output directory for publication figures of the learning curves"
    )
    figure_format: Literal["pdf", "svg"] = option(
        "pdf",
        "file format of the publication figures",
        active_when=Condition(lambda x: x.figures is not None, "without figures"),
    )
