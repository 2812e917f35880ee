"""Agents whose format 1 array names and shapes are in `format_1/structures.json.gz`.

They cover options that no stored run has, and need no training. Do not edit existing cases.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from gymnasium import spaces
from stored_cases import CURIOSITY, FIXTURE_DIRECTORY, MODEL, RECURRENT, make_encoder

import plywise
from plywise import extend


class ProbeState(NamedTuple):
    probe: Any


PROBE = {"optimizer": optax.GradientTransformation(ProbeState, None)}
"""An optimiser whose state is the parameter pytree that it receives."""
DEEP = PROBE | {"hidden_sizes": [4] * 11}
"""More than ten layers, whose indices do not sort like strings."""
SMALL = PROBE | {"hidden_sizes": [4]}

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (16, 16, 3), np.uint8)
MIXED = spaces.Dict(
    {"weight": IMAGE, "bias": IMAGE, "10": VECTOR, "9": spaces.Dict({"value": IMAGE, "a": VECTOR})}
)
DISCRETE, CONTINUOUS = spaces.Discrete(3), spaces.Box(-1, 1, (2,))


class StructureCase(NamedTuple):
    class_name: str
    options: dict[str, Any]
    spaces: tuple[spaces.Space, spaces.Space] | str
    """The observation and action spaces, or the name of a stored run that has them."""
    has_extras: bool = False


STRUCTURE_CASES = {
    "ppo": StructureCase("PPO", DEEP | RECURRENT | CURIOSITY, (MIXED, CONTINUOUS), True),
    "ppo-network": StructureCase(
        "PPO", SMALL | RECURRENT | {"network": make_encoder}, (VECTOR, DISCRETE)
    ),
    "ppo-wide": StructureCase("PPO", PROBE | {"hidden_sizes": [512]}, (VECTOR, DISCRETE)),
    "trpo": StructureCase("TRPO", SMALL | RECURRENT, (VECTOR, CONTINUOUS), True),
    "merlin": StructureCase("MERLIN", SMALL | {"memory_rows": 4}, (MIXED, CONTINUOUS), True),
    "ddpg": StructureCase("DDPG", SMALL | RECURRENT | CURIOSITY, (IMAGE, CONTINUOUS), True),
    "sac": StructureCase("SAC", DEEP, (VECTOR, DISCRETE)),
    "rpc": StructureCase("RPC", SMALL | CURIOSITY, (VECTOR, CONTINUOUS), True),
    "mbpo": StructureCase("MBPO", SMALL | MODEL | {"learner": "td3"}, (VECTOR, CONTINUOUS)),
    "muzero": StructureCase(
        "MuZero",
        SMALL
        | {
            "simulations": 2,
            "blocks": 2,
            "patterns": 2,
            "consistency_weight": 1.0,
            "observation_weight": 1.0,
        },
        (MIXED, DISCRETE),
        True,
    ),
    "alphazero": StructureCase("AlphaZero", SMALL | {"blocks": 1}, "alphazero"),
    "pi-iw": StructureCase("PiIW", DEEP | {"batch_norm": True}, (MIXED, DISCRETE)),
    "masac": StructureCase("MASAC", SMALL | {"value_network": True}, "masac"),
    "mad3pg": StructureCase("MAD3PG", SMALL | {"collect_with_targets": True}, "mad3pg"),
}


def make_templates(case, stored_options, wrap_curiosity=None):
    """Returns the options, the spec, and the shapes of the state, the carry and any extras."""
    if isinstance(case.spaces, str):
        spec = plywise.load(FIXTURE_DIRECTORY / case.spaces).spec
    else:
        spec = extend.Spec(observation_space=case.spaces[0], action_space=case.spaces[1])
    options_class = getattr(plywise, case.class_name)
    previous_defaults = getattr(options_class, "get_previous_defaults", dict)()
    agent = options_class(**previous_defaults | stored_options | case.options).build(spec)
    if wrap_curiosity and case.options.get("curiosity"):
        agent = wrap_curiosity(agent, agent.options, spec)

    def init_trees(key):
        policy, carry = agent.init_policy(key), agent.init_carry(2)
        trees = {
            "agent": extend.AgentState(policy, agent.init_learner(policy, key)),
            "carry": carry,
        }
        if case.has_extras:
            observation = jax.numpy.zeros((2, spec.observations.width), spec.observations.dtype)
            mask = jax.numpy.ones((2, sum(spec.actions.sizes)), bool)
            trees["extras"] = agent.act(policy, carry, observation, mask, key, explore=True).extras
        return trees

    return agent.options, spec, jax.eval_shape(lambda: init_trees(jax.random.key(0)))
