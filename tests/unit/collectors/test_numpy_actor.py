"""The NumPy evaluation of an exploring `act`, against the compiled one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import PPO, extend
from plywise.collectors.base import StepCounters
from plywise.collectors.compiled_actor import CompiledActor
from plywise.collectors.host_collector import HostCollector
from plywise.collectors.numpy_actor import make_numpy_actor
from plywise.core.prng import derive_key, offset_key
from plywise.core.spec import Spec
from plywise.envs.factory import EnvFactory

NUM_ENVS, ROLLOUT_STEPS = 3, 8
BOX = spaces.Box(-1, 1, (2,))


def build_actor(observation_space, action_space, rollout_steps=ROLLOUT_STEPS, **options):
    spec = Spec(observation_space=observation_space, action_space=action_space)
    agent = PPO(hidden_sizes=(4,), **options).build(spec)
    act = CompiledActor(agent, spec, explore=True).act
    policy_shapes = jax.eval_shape(agent.init_policy, jax.random.key(0))
    observation = np.zeros((NUM_ENVS, spec.observations.width), spec.observations.dtype)
    mask = np.tile(spec.actions.all_legal_mask, (NUM_ENVS, 1))
    inputs = (None,), None, observation, mask
    return act, policy_shapes, inputs, make_numpy_actor(act, policy_shapes, inputs, rollout_steps)


@pytest.mark.parametrize("action_space", [BOX, spaces.Tuple([spaces.Discrete(3), BOX])])
def test_samples_match_the_compiled_actor_for_each_new_policy(action_space):
    act, policy_shapes, (carry, _, observation, mask), actor = build_actor(BOX, action_space)
    rng = np.random.default_rng(0)
    mask[0, :1] = False
    for seed in range(2):
        policy = jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), policy_shapes)
        keys = offset_key(derive_key(seed, 0), np.arange(ROLLOUT_STEPS))
        act_with_numpy = actor.begin_rollout(policy, keys)
        for step_index, key in enumerate(keys):
            inputs = carry, None, rng.standard_normal(observation.shape, np.float32), mask
            expected = act(policy, *inputs, key).packed
            np.testing.assert_allclose(act_with_numpy(step_index, *inputs).packed, expected, 1e-4)


def test_convolutions_and_short_rollouts_are_left_to_xla():
    assert build_actor(spaces.Box(0, 255, (36, 36, 3), np.uint8), BOX)[-1] is None
    assert build_actor(BOX, BOX, rollout_steps=1)[-1] is None


class AccumulatingAgent(extend.BaseAgent):
    """Adds `compute_increment(policy, key)` to its carry, which it also returns as extras."""

    def __init__(self, spec, carry_dtype, compute_increment):
        super().__init__(PPO(), spec)
        self._carry_dtype, self._compute_increment = carry_dtype, compute_increment

    schedule = init_policy = init_learner = learn = None

    def init_carry(self, num_envs):
        return jnp.zeros(num_envs, self._carry_dtype)

    def act(self, policy, carry, observation, action_mask, key, *, explore):
        carry += self._compute_increment(policy, key)
        return extend.Decision(jnp.zeros((len(observation), 1)), carry, extras=carry)


def sample_by_rejection(limit, key):
    """Returns `limit`, after a loop whose keys depend on it, as in `jax.random.gamma`."""
    sample, _ = jax.lax.while_loop(
        lambda carry: carry[0] < limit,
        lambda carry: (jax.random.uniform(carry[1]), jax.random.split(carry[1])[0]),
        (0.0, key),
    )
    return jnp.minimum(sample, limit)


@pytest.mark.parametrize(
    ("policy_dtype", "carry_dtype", "compute_increment"),
    [
        (np.int32, np.float32, lambda policy, _: policy),
        (np.float32, np.int32, lambda policy, _: policy),
        (np.float32, np.float32, sample_by_rejection),
    ],
    ids=["policy_becomes_float", "carry_becomes_float", "key_in_a_loop"],
)
def test_custom_agent_falls_back_to_xla(policy_dtype, carry_dtype, compute_increment):
    with EnvFactory("Pendulum-v1", {}) as env_factory:
        agent = AccumulatingAgent(env_factory.spec, carry_dtype, compute_increment)
        policy_shapes = jax.ShapeDtypeStruct((), policy_dtype)
        schedule = extend.Schedule(ROLLOUT_STEPS, 1.0)
        collector = HostCollector(env_factory, agent, schedule, 1, policy_shapes)
        collector.start_collection(0)
        trajectory = collector.collect_trajectory(np.float32(0.5), StepCounters(0, 0, 0))
    assert trajectory.extras.ravel().tolist() == [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4]
