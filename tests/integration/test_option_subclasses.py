"""Subclasses of the built-in algorithms."""

import subprocess
import sys

import pytest

import plywise

SERIALISE_SCRIPT = """
import dataclasses, sys, cloudpickle, plywise

@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomPPO(plywise.PPO):
    extra: int = 3

sys.stdout.buffer.write(cloudpickle.dumps(CustomPPO(epochs=2)))
"""
DESERIALISE_SCRIPT = """
import dataclasses, pickle, sys

options = dataclasses.replace(pickle.load(sys.stdin.buffer), extra=4)
print(options.epochs, options.extra)
"""


def test_subclass_defined_in_a_script_is_usable_in_another_process():
    pickled_options = subprocess.check_output([sys.executable, "-c", SERIALISE_SCRIPT])
    output = subprocess.check_output(
        [sys.executable, "-c", DESERIALISE_SCRIPT], input=pickled_options
    )
    assert output.split() == [b"2", b"4"]


def test_curiosity_is_rejected_if_build_does_not_apply_it():
    class WithoutCuriosity(plywise.PPO):
        def build(self, spec):
            return super().build(spec).inner

    with pytest.raises(plywise.UsageError, match="curiosity has no effect"):
        plywise.train(WithoutCuriosity, "CartPole-v1", curiosity=True, steps=8)
