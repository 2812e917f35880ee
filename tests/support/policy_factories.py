"""Policies with random weights, and run directories that contain them, without training."""

import jax
import numpy as np
from gymnasium import spaces

import plywise
from plywise.config.run_config import RunConfig, format_config, serialise_options
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import flatten_to_arrays
from plywise.core.spec import Spec
from plywise.envs.factory import EnvFactory
from plywise.envs.registry import get_env_name
from plywise.inference.policy import describe_policy
from plywise.storage import atomic_files, schema
from plywise.storage.run_directory import RunDirectory

VECTOR_SPACE = spaces.Box(-2, 2, (3,))
NESTED_OBSERVATION_SPACE = spaces.Dict(
    arm=VECTOR_SPACE,
    eye=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    mode=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
)
NESTED_ACTION_SPACE = spaces.Dict(
    gear=spaces.Discrete(3, start=5),
    grid=spaces.MultiDiscrete([2, 4]),
    push=spaces.Box(0.1, 0.7, (2,), np.float64),
)
MULTI_AGENT_SPEC_FIELDS = {
    "observation_space": spaces.Tuple(
        [VECTOR_SPACE, spaces.Dict(action_mask=spaces.MultiBinary(3))]
    ),
    "action_space": spaces.Tuple([VECTOR_SPACE, spaces.Discrete(3)]),
    "agents": ("pilot", "gunner"),
}


def make_random_weights(agent, seed):
    """Samples positive counts and scales, and parameter vectors of either sign."""
    generator = np.random.default_rng(seed)

    def sample_leaf(path, x):
        name = jax.tree_util.keystr(path)
        is_signed = x.size > 20 and not any(word in name for word in ("statistics", "variance"))
        value = generator.normal(0, 0.4, x.shape) if is_signed else generator.uniform(1, 2, x.shape)
        return value.astype(x.dtype)

    shapes = jax.eval_shape(lambda: agent.init_policy(wrap_key(DUMMY_KEY)))
    return jax.tree.map_with_path(sample_leaf, shapes)


def make_random_policy(algorithm, observation_space, action_space, masked=(), **spec_fields):
    spec = Spec(observation_space=observation_space, action_space=action_space, **spec_fields)
    agent = algorithm.build(spec)
    return plywise.Policy(agent, spec, make_random_weights(agent, 0), masked=masked)


def save_policy(path, algorithm, spec, weights, **metadata):
    arrays = flatten_to_arrays("policy", weights)
    atomic_files.write_arrays(path, arrays, describe_policy(algorithm, spec) | metadata)


def write_policy_run(policy, path, policy_name="latest", version=7, masked=(), weights=None):
    directory = RunDirectory(path)
    atomic_files.write_json(directory.record_path, {"format": schema.FORMAT_VERSION})
    directory.config_path.write_text(
        format_config(serialise_options(policy.agent.options.to_dict()))
    )
    metadata = {"steps": 10 * version, "version": version, "masked": list(masked)}
    weights = policy.weights if weights is None else weights
    save_policy(
        directory.get_policy_path(policy_name),
        policy.agent.options,
        policy.spec,
        weights,
        **metadata,
    )
    return directory.path


def make_untrained_run(output_directory, algorithm, env, **options):
    config = RunConfig.from_options(algorithm, get_env_name(env), options, use_preset=False)
    restorable = config.algorithm.requirements.simulator_access != "none"
    with EnvFactory(env, config.run_options.env_kwargs, restorable=restorable) as env_factory:
        spec = env_factory.spec
    generator, directory = np.random.default_rng(0), RunDirectory(output_directory)

    def sample_leaf(path, template):
        is_weights = template.size > 16 and "statistics" not in jax.tree_util.keystr(path)
        values = (
            0.05 * generator.normal(size=template.shape) if is_weights else np.ones(template.shape)
        )
        return values.astype(template.dtype)

    shapes = jax.eval_shape(config.algorithm.build(spec).init_policy, jax.random.key(0))
    directory.record_invocation(spec, {}, config.env, config.to_toml(), 0)
    weights = jax.tree.map_with_path(sample_leaf, shapes)
    save_policy(
        directory.get_policy_path("latest"), config.algorithm, spec, weights, steps=0, masked=[]
    )
    return directory.path


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
