"""Pins the stored names of the current format. Run this file to record those of a new format."""

import dataclasses
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import UsageError
from plywise.agents import registry
from plywise.agents.on_policy.merlin_networks import MerlinState
from plywise.core.agent import AgentState
from plywise.core.pytree import flatten_to_arrays
from plywise.core.spec import Spec
from plywise.replay.windows import ReplayRecord
from plywise.storage import atomic_files, schema
from plywise.tools.tuning.study_store import Trial
from plywise.training.monitoring.episode_statistics import EpisodeTracker
from plywise.training.run_state import Counters

NAMES_PATH = Path(__file__).with_name("stored_names.json")
FAILURE_MESSAGE = (
    "stored names or their order changed, so users' files would not open: increment "
    "schema.FORMAT_VERSION, add a migration to storage/migrations, then run test_schema.py"
)
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (16, 16, 3), np.uint8)
VARIANTS = {
    "ppo with images and curiosity": {"recurrent": True, "curiosity": True},
    "muzero with images": {"blocks": 1, "patterns": 2, "consistency_weight": 1.0},
    "pi-iw with images": {"batch_norm": True},
    "dqn with noisy layers": {"noisy": True},
    "masac with a value network": {"value_network": True},
}
SIZE_OPTIONS = "hidden_sizes", "model_hidden_sizes", "reward_hidden_sizes"
CASES = [*registry.ALGORITHMS, *VARIANTS]


def list_array_names(case):
    """Returns the names of an agent's state, carry and extras, in order, grouped by parent."""
    options_class = registry.resolve_algorithm_class(algorithm := case.split()[0])
    sizes = {name: [4] for name in options_class.get_names() if name in SIZE_OPTIONS}
    options = options_class(**sizes | VARIANTS.get(case, {}))
    is_discrete = algorithm in ("muzero", "alphazero", "pi-iw", "pi-hiw", "me-trpo", "dqn", "pqn")
    observation_space = IMAGE if "images" in case or algorithm == "pi-hiw" else VECTOR
    action_space, agents = spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (2,)), ()
    if options.requirements.environment_kind == "multi_agent":
        agents = "first", "second"
        observation_space, action_space = (spaces.Tuple([x, x]) for x in (VECTOR, action_space))
    spec = Spec(observation_space=observation_space, action_space=action_space, agents=agents)
    agent = options.build(spec)

    def init_trees():
        policy, carry = agent.init_policy(key := jax.random.key(0)), agent.init_carry(1)
        trees = {"agent": AgentState(policy, agent.init_learner(policy, key)), "carry": carry}
        if algorithm in ("ppo", "sac", "rpc", "dqn") or case == "muzero":
            observation = jnp.zeros((1, spec.observations.width), spec.observations.dtype)
            mask = jnp.ones((1, sum(spec.actions.sizes)), bool)
            trees["extras"] = agent.act(policy, carry, observation, mask, key, explore=True).extras
        return trees

    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init_trees))
    paths = (name[1:].rpartition("/") for name in flatten_to_arrays("", zeros))
    groups = itertools.groupby(paths, lambda path: path[0])
    return [f"{parent}: {' '.join(path[2] for path in group)}" for parent, group in groups]


def list_record_keys():
    """Returns the constants of the schema, and the stored or packed fields of other classes."""
    constants = {name: x for name, x in vars(schema).items() if name.isupper()}
    return json.loads(
        json.dumps(
            constants
            | {
                "CheckpointMetadata": list(schema.CheckpointMetadata.__annotations__),
                "MerlinState": MerlinState._fields,
                "ReplayRecord": ReplayRecord._fields,
                "Spec": list(Spec(observation_space=VECTOR, action_space=VECTOR).to_json()),
            }
        )
    )


@pytest.mark.parametrize("case", CASES)
def test_array_names_are_unchanged(case):
    assert list_array_names(case) == json.loads(NAMES_PATH.read_text())[case], FAILURE_MESSAGE


def test_record_keys_are_unchanged():
    assert list_record_keys() == json.loads(NAMES_PATH.read_text())["records"], FAILURE_MESSAGE


def test_schema_lists_every_stored_attribute():
    for keys, record_class in (schema.COUNTER_KEYS, Counters), (schema.TRIAL_KEYS, Trial):
        assert set(keys) == {field.name for field in dataclasses.fields(record_class)}, (
            FAILURE_MESSAGE
        )
    attributes = {name for name in vars(EpisodeTracker(1, 0)) if not name.startswith("_")}
    assert set(schema.EPISODE_ARRAYS) == attributes, FAILURE_MESSAGE


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"format": schema.FORMAT_VERSION + 1}, "upgrade plywise"),
        ({"format": 1, "revision": 1}, "only an unreleased version"),
    ],
)
def test_unknown_format_is_rejected_and_not_reported_as_corrupt(metadata, message):
    atomic_files.write_arrays(path := Path("a.safetensors"), {}, metadata)
    for read_file in (atomic_files.read_arrays, atomic_files.read_metadata):
        with pytest.raises(UsageError, match=message) as error:
            read_file(path)
        assert not isinstance(error.value, atomic_files.CorruptFileError)


if __name__ == "__main__":
    names = {"records": list_record_keys()} | {case: list_array_names(case) for case in CASES}
    NAMES_PATH.write_text(json.dumps(names, indent=1) + "\n")
