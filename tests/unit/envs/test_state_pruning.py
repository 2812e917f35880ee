"""Removal of the state leaves that no later time step depends on."""

import jax.numpy as jnp

from plywise.envs.adapters.state_pruning import StatePruner


def test_only_kept_leaves_and_direct_or_indirect_inputs_of_the_output_remain():
    def step(state, action):
        next_state = {
            "acceleration": action,
            "distance": state["distance"] + state["velocity"],
            "energy": state["velocity"] ** 2,
            "pose": state["position"],
            "position": state["position"] + state["velocity"],
            "velocity": state["velocity"] + state["acceleration"],
        }
        return next_state, state["position"]

    names = "acceleration", "distance", "energy", "pose", "position", "velocity"
    state = {name: jnp.float32(index + 1) for index, name in enumerate(names)}
    pruner = StatePruner(step, state, 0.0, is_kept=lambda path: path[0].key == "pose")
    pruned_state = pruner.prune_state(state)
    assert [name for name in names if pruned_state[name] is None] == ["distance", "energy"]
    assert list(pruner.restore_state(pruned_state).values()) == [1, 0, 0, 4, 5, 6]
