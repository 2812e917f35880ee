"""`plywise tune` with real training runs."""

import json
from pathlib import Path

import pytest

import plywise
from plywise.cli.main import main

pytest.importorskip("optuna")


def test_command_writes_a_usable_config_and_deletes_checkpoints(capsys):
    command = "tune a2c CartPole-v1 --out study --steps 128 --eval-episodes 1 --trials 2 --json"
    command = [*command.split(), "--confirm-seeds", "1", "--space", '{"value_weight": [0.5]}']
    assert main([*command, "--metric", "eval/elo"]) == 2
    assert "eval/mean_return" in capsys.readouterr().err.partition("one of")[2]
    assert main(command) == 0
    result = json.loads(capsys.readouterr().out)
    last_record = plywise.Run("study/trials/trial-001/seed-0").history[-1]
    assert result["trials"][1]["score"] == last_record["eval/mean_return"]
    assert not list(Path("study").rglob("checkpoints"))
    assert main(command) == 0 and json.loads(capsys.readouterr().out) == result
    run = plywise.train(config=result["config"])
    assert run.summary["steps"] == 128 and run.config | result["options"] == run.config
