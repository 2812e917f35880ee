"""The documentation's examples run, and its benchmark tables match the stored results."""

import re
from pathlib import Path

import pytest

import plywise
from benchmarks.__main__ import PAGE, render_page
from plywise.config.run_options import RunOptions
from plywise.evaluation.results import EvaluationOptions

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def run_example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / page).read_text("utf-8"), re.S)
    exec(code, namespace := {})
    return namespace


def test_search_examples_find_the_optimal_actions():
    assert run_example("search.md")["result"].action.tolist() == [0, 1]
    assert run_example("width-search.md")["path"] == [1] * 6 + [0] * 7


def test_game_example_can_be_evaluated():
    result = plywise.evaluate(
        lambda observation: max(0, sum(observation) % 4 - 1),
        run_example("games.md")["Stones"],
        opponent="perfect",
    )
    assert result.seats["first"].wins == 10


def test_recording_example_balances_the_pole():
    recording = run_example("datasets.md")["recording"]
    assert sum(recording.lengths) == 1000 and max(recording.returns) > 200


def test_model_example_predicts_its_data():
    namespace = run_example("model-based.md")
    errors = namespace["prediction"].next_observation - namespace["data"]["next_observations"]
    assert abs(errors).mean() < 0.02


@pytest.mark.usefixtures("_optimize_run_time")
def test_mutual_information_example_is_near_the_true_value():
    assert abs(run_example("information.md")["nats"] - 1.04) < 0.1


def test_every_run_and_evaluation_option_is_documented():
    page = "".join(
        (DOCS_DIRECTORY / name).read_text("utf-8")
        for name in ("usage.md", "cluster.md", "datasets.md")
    )
    assert [
        name
        for name in RunOptions.get_names() + EvaluationOptions.get_names()
        if f"| `{name}` |" not in page
    ] == []


def test_architecture_page_names_existing_files():
    page = (DOCS_DIRECTORY / "architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    roots = Path(plywise.__file__).parent, DOCS_DIRECTORY.parent
    missing_paths = {path for path in paths if not any((root / path).exists() for root in roots)}
    assert paths and missing_paths <= {"build/site"}


def test_benchmark_tables_match_the_stored_results():
    assert PAGE.read_text("utf-8") == render_page()
