"""Renders charts with Matplotlib: SVG images for the HTML page, and publication figures."""

import contextlib
import functools
import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from plywise.tools.formatting import format_count
from plywise.tools.reporting.charts import Chart, Curve
from plywise.tools.reporting.grouping import RunGroup
from plywise.tools.reporting.statistics import Series

GENERATOR_NAME = "plywise report"
# The colour-blind-safe Okabe-Ito palette, without yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
DASHES = ((), (5, 2), (5, 2, 1, 2), (9, 2), (9, 2, 2, 2), (3, 4), (5, 2, 1, 2, 1, 2))
DOTS = (1, 2)
FONT = "DejaVu Sans"
STYLE: dict[str, object] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": GENERATOR_NAME,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "grid.color": "#e7e9ed",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
PAGE_STYLE: dict[str, object] = {
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", FONT],
    **dict.fromkeys(["axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], "#4a515c"),
}

logger = logging.getLogger("plywise")


def get_line_style(group_index: int, group: RunGroup) -> tuple[str, tuple[int, ...]]:
    """Returns the colour and dash pattern of `group`. It is dotted if no run has finished."""
    dashes = DASHES[group_index // len(COLOURS) % len(DASHES)] if group.finished_runs else DOTS
    return COLOURS[group_index % len(COLOURS)], dashes


def _format_tick(value: float, _: object) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if scale <= abs(value) < 1e3 * scale:
            return f"{value / scale:.6g}{suffix}".replace("-", "\N{MINUS SIGN}")
    return f"{value + 0:.6g}".replace("-", "\N{MINUS SIGN}")


def _configure_ticks(axes: Axes) -> Axes:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(_format_tick)
    return axes


def _draw_chart(axes: Axes, chart: Chart) -> None:
    def draw_series(series: Series, **style: Any) -> None:
        # A single point is invisible without a marker.
        axes.add_line(Line2D(*series, marker="o" if len(series.x) == 1 else "", ms=3, **style))

    for curve in chart.curves:
        colour, dashes = get_line_style(curve.group_index, curve.group)
        for series in curve.individual_series:
            draw_series(series, color=colour, linewidth=0.7, alpha=0.6)
        for series in curve.unfinished_series:
            draw_series(series, color=colour, linewidth=0.9, dashes=DOTS)
        if curve.aggregate:
            x, (iqm, low, high) = curve.aggregate
            if low is not None and high is not None:
                # Draw an edge, so that an interval at a single point appears as a bar.
                edge_width = 3 * (len(x) == 1)
                axes.fill_between(x, low, high, color=colour, alpha=0.17, linewidth=edge_width)
            draw_series(Series(x, iqm), color=colour, linewidth=1.5, dashes=dashes, zorder=3)
    axes.update_datalim([(0, 0)], updatey=False)
    axes.autoscale()
    axes.set_xlim(left=0)
    axes.set_xlabel(chart.x_label)


class SvgChartRenderer:
    """Reuses one figure per chart size, because creating axes is slower than drawing them."""

    def __init__(self) -> None:
        self._axes: dict[bool, Axes] = {}

    def render_svg(self, chart: Chart, is_small: bool = False) -> bytes:
        with matplotlib.style.context(["default", STYLE, PAGE_STYLE]):
            if is_small not in self._axes:
                width, height = (2.9, 1.8) if is_small else (4.4, 2.5)
                left, bottom = 0.55 / width, 0.38 / height
                axes_rectangle = (left, bottom, 1 - left - 0.16 / width, 0.97 - bottom)
                axes = self._axes[is_small] = _configure_ticks(
                    Figure((width, height)).add_axes(axes_rectangle)
                )
                # Fix the label positions, because automatic placement lays out every tick again.
                axes.xaxis.set_label_coords(0.5, -0.22 / (height * axes_rectangle[3]))
                axes.yaxis.set_label_coords(0, 0)
                axes.set_title("", y=1)
            axes = self._axes[is_small]
            for artist in [*axes.lines, *axes.collections]:
                artist.remove()
            axes.relim()
            _draw_chart(axes, chart)
            return _serialise_figure(axes.figure, "svg")


def _serialise_figure(figure: Any, file_format: str, **options: Any) -> bytes:
    # Omit the date, so that the output is reproducible byte for byte.
    metadata = {"Creator": GENERATOR_NAME, "Date" if file_format == "svg" else "CreationDate": None}
    figure.savefig(file := io.BytesIO(), format=file_format, metadata=metadata, **options)
    return file.getvalue()


def _find_fonts(text: str) -> tuple[list[str], set[str]]:
    """Returns installed font families that cover `text`, and the characters that none covers."""
    families, missing_characters = [], set(text)
    regular_fonts = (x for x in font_manager.fontManager.ttflist if x.style == "normal")
    for entry in sorted(
        regular_fonts, key=lambda x: (x.name != FONT, "Sans" not in x.name, x.name)
    ):
        if not missing_characters:
            break
        if entry.weight == 400 and not entry.name.startswith("Last Resort"):
            with contextlib.suppress(OSError, RuntimeError):
                font = font_manager.get_font(entry.fname)
                if covered_characters := {
                    character
                    for character in missing_characters
                    if font.get_char_index(ord(character))
                }:
                    families.append(entry.name)
                    missing_characters -= covered_characters
    return families, missing_characters


@functools.cache
def _warn_missing_glyphs(missing_characters: str) -> None:
    logger.warning(
        "no Matplotlib font has glyphs for %s, so the PDF shows boxes; use --figure-format svg, or "
        "install a font and delete the font cache in %s",
        missing_characters,
        matplotlib.get_cachedir(),
    )


@contextlib.contextmanager
def _use_paper_style(text: str, file_format: str) -> Iterator[None]:
    families, missing_characters = _find_fonts(text)
    # An SVG stores text, and the viewer supplies the fonts.
    if missing_characters and file_format == "pdf":
        _warn_missing_glyphs("".join(sorted(missing_characters)))
    # Publishers reject Type 3 fonts, but non-Latin fonts often cannot be embedded as Type 42.
    style = {"font.family": [*families, "sans-serif"], "pdf.fonttype": 3 if families[1:] else 42}
    with matplotlib.style.context(["default", STYLE, style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _format_legend_entry(curve: Curve) -> str:
    noun = "run" if curve.group.finished_runs else "unfinished run"
    return f"{curve.group.label} ({format_count(curve.run_count, noun)})"


def render_paper_figure(chart: Chart, task_name: str, file_format: str) -> bytes:
    """Returns `chart` as a figure one column wide in a two-column paper, with the legend below."""
    labels = [_format_legend_entry(curve) for curve in chart.curves]
    with _use_paper_style("".join([task_name, chart.title, *labels]), file_format):
        figure = Figure((3.4, 2.2))
        axes = _configure_ticks(figure.add_axes((0.16, 0.18, 0.82, 0.72)))
        _draw_chart(axes, chart)
        axes.set_ylabel(chart.title)
        axes.set_title(textwrap.fill(task_name, 44), fontsize=9)
        styles = [get_line_style(curve.group_index, curve.group) for curve in chart.curves]
        handles = [Line2D([], [], color=colour, dashes=dashes) for colour, dashes in styles]
        legend = axes.legend(
            handles,
            ["label"] * len(labels),
            loc="upper center",
            bbox_to_anchor=(0.45, -0.2),
            ncols=max(1, min(3, 54 // (max(map(len, labels)) + 5))),
            columnspacing=1,
            fontsize=7,
        )
        # Set afterwards, as Matplotlib hides a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        return _serialise_figure(figure, file_format, bbox_inches="tight", pad_inches=0.03)
