"""The progress display: live in a terminal or notebook, and periodic log lines elsewhere."""

import collections
import contextlib
import contextvars
import html
import importlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from plywise.storage.metrics_file import MetricsRow

SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_REDRAWS = 0.25
METRIC_LABELS = {
    "eval/mean_return": "evaluation",
    "eval/elo": "Elo",
    "train/mean_return": "training return",
    "fqe/discounted_return": "FQE return",
    "data/discounted_return": "logged (discounted)",
    "loss/total": "loss",
    "holdout/loss/total": "held-out loss",
    "speed/updates_per_second": "updates/s",
    "speed/steps_per_second": "steps/s",
}

_active_group: "contextvars.ContextVar[ProgressGroup | None]" = contextvars.ContextVar(
    "progress_group", default=None
)


def show_notice(notice: str) -> bool:
    """Shows `notice` under the live terminal display, and returns False if there is none.

    The display would overwrite printed text. This function performs no I/O, so a signal handler may
    call it.
    """
    group = _active_group.get()
    if group and group.is_terminal:
        group.notice = notice
    return bool(group and group.is_terminal)


def _format_sparkline(values: list[float]) -> str:
    min_value, value_range = min(values), max(values) - min(values) or 1
    return "".join(
        SPARKLINE_CHARACTERS[
            round((value - min_value) / value_range * (len(SPARKLINE_CHARACTERS) - 1))
        ]
        for value in values
    )


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _format_metrics(row: MetricsRow) -> list[str]:
    team_labels = {
        key: key.removeprefix("eval/team/") for key in row if key.startswith("eval/team/")
    }
    labels = (team_labels if len(team_labels) > 1 else {}) | METRIC_LABELS
    return [
        f"{label} {row[key]:,.0f}" if abs(row[key]) >= 1000 else f"{label} {row[key]:.4g}"
        for key, label in labels.items()
        if key in row
    ]


class ProgressDisplay:
    """The progress of one seed: its step count, estimated remaining time and latest metrics."""

    def __init__(
        self,
        title: str,
        steps: int,
        total_steps: int,
        *,
        is_enabled: bool,
        label: str = "",
        unit: str = "steps",
    ):
        """A nonempty `label` marks one of several displays in a group, and prefixes its lines."""
        self.title, self.label, self._is_enabled = title, label, is_enabled
        self.steps, self.total_steps, self._unit = steps, total_steps, unit
        self._group: ProgressGroup | None = None
        self._latest_metrics: MetricsRow = {}
        self._eval_returns: collections.deque[float] = collections.deque(maxlen=40)
        self._start_time = self._last_print_time = time.monotonic()
        # (time, steps) samples start after the first iteration, to exclude compilation time.
        self._rate_samples: collections.deque[tuple[float, int]] = collections.deque(maxlen=120)

    @contextlib.contextmanager
    def open_display(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._is_enabled:
                group = (_active_group.get() if self.label else None) or ProgressGroup()
                self._group = stack.enter_context(group.add_display(self))
            yield

    def set_steps(self, steps: int) -> None:
        if self._group and steps != self.steps:
            self.steps, current_time = steps, time.monotonic()
            if not self._rate_samples or current_time - self._rate_samples[-1][0] > 1:
                self._rate_samples.append((current_time, steps))
            self._group.redraw_notebook()

    def show_metrics(self, row: MetricsRow) -> None:
        if not self._group:
            return
        self._latest_metrics = self._latest_metrics | row
        if "eval/mean_return" in row:
            self._eval_returns.append(row["eval/mean_return"])
        elif "eval/mean_length" in row:
            # The agents were found to be competitive, so earlier scores are invalid.
            self._latest_metrics.pop("eval/mean_return", None)
            self._eval_returns.clear()
        self.set_steps(row["steps"])
        is_overdue = time.monotonic() - self._last_print_time > SECONDS_BETWEEN_LINES
        is_evaluation = "eval/mean_length" in row or "fqe/discounted_return" in row
        is_evaluation_or_final_row = is_evaluation or row["steps"] >= self.total_steps
        if not self._group.is_live and (is_evaluation_or_final_row or is_overdue):
            self._last_print_time = time.monotonic()
            prefix = f"{self.label}{self.step_count_text}, {row['seconds']:.0f} s"
            self._group.print_line(f"{prefix}: {'   '.join(_format_metrics(row))}")

    @property
    def step_count_text(self) -> str:
        # `steps` can exceed `total_steps`, because it is rounded up to complete iterations.
        return f"{self.steps:,} of {max(self.total_steps, self.steps):,} {self._unit}"

    def format_timing(self) -> str:
        current_time = time.monotonic()
        text = f"{self.step_count_text}   {_format_duration(current_time - self._start_time)}"
        if self._rate_samples and self._rate_samples[0][1] < self.steps < self.total_steps:
            sample_time, sample_steps = self._rate_samples[0]
            remaining_seconds = (
                (self.total_steps - self.steps)
                * (current_time - sample_time)
                / (self.steps - sample_steps)
            )
            text += f", about {_format_duration(remaining_seconds)} to go"
        return text

    def format_metrics(self) -> list[str]:
        return _format_metrics(self._latest_metrics) or ["compiling and warming up"]

    def format_sparkline(self, length: int = 40) -> str:
        return _format_sparkline(returns[-length:]) if (returns := list(self._eval_returns)) else ""


class ProgressGroup:
    """Renders the displays of all seeds together, because a terminal supports one live display."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.is_live = self._console.is_jupyter or self._console.is_interactive
        self.is_terminal, self.notice = self._console.is_interactive, ""
        self._displays: list[ProgressDisplay] = []
        self._notebook_handle: Any = None
        self._last_redraw_time = 0.0

    @contextlib.contextmanager
    def add_display(self, display: ProgressDisplay) -> Iterator["ProgressGroup"]:
        self._displays.append(display)
        if not self.is_live:
            self.print_line(display.title)
        with self._open_live_output() if len(self._displays) == 1 else contextlib.nullcontext():
            yield self

    @contextlib.contextmanager
    def _open_live_output(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_active_group.reset, _active_group.set(self))
            if self._console.is_jupyter:
                # An updatable display needs no widgets, and is saved with the notebook cell.
                display = importlib.import_module("IPython.display").display
                self._notebook_handle = display(self._render_notebook(), raw=True, display_id=True)
                stack.callback(self.redraw_notebook, force=True)
            elif self.is_live:
                live_display = Live(
                    console=self._console,
                    get_renderable=self._render_terminal,
                    refresh_per_second=1 / SECONDS_BETWEEN_REDRAWS,
                    redirect_stdout=sys.stdout.isatty(),
                )
                stack.enter_context(live_display)
            yield

    def print_line(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def redraw_notebook(self, *, force: bool = False) -> None:
        """Updates the notebook output, at a limited rate unless `force`.

        A terminal is redrawn by a background thread, but a notebook associates output with the
        thread that runs the cell.
        """
        if self._notebook_handle and (
            force or time.monotonic() - self._last_redraw_time > SECONDS_BETWEEN_REDRAWS
        ):
            self._last_redraw_time = time.monotonic()
            self._notebook_handle.update(self._render_notebook(), raw=True)

    def _format_lines(self) -> list[str]:
        """Returns the lines below the progress bar."""
        first_display, *other_displays = displays = list(self._displays)
        if not other_displays:
            sparkline = first_display.format_sparkline()
            return [
                "   ".join(first_display.format_metrics()),
                *[f"evaluations {sparkline}"] * bool(sparkline),
            ]
        labels = [display.label.rstrip(", ") for display in displays]
        return [
            f"{label:{len(labels[-1])}}   {display.format_sparkline(16):16}   "
            f"{'   '.join(display.format_metrics()[:2])}"
            for label, display in zip(labels, displays, strict=True)
        ]

    def _format_title(self) -> str:
        first_line, newline, other_lines = self._displays[0].title.partition("\n")
        other_count = len(self._displays) - 1
        return first_line + f" and {other_count} more" * bool(other_count) + newline + other_lines

    def _get_max_progress_display(self) -> ProgressDisplay:
        """Returns the display with the most steps. Seeds that reach `until` stop before others."""
        return max(self._displays, key=lambda display: display.steps)

    def _render_terminal(self) -> RenderableType:
        display, header_grid = self._get_max_progress_display(), Table.grid(padding=(0, 1))
        timing = display.format_timing()
        # The bar shrinks or is omitted in a narrow terminal. A fixed width prevents jitter.
        width = min(40, self._console.width - 2 * len(f"{display.total_steps:,}") - 42)
        bar = [ProgressBar(display.total_steps, display.steps, width=width)] if width >= 5 else []
        header_grid.add_row(*bar, Text(timing))
        lines = [*self._format_lines(), *[self.notice] * bool(self.notice)]
        return Group(Text(self._format_title(), "bold"), header_grid, *map(Text, lines))

    def _render_notebook(self) -> dict[str, str]:
        display, title, lines = (
            self._get_max_progress_display(),
            self._format_title(),
            "\n".join(self._format_lines()),
        )
        bar = f'<progress value="{display.steps}" max="{display.total_steps}"></progress>'
        parts = (
            f"<b>{html.escape(title)}</b>",
            f"{bar} {display.format_timing()}",
            html.escape(lines),
        )
        text = "\n".join(parts)
        return {
            "text/plain": "\n".join([title, display.format_timing(), lines]),
            # These CSS classes stop MathJax from parsing dollar signs in names as formulas.
            "text/html": f'<pre class="tex2jax_ignore mathjax_ignore">{text}</pre>',
        }
