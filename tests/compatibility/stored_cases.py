"""The runs in `format_1/`: their environments and the options that they were trained with.

The stored runs depend on these definitions. Add cases freely, but do not edit existing ones.
"""

import dataclasses
import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

import plywise
from plywise import extend

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EPISODE_LENGTH = 13


class CounterEnv(gymnasium.Env):
    """Terminates after `EPISODE_LENGTH` steps. Subclasses define the spaces and observations."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.sample_observation(), self.get_info()

    def step(self, action):
        reward = float(action == self.step_index % 3)
        self.step_index += 1
        terminated = self.step_index == EPISODE_LENGTH
        return self.sample_observation(), reward, terminated, False, self.get_info()

    def get_info(self):
        return {}


class ImageEnv(CounterEnv):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (1,))

    def sample_observation(self):
        return self.np_random.integers(0, 256, (16, 16, 3), np.uint8)

    def step(self, action):
        return super().step(int(action[0] > 0))


class FloatTableEnv(CounterEnv):
    """Its columns differ in scale, so the choice of normaliser changes the actions."""

    observation_space = spaces.Box(-100, 100, (32, 32))
    action_space = spaces.Box(-1, 1, (1,))

    def sample_observation(self):
        return (self.np_random.integers(-3, 4, (32, 32)) * np.arange(1, 33)).astype(np.float32)

    def step(self, action):
        return super().step(int(action[0] > 0))


class MaskedEnv(CounterEnv):
    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(4)

    def sample_observation(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def get_info(self):
        return {"action_mask": np.arange(4) != self.step_index % 4}


class RandomWalk(plywise.JaxEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    time_limit = EPISODE_LENGTH

    def reset(self, key):
        position = jax.random.normal(key, (2,))
        return position, position

    def step(self, position, action, key):
        position = position + action[0] + 0.1 * jax.random.normal(key, (2,))
        return position, position, -jnp.abs(position).sum(), False


def apply_encoder(weights, observation):
    return jnp.tanh(observation @ weights["towers"] + weights["seen"])


def make_encoder(key, example):
    weights = {"towers": jax.random.normal(key, (example.size, 4)), "seen": jnp.zeros(4)}
    return jax.tree_util.Partial(apply_encoder, weights)


class Normaliser(NamedTuple):
    """Its name and its fields resemble those of plywise's own state, in both formats."""

    seen: jax.Array
    mean: jax.Array
    variance: jax.Array
    last_value: jax.Array
    sample_count: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforce(extend.LearningOptions):
    def build(self, spec):
        return ReinforceAgent(self, spec)


class ReinforceAgent(extend.BaseAgent):
    def schedule(self, num_envs):
        return extend.Schedule(8, updates_per_step=1 / (8 * num_envs))

    def init_policy(self, key):
        towers = {"weight": jax.random.normal(key, (4, 2)), "bias": jnp.zeros((1, 2))}
        return {"towers": towers, "numbers": Normaliser(*jnp.arange(1.0, 6.0))}

    def init_learner(self, policy, key):
        return self.options.make_optimizer().init(policy["towers"])

    def act(self, policy, carry, observation, action_mask, key, *, explore):
        logits = observation @ policy["towers"]["weight"] + policy["towers"]["bias"]
        action = jax.random.categorical(key, logits) if explore else logits.argmax(-1)
        return extend.Decision(action, carry, extras=None)

    def learn(self, state, batch, key):
        def compute_loss(towers):
            logits = batch.observation @ towers["weight"] + towers["bias"][None]
            return -jnp.take_along_axis(
                jax.nn.log_softmax(logits), batch.action[..., None], -1
            ).mean()

        towers = state.policy["towers"]
        loss, gradient = jax.value_and_grad(compute_loss)(towers)
        step = self.options.make_optimizer().step(towers, gradient, state.learner)
        state = extend.AgentState(state.policy | {"towers": step.parameters}, step.state)
        return extend.Learned(state, {"loss/total": loss})


class Case(NamedTuple):
    algorithm: str | type
    env: str | Callable[[], Any]
    options: dict[str, Any]
    required_module: str | None = None
    """The optional dependency that the environment needs."""
    stop_step: int = 64
    """The run received SIGTERM at this step, unless `options["steps"]` ended it."""


RUN = {
    "num_envs": 2,
    "eval_every": 48,
    "eval_episodes": 2,
    "log_every": 16,
    "hidden_sizes": [8],
}
SHORT = {"env_kwargs": {"max_episode_steps": EPISODE_LENGTH}}
ON_POLICY = RUN | {"rollout_steps": 8, "batch_size": 16}
REPLAY = RUN | {"batch_size": 8, "replay_size": 128, "warmup_steps": 24}
MODEL = {"members": 2, "model_hidden_sizes": [8], "reward_hidden_sizes": [8], "model_epochs": 3}
MODEL_BASED = REPLAY | MODEL | {"model_every": 16}
MBPO = MODEL_BASED | {"rollouts": 4, "imagined_size": 64}
ENSEMBLE = MODEL_BASED | {"rollouts": 4, "horizon": 4, "policy_every": 16}
PETS = {
    name: value for name, value in MODEL_BASED.items() if name not in ("hidden_sizes", "batch_size")
} | {"horizon": 4}
SEARCH = REPLAY | {"simulations": 4, "latent_size": 8}
PLANNER = {"warmup_steps": 96, "eval_every": 192, "log_every": 64, "updates_per_step": 0.1}
GAME = {"eval_rollouts": 2, "updates_per_step": 0.25}
WIDTH = REPLAY | PLANNER | {"simulations": 4}
TEAM = REPLAY | {"rollout_steps": 4, "updates_per_step": 0.25}
MPE = "pettingzoo/mpe2.simple_speaker_listener_v4"
DISCRETE_MPE = TEAM | {"env_kwargs": {"max_cycles": EPISODE_LENGTH}}
CONTINUOUS_MPE = TEAM | {"env_kwargs": {"max_cycles": EPISODE_LENGTH, "continuous_actions": True}}
RECURRENT = {"recurrent": True, "memory_size": 4, "sequence_length": 4}
CURIOSITY = {"curiosity": True, "curiosity_hidden_sizes": [8]}
MERLIN = {"memory_size": 4, "sequence_length": 4, "latent_size": 4, "memory_rows": 4}
SIMULATOR = {"simulator": True}

CASES = {
    "ppo": Case("ppo", "CartPole-v1", ON_POLICY | SHORT),
    "a2c": Case("a2c", "Pendulum-v1", RUN | SHORT | {"steps": 64}),
    "trpo": Case("trpo", "Pendulum-v1", ON_POLICY | SHORT),
    "merlin": Case("merlin", "Pendulum-v1", ON_POLICY | SHORT | MERLIN),
    "ddpg": Case("ddpg", "Pendulum-v1", REPLAY | SHORT),
    "td3": Case("td3", "Pendulum-v1", REPLAY | SHORT | {"steps": 64}),
    "sac": Case("sac", "Pendulum-v1", REPLAY | SHORT),
    "rpc": Case("rpc", "Pendulum-v1", REPLAY | SHORT),
    "pets": Case("pets", "Pendulum-v1", PETS | SHORT),
    "mbpo": Case("mbpo", "Pendulum-v1", MBPO | SHORT),
    "me-ppo": Case("me-ppo", "Pendulum-v1", ENSEMBLE | SHORT),
    "me-trpo": Case("me-trpo", "CartPole-v1", ENSEMBLE | SHORT),
    "muzero": Case("muzero", "CartPole-v1", SEARCH | SHORT),
    "alphazero": Case("alphazero", "pgx/tic_tac_toe", SEARCH | GAME | PLANNER, stop_step=256),
    "pi-iw": Case("pi-iw", "CartPole-v1", WIDTH | SHORT, stop_step=256),
    "pi-hiw": Case(
        "pi-hiw",
        "maze/corridor",
        WIDTH | {"num_envs": 1, "replay_size": 24, "env_kwargs": {"max_steps": 7}},
        stop_step=256,
    ),
    "maddpg": Case("maddpg", MPE, DISCRETE_MPE, "mpe2"),
    "matd3": Case("matd3", MPE, CONTINUOUS_MPE, "mpe2"),
    "masac": Case("masac", MPE, CONTINUOUS_MPE, "mpe2"),
    "mad3pg": Case("mad3pg", MPE, CONTINUOUS_MPE, "mpe2"),
    "recurrent": Case("ppo", "Pendulum-v1", ON_POLICY | SHORT | RECURRENT),
    "image": Case("ppo", ImageEnv, ON_POLICY),
    # Commit d249036 builds a large image encoder for it. SGD has no state to triple the checkpoint.
    "float-table": Case(
        "ppo", FloatTableEnv, ON_POLICY | SIMULATOR | {"optimizer": "sgd", "eval_every": 64}
    ),
    "curiosity": Case("ppo", "Pendulum-v1", ON_POLICY | SHORT | CURIOSITY),
    "masked-mbpo": Case("mbpo", MaskedEnv, MBPO | SIMULATOR),
    "board-game": Case("muzero", "pgx/tic_tac_toe", SEARCH | GAME),
    "gymnax": Case("ppo", "gymnax/CartPole-v1", ON_POLICY, "gymnax"),
    "jaxmarl": Case("maddpg", "jaxmarl/MPE_simple_speaker_listener_v4", TEAM, "jaxmarl"),
    "jax-env": Case("sac", RandomWalk, REPLAY),
    "cluster": Case("sac", "Pendulum-v1", REPLAY | SHORT | {"workers": 1}),
}

ADAMW = {"optimizer": optax.chain(optax.clip(1.0), optax.adamw(0.01))}
CUSTOM_CASES = {
    "custom-optimizer": Case("sac", "Pendulum-v1", REPLAY | SHORT | ADAMW),
    "custom-network": Case(
        "ppo", "Pendulum-v1", ON_POLICY | SHORT | ADAMW | {"network": make_encoder}
    ),
    "custom-algorithm": Case(
        Reinforce,
        "CartPole-v1",
        SHORT | ADAMW | {"num_envs": 2, "eval_every": 48, "eval_episodes": 2, "log_every": 16},
    ),
}
"""Runs that need their custom code to load or resume."""


def get_custom_code(case, *, for_training=False):
    """Returns the keyword arguments that `plywise.load` or `plywise.resume` needs for `case`."""
    names = ("network", "optimizer") if for_training else ("network",)
    code = {name: x for name, x in case.options.items() if name in names and not isinstance(x, str)}
    return code if isinstance(case.algorithm, str) else code | {"algorithm": case.algorithm}


EXPORTED_CASE = "recurrent"
STUDY = (
    ON_POLICY
    | SHORT
    | {
        "steps": 32,
        "eval_every": 16,
        "confirm_seeds": 0,
        "space": {"entropy_weight": {"low": 0.0, "high": 0.1}},
    }
)
"""The options of `plywise.tune("ppo", "CartPole-v1")`, except for `trials` and `out`."""


def select_actions(policy, observations, action_masks):
    """Returns the actions of `policy` for one episode, as JSON values."""
    policy.reset()
    pairs = zip(observations, action_masks, strict=True)
    return convert_to_json([policy.act(observation, mask) for observation, mask in pairs])


def convert_to_json(tree):
    return json.loads(json.dumps(tree, default=lambda array: np.asarray(array).tolist()))


def read_expected(name):
    """Returns the inputs and outputs that were recorded with the fixture `name`."""
    return json.loads(gzip.decompress((FIXTURE_DIRECTORY / f"{name}.json.gz").read_bytes()))
