"""Small PettingZoo parallel environments with known optimal values."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

DUMMY_SPACE = spaces.Box(0, 1, (1,))


class BaseParallelEnv(ParallelEnv):
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return DUMMY_SPACE

    def action_space(self, agent):
        return spaces.Discrete(2)

    def broadcast_value(self, value):
        return dict.fromkeys(self.agents, value)


class SignallingEnv(BaseParallelEnv):
    """A two-step communication task with a shared reward.

    `teller` observes a bit and signals it. In the next step `chooser` must reproduce the signalled
    bit in its own action space, and `pointer` must match a target that only it observes.
    """

    possible_agents = ("teller", "chooser", "pointer")

    def observation_space(self, agent):
        agent_spaces = {
            "teller": spaces.Discrete(2, start=5),
            "chooser": spaces.Dict(heard=spaces.Discrete(3)),
        }
        return agent_spaces.get(agent, spaces.Box(-1, 1, (1,), np.float64))

    def action_space(self, agent):
        agent_spaces = {
            "teller": spaces.Discrete(2, start=-1),
            "chooser": spaces.MultiDiscrete([2, 3]),
        }
        return agent_spaces.get(agent, spaces.Box(2, 10, (1,)))

    def _make_observation(self, message):
        return {
            "teller": 5 + self.bit,
            "chooser": {"heard": message},
            "pointer": np.array([self.target]),
        }

    def reset(self, seed=None, options=None):
        generator, self.agents, self.has_signalled = (
            np.random.default_rng(seed),
            list(self.possible_agents),
            False,
        )
        self.bit, self.target = int(generator.integers(2)), generator.uniform(-1, 1)
        return self._make_observation(2), self.broadcast_value({})

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        correct_count = int(actions["chooser"][0] == self.bit) + (actions["chooser"][1] == 2)
        reward = self.has_signalled * (
            correct_count - abs(actions["pointer"][0] - 6 - 2 * self.target) / 4
        )
        result = (
            self._make_observation(actions["teller"] + 1),
            *map(self.broadcast_value, (reward, self.has_signalled, False, {})),
        )
        self.agents, self.has_signalled = [] if self.has_signalled else self.agents, True
        return result


class DynamicAgentsEnv(BaseParallelEnv):
    """Agents join and leave during the episode. The reward is 1 per step.

    `early` is terminated at step 2 with a final reward of 5, `cut` is truncated at step 3, `late`
    acts in steps 4 and 5, and `stays` is truncated with the episode at step 6.
    """

    possible_agents = ("stays", "early", "cut", "late")
    FINAL_STEPS = {"stays": 6, "early": 2, "cut": 3, "late": 5}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.observation = (
            ["stays", "early", "cut"],
            0,
            np.zeros(1, np.float32),
        )
        return self.broadcast_value(self.observation) | {"common": 0}, self.broadcast_value({})

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        self.observation += 1
        rewards = {
            agent: 5.0 if (agent, self.time) == ("early", 2) else 1.0 for agent in self.agents
        }
        self.agents += ["late"] * (self.time == 3)
        done = {agent: self.time == self.FINAL_STEPS[agent] for agent in self.agents}
        terminated = {agent: x and agent in ("early", "late") for agent, x in done.items()}
        truncated = {agent: x and not terminated[agent] for agent, x in done.items()}
        result = (
            self.broadcast_value(self.observation),
            rewards,
            terminated,
            truncated,
            self.broadcast_value({"time": self.time}),
        )
        self.agents = [agent for agent in self.agents if not done[agent]]
        return result


class ConstantParallelEnv(BaseParallelEnv):
    """Returns `rewards` and a constant observation at every step, for at most 3 steps."""

    possible_agents = ("agent_0", "agent_1")

    def __init__(self, end_type="truncated", rewards=(1.0, 3.0), fault=None):
        self.end_type, self.rewards, self.fault = end_type, rewards, fault

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.broadcast_value(np.zeros(1)), self.broadcast_value({})

    def step(self, actions):
        self.time += 1
        done = self.time == 3 or self.end_type == "terminated"
        done_flags = (
            self.broadcast_value(done and self.end_type == flag_name)
            for flag_name in ("terminated", "truncated")
        )
        observations, infos = self.broadcast_value(np.zeros(1)), self.broadcast_value({})
        rewards = dict(zip(self.agents, self.rewards, strict=True))
        match self.fault:
            case "shape":
                observations["agent_1"] = np.zeros(2)
            case "nan":
                observations["agent_1"] = np.full(1, np.nan)
            case "unseen":
                del observations["agent_1"]
            case "unpaid":
                del rewards["agent_1"]
            case "stale":
                return (
                    observations,
                    rewards,
                    {"agent_0": self.time == 1},
                    self.broadcast_value(done),
                    infos,
                )
            case "masked":
                infos["agent_1"] = {"action_mask": [0, 0]}
        result = observations, rewards, *done_flags, infos
        self.agents = (
            [] if done else self.agents + ["unknown_agent"] * (self.fault == "unknown_agent")
        )
        return result


class MaskedActionsEnv(BaseParallelEnv):
    """The reward increases with the action; the highest action is masked with probability 0.5."""

    possible_agents = ("in_info", "in_view")

    def observation_space(self, agent):
        return DUMMY_SPACE if agent == "in_info" else spaces.Dict(action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _make_observation(self):
        self.mask = np.array([1, 1, self.generator.integers(2)], np.int8)
        observations = {"in_info": np.zeros(1), "in_view": {"action_mask": self.mask}}
        return observations, {"in_info": {"action_mask": self.mask}, "in_view": {}}

    def reset(self, seed=None, options=None):
        self.agents, self.generator = list(self.possible_agents), np.random.default_rng(seed)
        return self._make_observation()

    def step(self, actions):
        assert all(self.mask[action] for action in actions.values())
        (observations, infos), reward = self._make_observation(), float(sum(actions.values()))
        result = (
            observations,
            self.broadcast_value(reward),
            self.broadcast_value(False),
            self.broadcast_value(True),
            infos,
        )
        self.agents = []
        return result


class ZeroSumEnv(BaseParallelEnv):
    """One step, in which red's reward is its action minus blue's, and blue's is the negative."""

    possible_agents = ("red_0", "blue_0")

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.broadcast_value(np.zeros(1)), self.broadcast_value({})

    def step(self, actions):
        difference = actions["red_0"] - actions["blue_0"]
        rewards = {"red_0": difference, "blue_0": -difference}
        result = (
            self.broadcast_value(np.zeros(1)),
            rewards,
            self.broadcast_value(True),
            self.broadcast_value(False),
            self.broadcast_value({}),
        )
        self.agents = []
        return result
