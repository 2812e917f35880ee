"""Small environments with known optimal values, and options that learn them in seconds."""

import os
import signal
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium import spaces
from pgx._src.struct import dataclass

SMALL_MUZERO = {
    "hidden_sizes": (32,),
    "latent_size": 8,
    "simulations": 4,
    "unroll_steps": 2,
    "td_steps": 3,
    "reanalyse": 0,
    "consistency_weight": 0,
    "batch_size": 32,
    "replay_size": 400,
    "warmup_steps": 20,
    "num_envs": 2,
    "eval_episodes": 2,
    "log_every": 20,
}
"""Options for a short MuZero run."""
MUZERO_ONLY_OPTIONS = (
    "latent_size",
    "simulations",
    "unroll_steps",
    "td_steps",
    "reanalyse",
    "consistency_weight",
)
SMALL_SAC = {name: x for name, x in SMALL_MUZERO.items() if name not in MUZERO_ONLY_OPTIONS}
"""For algorithm-independent tests: SAC traces in a third of MuZero's time."""
SMALL_ON_POLICY = {
    "hidden_sizes": (8,),
    "num_envs": 2,
    "rollout_steps": 4,
    "steps": 24,
    "eval_episodes": 2,
}
SMALL_PI_IW = {
    "hidden_sizes": [16],
    "simulations": 8,
    "num_envs": 2,
    "warmup_steps": 50,
    "batch_size": 4,
    "replay_size": 60,
    "updates_per_step": 0.05,
    "eval_episodes": 1,
    "log_every": 100,
}


def make_cli_flags(options):
    pairs = [("--" + name.replace("_", "-"), np.ravel(x)) for name, x in options.items()]
    return [argument for flag, values in pairs for argument in (flag, *map(str, values))]


class CounterEnv(gymnasium.Env):
    """Observes its step count, in one array that it overwrites. Each step returns `reward`.

    At step `fault_step`, counted over all episodes, it injects the fault named by `fault`.
    """

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=8, end_type="truncated", reward=1.0, fault=None, fault_step=0):
        self.length, self.end_type, self.reward = length, end_type, reward
        self.fault, self.fault_step = fault, fault_step
        self.count, self.total_step_count, self.reset_count = np.zeros(1), 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:], self.reset_count = 0, self.reset_count + 1
        return self.count, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        self.total_step_count += 1
        done = self.count[0] >= self.length
        terminated, truncated = (
            done and self.end_type != "truncated",
            done and self.end_type != "terminated",
        )
        fault = self.fault if self.total_step_count == self.fault_step else None
        if fault in ("SIGINT", "SIGTERM", "SIGKILL"):
            os.kill(os.getpid(), getattr(signal, fault))
        observation = {"observation": [np.nan], "shape": [0, 0]}.get(fault, self.count)
        return observation, np.inf if fault == "reward" else self.reward, terminated, truncated, {}


class ConstantEnv(CounterEnv):
    """Constant observation and reward, so the value depends only on `end_type`."""

    def step(self, action):
        return np.zeros(1), *super().step(action)[1:]


class DelayedRewardEnv(gymnasium.Env):
    """Observes a cue. The action equal to the cue earns `reward`, delayed by one step."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        phase=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]),
        cue=spaces.Discrete(3, start=-1),
    )

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.is_correct = int(self.np_random.integers(-1, 2)), None
        return {"cue": self.cue, "phase": (0, [0])}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        done = self.is_correct is not None
        self.is_correct = self.is_correct if done else action == self.cue
        observation = {"phase": (1, [int(self.is_correct)]), "cue": self.cue}
        return observation, self.reward * (done and self.is_correct), done, False, {}


class RandomWalkEnv(gymnasium.Env):
    """A noisy walk with a varying action mask. Episodes are reproducible only if `seeded`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(3)

    def __init__(self, seeded=True):
        self.seeded, self.total_step_count, self.seeds = seeded, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.seeds.append(seed)
        self.position, self.time = self.np_random.normal(), 0
        return self._make_observation()

    def _make_observation(self):
        self.mask = np.int8([1, self.time % 2, self.time % 3 == 0])
        return np.float32([self.position, self.time]), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        self.position += action - 0.5 + 0.1 * self.np_random.normal()
        self.time, self.total_step_count = self.time + 1, self.total_step_count + 1
        observation, info = self._make_observation()
        return observation, -abs(self.position), abs(self.position) > 9, self.time == 7, info


@dataclass
class NimState(pgx.State):
    current_player: Any
    observation: Any
    rewards: Any
    terminated: Any
    truncated: Any
    legal_action_mask: Any
    _step_count: Any
    pile: Any

    @property
    def env_id(self):
        return "pile"


class PgxNim(pgx.Env):
    """Players remove 1 or 2 stones; removing the last wins. A multiple of 3 is a losing state."""

    id, version, num_players = "pile", "v0", 2

    def __init__(self, stones=5, extra_turn_after_two=False, loser_reward=-1.0):
        self.stones, self.extra_turn_after_two, self.loser_reward = (
            stones,
            extra_turn_after_two,
            loser_reward,
        )

    def _init(self, key):
        false_flag, player = jnp.bool_(False), jnp.int32(jax.random.bernoulli(key))
        mask, stone_count = jnp.ones(2, bool), jnp.int32(self.stones)
        return NimState(
            player, None, jnp.zeros(2), false_flag, false_flag, mask, jnp.int32(0), stone_count
        )

    def _step(self, state, action, key):
        stone_count, player = state.pile - action - 1, state.current_player
        return state.replace(
            pile=stone_count,
            current_player=jnp.where(self.extra_turn_after_two & (action == 1), player, 1 - player),
            rewards=(stone_count == 0) * jnp.where(jnp.arange(2) == player, 1.0, self.loser_reward),
            terminated=stone_count == 0,
            legal_action_mask=jnp.arange(2) < stone_count,
        )

    def _observe(self, state, player_id):
        return jnp.arange(self.stones + 1) == state.pile


class MatchingPennies(PgxNim):
    """The second player wins by matching the first player's move, which it does not observe."""

    def _step(self, state, action, key):
        done = state._step_count == 2
        match_reward = jnp.where(state.pile == action, 1.0, -1.0)
        rewards = done * jnp.where(
            jnp.arange(2) == state.current_player, match_reward, -match_reward
        )
        return state.replace(
            pile=action, current_player=1 - state.current_player, rewards=rewards, terminated=done
        )

    def _observe(self, state, player_id):
        return state._step_count[None]


class EpisodeEndEnv(gymnasium.Env):
    """Each episode is one of three tasks, observed as a one-hot. Rewards are at most `reward`.

    Task 0 is truncated after 8 steps. Task 1 is both terminated and truncated after 1 step. Task 2
    is 1 step that returns the full reward only for action 8 (the last action, if `discrete`).
    """

    observation_space = spaces.Box(0, 1, (3,), np.float64)

    def __init__(self, discrete=False, reward=1.0):
        self.reward = reward
        box = spaces.Box(2, 10, (1,), np.float64)
        self.action_space = spaces.Discrete(3, start=6) if discrete else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.time = self.np_random.choice(3, p=[0.1, 0.2, 0.7]), 0
        return np.eye(3)[self.task], {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        reward = self.reward * (1 - (self.task == 2) * np.abs(np.sum(action) - 8) / 2)
        return np.eye(3)[self.task], reward, self.task > 0, self.task == 1 or self.time == 8, {}


class RecallEnv(gymnasium.Env):
    """Observes a sign at reset only. An action of that sign is rewarded three steps later."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, discrete=False):
        self.discrete = discrete
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.time += 1
        done, signed_action = self.time == 4, 2 * action - 1 if self.discrete else action[0]
        return (
            np.float32([0, self.time / 4]),
            done * float(signed_action * self.sign),
            done,
            False,
            {},
        )


class ImageSideEnv(gymnasium.Env):
    """An image with a bright square on the left or right. The action for that side is rewarded."""

    action_space = spaces.Discrete(2)

    def __init__(self, size=64, channels_first=False):
        self.size, self.channels_first = size, channels_first
        self.observation_space = spaces.Box(0, 255, self.make_image(0).shape, np.uint8)

    def make_image(self, is_right):
        image = np.full((self.size, self.size, 3), 40, np.uint8)
        image[:5, slice(-5, None) if is_right else slice(5), 1] = 255
        return image.transpose(2, 0, 1) if self.channels_first else image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_right = self.np_random.integers(2)
        return self.make_image(self.is_right), {}

    def step(self, action):
        return self.make_image(0), float(action == self.is_right), True, False, {}


class NestedSpacesEnv(gymnasium.Env):
    """Nested observations, and nested actions of `action_type`, with a varying action mask.

    The reward is maximal when each discrete component takes its highest legal value and each
    continuous component is 4.
    """

    GRID = spaces.MultiDiscrete([[2, 3], [4, 5]])
    observation_space = DelayedRewardEnv.observation_space

    def __init__(self, action_type="mixed"):
        boxes = {
            "z": spaces.Box(2, 10, (2,), np.float64),
            "t": spaces.Tuple([spaces.Box(0, 5, ())]),
        }
        discrete = {"grid": self.GRID, "a": spaces.Discrete(3, start=-1)}
        subspaces = {"mixed": boxes | discrete, "boxes": boxes, "discrete": discrete}[action_type]
        self.action_space = spaces.Dict(**subspaces)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._make_observation()

    def _make_observation(self):
        self.cue = int(self.np_random.integers(-1, 2))
        mask = {"a": np.arange(-1, 2) <= self.cue, "grid": [1] * 13 + [0]}
        info = {"action_mask": mask} if "a" in self.action_space.spaces else {}
        return {"phase": (self.time % 2, [0]), "cue": self.cue}, info | {"time": self.time}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.time = 0.0, self.time + 1
        if "a" in action:
            assert action["a"] <= self.cue and action["grid"][1, 1] < 4
            reward -= self.cue - action["a"] + ([[1, 2], [3, 3]] - action["grid"]).mean()
        if "z" in action:
            reward -= np.abs(np.append(action["z"], action["t"]) - 4).mean()
        observation, info = self._make_observation()
        return observation, reward, False, self.time == 5, info
