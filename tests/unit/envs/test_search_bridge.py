"""Stepping a host simulator from a compiled search."""

import jax
import numpy as np
import pytest
from probe_envs import CounterEnv

from plywise.core.agent import SimulatorContext
from plywise.envs.factory import EnvFactory
from plywise.search import Root, gumbel
from plywise.search.uct_search import SimulatorNodeState, make_simulator_step


@pytest.mark.parametrize(("end_type", "expected"), [("terminated", 1), ("truncated", 1 + 0.5 * 10)])
def test_search_bootstraps_at_truncation_but_not_at_termination(end_type, expected):
    with EnvFactory(CounterEnv, {"length": 1, "end_type": end_type}, restorable=True) as envs:
        bridge, logits = envs.search_bridge, np.zeros((1, 2), np.float32)

        def run_search(inputs):
            context = SimulatorContext(*inputs, bridge.step)
            step = make_simulator_step(context, lambda *_: (logits, np.float32([10])), 0.5)
            root = Root(logits, np.float32([0]), SimulatorNodeState.from_context(context))
            return gumbel(root, step, key=jax.random.key(0), simulations=8)

        root_states = [bridge.simulator.start_episode(0)[0]]
        result = bridge.run_search(
            jax.jit(run_search), root_states, np.int32([0]), np.ones(1, bool)
        )
    assert result.action_values.tolist() == [[expected, expected]]
