"""Complete runs on recorded datasets and on tables."""

from pathlib import Path

import pytest

import plywise
from plywise.cli.main import main

pytestmark = pytest.mark.slow


def test_recordings_train_without_an_environment_or_option(monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari-root")
    sources = ["random.npz", "minari/left-v0"]
    plywise.record("random", "CartPole-v1", steps=100, out=sources[0])
    plywise.record(lambda _: 0, "CartPole-v1", steps=100, out=sources[1])
    flags = ["--updates", "4", "--hidden-sizes", "8", "--fqe-updates", "0", "--out", "run"]
    assert main(["train", "bc", "--data", sources[0], "--data", sources[1], *flags]) == 0
    assert main(["resume", "run", "--updates", "8"]) == 0
    assert plywise.Run("run").config["data"] == sources
    assert (
        main(["record", "run", "--env", "CartPole-v1", "--episodes", "1", "--out", "cloned.npz"])
        == 0
    )


def test_table_options_are_stored_for_resuming():
    pytest.importorskip("duckdb")
    rows = [f"{index // 5};{index},5;{index % 3};1" for index in range(50)]
    Path("plant.csv").write_text("\n".join(["Batch;Level;Valve;Yield", *rows]))
    command = (
        "train bc --data plant.csv --observation-columns level --action-columns valve "
        "--reward-column yield --episode-column batch --episode-end truncation --csv-decimal comma "
        "--num-actions 3 --updates 4 --hidden-sizes 8 --fqe-updates 0 --out run"
    )
    assert main(command.split()) == 0
    assert plywise.resume("run", updates=8).policy.act([3.5]) in range(3)
