"""The progress display in a log file, a terminal and a notebook."""

import contextlib
import sys
import types

import pytest
import rich.console
from rich.text import Text

from plywise.training.monitoring import progress


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return clock


def make_record(steps, score=None):
    scores = {} if score is None else {"eval/mean_return": score, "eval/mean_length": 1}
    return {"steps": steps, "seconds": 2.0, "speed/steps_per_second": 123456.7} | scores


def test_log_gets_plain_lines_at_evaluations_periodically_and_at_the_end(clock, capsys):
    display = progress.ProgressDisplay("[red]x :smile:", 0, 400, is_enabled=True)
    with display.open_display():
        for clock.now, record in [
            (1, make_record(1)),
            (2, make_record(2, 0.5)),
            (13, make_record(3)),
            (14, make_record(400)),
        ]:
            display.show_metrics(record)
        assert not progress.show_notice("stopping")
    assert capsys.readouterr().err.splitlines() == [
        "[red]x :smile:",
        "2 of 400 steps, 2 s: evaluation 0.5   steps/s 123,457",
        "3 of 400 steps, 2 s: steps/s 123,457",
        "400 of 400 steps, 2 s: steps/s 123,457",
    ]


def test_remaining_time_excludes_compilation(clock):
    display = progress.ProgressDisplay("", 0, 1000, is_enabled=True)
    with display.open_display():
        for clock.now, steps in [(60, 100), (70, 200)]:
            display.set_steps(steps)
        assert display.format_timing() == "200 of 1,000 steps   0:01:10, about 0:01:20 to go"


def test_seeds_share_one_display_in_a_terminal(clock, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    displays = [
        progress.ProgressDisplay("ppo", 0, 9, is_enabled=True, label=f"seed {n}, ")
        for n in range(2)
    ]
    with contextlib.ExitStack() as stack:
        for index, display in enumerate(displays):
            stack.enter_context(display.open_display())
            display.show_metrics(make_record(3, index))
        assert progress.show_notice("stopping")
    title, bar, *lines = Text.from_ansi(capsys.readouterr().err).plain.strip().splitlines()[-5:]
    assert title.endswith("ppo and 1 more") and "3 of 9 steps" in bar and lines[2] == "stopping"
    assert lines[1].startswith("seed 1") and "evaluation 1 " in lines[1]
    assert not progress.show_notice("stopping")


def test_notebook_gets_one_output_that_is_updated(clock, capsys, monkeypatch):
    outputs, updates = [], []

    def record_display(data, **_):
        outputs.append(data)
        return types.SimpleNamespace(update=lambda data, raw: updates.append(data))

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=record_display)
    )
    progress_display = progress.ProgressDisplay("<b>mine", 0, 1000, is_enabled=True)
    with progress_display.open_display():
        for steps in range(1, 1001):
            clock.now = steps / 1000
            progress_display.show_metrics(make_record(steps, steps))
    assert len(outputs) == 1 and len(updates) <= 5 and capsys.readouterr() == ("", "")
    assert "&lt;b&gt;mine" in updates[-1]["text/html"]
    assert "evaluation 1,000" in updates[-1]["text/plain"]
