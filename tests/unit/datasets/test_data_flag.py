"""The command-line form of the `data` option."""

import pytest

import plywise
from plywise.cli.commands.train import run_train_command


@pytest.mark.parametrize(
    ("arguments", "expected_data"),
    [
        ("sac --data a.npz Pendulum-v1", ["a.npz"]),
        ("sac --data a.npz Pendulum-v1 --data b.csv", ["a.npz", "b.csv"]),
    ],
)
def test_data_flag_takes_one_value_and_may_be_repeated(arguments, expected_data, monkeypatch):
    def raise_options(**options):
        raise InterruptedError(options)

    monkeypatch.setattr(plywise, "train", raise_options)
    with pytest.raises(InterruptedError) as error:
        run_train_command(arguments.split())
    options = error.value.args[0]
    assert (options["data"], options["env"]) == (expected_data, "Pendulum-v1")
