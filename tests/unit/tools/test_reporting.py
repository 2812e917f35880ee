"""Reports on synthetic run directories, whose statistics can be computed by hand."""

import base64
import csv
import html.parser
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tomli_w

import plywise
from plywise.cli.main import main
from plywise.storage.metrics_file import read_rows
from plywise.storage.output_paths import reserve_default_path
from plywise.storage.run_directory import RunDirectory

RUN_RECORD = {"format": 1, "spec": {}}
RUN_RECORD["fingerprints"] = {}
RUN_RECORD["sittings"] = [{"hardware": {"cores": 2, "processor": "chip", "devices": ["cpu"]}}]


def write_run(path, returns, *, summary=None, rows=None, **options):
    """Writes a run directory at `path` with one evaluation of `returns` every 100 steps."""
    (path := Path(path)).mkdir(parents=True)
    rows = rows or [{"eval/mean_return": x, "eval/mean_length": 9} for x in returns]
    rows = [{"steps": 100 * n, "seconds": n} | row for n, row in enumerate(rows, 1)]
    default_summary = {
        "steps": rows[-1]["steps"],
        "seconds": len(rows),
        "finished": True,
        "reached": False,
    }
    default_summary["eval_return"] = returns[-1] if returns else None
    config = {"algorithm": "ppo", "env": "Task-v0", "seed": 0, "steps": default_summary["steps"]}
    (path / "run.json").write_text(json.dumps(RUN_RECORD))
    (path / "config.toml").write_text(tomli_w.dumps(config | options), "utf-8")
    (path / "summary.json").write_text(json.dumps(default_summary | (summary or {})))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def snapshot_directory(directory):
    paths = Path(directory).rglob("*")
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in paths}


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_rows_and_records_of_wrong_types_are_skipped_with_the_reason():
    path = write_run("runs/a", [1, 2])
    rows = [{"seconds": 1}, {"steps": "3"}, {"steps": 10**400}]
    rows += [{"steps": 300, "seconds": 10**400, "eval/mean_return": [1]}]
    with (path / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    records = {"spec": {name: x for name, x in RUN_RECORD.items() if name != "spec"}}
    records["network"] = RUN_RECORD | {"fingerprints": {"network": "text"}}
    for name, record in records.items():
        (write_run(f"runs/{len(name)}", [1]) / "run.json").write_text(json.dumps(record))
    result = plywise.report("runs")
    assert result.scores[0]["mean"] == 2 and result.runs[0]["notes"].endswith("skipped: 3")
    for name, reason in zip(records, result.skipped, strict=True):
        assert "run.json" in reason and name in reason


def test_runs_of_differing_environment_code_are_not_pooled():
    histories = [[(0, "a")], [(0, "a"), (50, "a")], [(0, "b")], [(0, "a"), (0, "b")]]
    histories += [[(0, "a"), (50, "b")], [(0, None)]]
    for seed, history in enumerate(histories):
        invocations = [
            RUN_RECORD["sittings"][0]
            | {"steps": steps}
            | ({"environment_fingerprint": x} if x else {})
            for steps, x in history
        ]
        path = write_run(f"runs/{seed}", [seed], seed=seed, env="task.py:make")
        (path / "run.json").write_text(json.dumps(RUN_RECORD | {"sittings": invocations}))
    with reserve_default_path(Path("report.html")):
        result = plywise.report("runs")
    assert result.path == Path("report-2.html")
    assert {row["environment"]: row["mean"] for row in result.scores} == {
        "task.py:make, code=a": 0.5,
        "task.py:make, code=b": 2.5,
        "task.py:make, code=a then b": 4,
        "task.py:make, code=unrecorded": 5,
    }


def test_seeds_are_grouped_and_scored_by_their_final_evaluations():
    for seed, final_return in enumerate([1, 2, 4, 6, 100]):
        write_run(
            f"runs/a/seed-{seed}", [500, final_return], seed=seed, log_every=seed + 1, epochs=3
        )
    write_run("runs/b", [7, 8], epochs=4)
    write_run("runs/c", [9], env="Other-v0", epochs=3)
    write_run("runs/d", [10], epochs=3, env_kwargs='{"wind": 1}')
    initial_contents = snapshot_directory("runs")
    scores = plywise.report("runs", "runs/b", csv="tables").scores
    assert [(x["group"], x["runs"], x["iqm"], x["low"]) for x in scores] == [
        ("ppo, epochs=3", 5, 4, pytest.approx(4 / 3)),
        ("ppo, epochs=4", 1, 8, None),
        ("ppo", 1, 9, None),
        ("ppo", 1, 10, None),
    ]
    assert scores[3]["environment"] == 'Task-v0, env_kwargs={"wind": 1}'
    assert [row["iqm"] for row in read_csv("tables/curves.csv")[:2]] == ["500.0", "4.0"]
    assert (
        len(read_csv("tables/metrics.csv")) == 14 and snapshot_directory("runs") == initial_contents
    )
    assert "Options that differ" in (page := ParsedPage()).text and "log_every" not in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)

    first_report = Path("report.html").read_bytes()
    plywise.report("runs", csv="tables")
    assert Path("report.html").read_bytes() == first_report


def test_longer_duplicate_and_unfinished_runs_do_not_bias_a_score():
    write_run("runs/a", [1, 2])
    write_run("runs/b", [3, 4, 500], seed=1)
    write_run("runs/copy", [1, 2])
    write_run("runs/stopped", [900], seed=2, steps=200, summary={"finished": False})
    result = plywise.report("runs")
    assert [(x["runs"], x["iqm"], x["at_step"]) for x in result.scores] == [(2, 3, 200)]
    assert "duplicates the seed of runs/a" in result.runs[2]["notes"]
    assert "unfinished at step 100 of 200" in ParsedPage().text


def test_confirmed_run_is_scored_on_its_confirmation_episodes():
    summary = {"reached": True, "best_steps": 200, "best_return": 7.5}
    write_run("runs/a", [0, 9], until=7.0, summary=summary)
    assert plywise.report("runs").scores[0]["iqm"] == 7.5


def test_runs_that_miss_the_target_count_as_the_slowest():
    for seed, returns in enumerate([[9], [0, 9], [0, 0, 0, 0]]):
        summary = {"reached": returns[-1] == 9}
        write_run(f"runs/{seed}", returns, seed=seed, steps=400, until=9.0, summary=summary)
    assert plywise.report("runs").scores[0]["reached"] == 2
    assert "2 of 3 reached 9.0, at a median of 200 steps" in ParsedPage().text


def test_metrics_are_selected_for_teams_games_planners_and_unevaluated_runs():
    team_metrics = {"eval/mean_length": 9, "eval/team/cat": 3, "eval/team/mouse": -3}
    write_run("runs/a", [], rows=[team_metrics | {"eval/mean_return": 0}, team_metrics], env="tag")
    game_metrics = {"eval/mean_return": 1, "eval/elo": 50, "eval/score_against_rollouts": 0.25}
    write_run("runs/b", [1], rows=[game_metrics | {"eval/mean_length": 5}], env="game")
    training_metrics = {"workers": [{"id": 1}], "cluster/lag": 2, "train/mean_return": 4}
    write_run("runs/c", [], rows=[training_metrics], env="maze", algorithm="pi-iw", eval_episodes=0)
    scores = plywise.report("runs", metrics=["cluster/*"]).scores
    assert [(x["metric"], x["iqm"]) for x in scores] == [
        ("eval/team/cat", 3),
        ("eval/team/mouse", -3),
        ("eval/mean_return", 1),
        ("eval/score_against_rollouts", 0.25),
    ]
    page = ParsedPage()
    assert all(x in page.text for x in ("are competitive", "Elo", "never evaluated", "cluster/lag"))
    assert b"Simulator calls" in base64.b64decode(page.links[-2].partition(",")[2])


def test_names_are_escaped_in_html_csv_and_figures():
    name = "=_<script>$\\frac{$ & Ελλάδα 迷路"
    write_run("-run{{1+1}}<i>", [-1, -2], env=name, algorithm="_$a^$\x07")
    plywise.report("-run{{1+1}}<i>", csv="tables", figures="figures", figure_format="svg")
    page = ParsedPage()
    assert name in page.text and "{{1+1}}<i>" in page.text and not {"script", "i"} & page.tags
    (row,) = read_csv("tables/runs.csv")
    assert (row["environment"], row["run"][:2], row["final_return"]) == ("'" + name, "'-", "-2")
    figure = ElementTree.parse(next(Path("figures").glob("*steps.svg")))
    assert {name, "_$a^$\ufffd (1 run)"} <= {*figure.getroot().itertext()}


def test_active_run_is_flagged_and_not_modified():
    run = write_run("run", [1], steps=900, summary={"finished": False})
    with RunDirectory(run).hold_lock():
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"steps": 200, "eval/me')
        initial_contents = snapshot_directory(run)
        assert [(x["status"], x["notes"]) for x in plywise.report(run).runs] == [("training", "")]
        assert snapshot_directory(run) == initial_contents
    assert plywise.report(run).runs[0]["status"] == "unfinished"


def test_corrupt_runs_are_partially_read_or_skipped():
    truncated_run, corrupted_run, invalid_summary_run, newer_format_run, missing_config_run = (
        write_run(f"runs/{n}", [1, 2], seed=n) for n in range(5)
    )
    (truncated_run / "metrics.jsonl").write_bytes(
        (truncated_run / "metrics.jsonl").read_bytes()[:-9]
    )
    rows = (corrupted_run / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n")
    invalid_lines = (
        b'\0\xff\n[1]\n{"steps": "x"}\n{"steps": 300, "eval/mean_return": [1], "loss/a": NaN}\n'
    )
    (corrupted_run / "metrics.jsonl").write_bytes(b"\xef\xbb\xbf" + rows + invalid_lines)
    (invalid_summary_run / "summary.json").write_text("[")
    (newer_format_run / "run.json").write_text(json.dumps(RUN_RECORD | {"format": 99}))
    (missing_config_run / "config.toml").unlink()
    result = plywise.report("runs")
    assert [(x["runs"], x["iqm"]) for x in result.scores] == [(2, 2)]
    notes = [run["notes"] for run in result.runs]
    assert "step 100 of 200" in notes[0] and "skipped: 3" in notes[1] and "summary" in notes[2]
    assert "format 99" in result.skipped[0] and "config.toml" in result.skipped[1]
    assert [row["steps"] for row in read_rows(corrupted_run / "metrics.jsonl")] == [
        100,
        200,
        "x",
        300,
    ]
    with pytest.raises(plywise.UsageError, match="upgrade plywise"):
        plywise.report(truncated_run, newer_format_run)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nowhere", "does not exist"),
        ("user_files", "is not a run directory"),
        ("user_files/runs.csv", "is a file"),
        ("run --out run/page.html", "never modifies"),
        ("run --out user_files/page.html", "was not written by report"),
        ("run --csv user_files", "was not written by report"),
        ("run --figures user_files/runs.csv", "a file and not a directory"),
        ("run --out page.pdf", "must end in .html"),
        ("run --figure-format svg", "no effect without figures"),
        ("run --metrics loss/none", "no run has a metric"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_written(command, message, capsys):
    write_run("run", [1])
    Path("user_files").mkdir()
    for name in ("page.html", "runs.csv"):
        Path("user_files", name).write_text("user content")
    initial_contents = snapshot_directory(".")
    assert main(["report", *command.split()]) == 2
    assert message in capsys.readouterr().err and snapshot_directory(".") == initial_contents


@pytest.mark.slow
def test_command_reports_a_trained_run(capsys):
    run = plywise.train("a2c", "CartPole-v1", steps=128, eval_every=64, eval_episodes=2, out="run")
    shutil.rmtree("run/checkpoints")
    for _ in range(2):
        assert main(["report", "run", "--figures", "figures", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
    assert result["scores"][0]["iqm"] == run.history[-1]["eval/mean_return"]
    figure = Path("figures/CartPole-v1-eval-mean_return-steps.pdf").read_bytes()
    assert figure.startswith(b"%PDF") and b"/Type3" not in figure
    assert "Losses of a2c" in ParsedPage().text
