"""MERLIN on a cue recall task."""

import pytest
from probe_envs import RecallEnv

import plywise
from plywise import UsageError

pytestmark = pytest.mark.slow


def test_merlin_recalls_a_cue():
    options = {"latent_size": 4, "memory_rows": 8, "memory_size": 16, "rollout_steps": 16}
    options |= {"sequence_length": 4, "env_kwargs": {"discrete": True}, "learning_rate": 5e-3}
    run = plywise.train("merlin", RecallEnv, steps=4096, **options)
    assert run.summary["eval_return"] == 1
    assert {"loss/decoding/action", "loss/decoding/observation"} < run.history[-1].keys()
    with pytest.raises(UsageError, match="did you mean 'action'"):
        plywise.train("merlin", RecallEnv, decoder_weights={"actoin": 1})
