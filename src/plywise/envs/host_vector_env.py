"""The `VectorEnv` of environment instances that run in Python."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import HostEnvironment
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.simulators.simulator_env import SimulatorEnv


def stack_time_steps(time_steps: Sequence[TimeStep]) -> TimeStep:
    """Stacks host `time_steps`, whose scalars are Python values, along a new leading axis."""
    observation, mask, player, rewards, terminated, truncated, info, agent_rewards = zip(
        *time_steps, strict=True
    )
    return TimeStep(
        np.array(observation),
        np.array(mask),
        np.array(player, np.int32),
        np.array(rewards, np.float32),
        np.array(terminated),
        np.array(truncated),
        None if info[0] is None else np.array(info, np.float32),
        None if agent_rewards[0] is None else np.array(agent_rewards, np.float32),
    )


def make_time_step_template(spec: Spec, info_count: int, num_envs: int) -> TimeStep:
    """Returns zeros with the shapes and dtypes of one step of `num_envs` instances."""
    template = TimeStep(
        observation=np.zeros(spec.observations.width, spec.observations.dtype),
        action_mask=spec.actions.all_legal_mask,
        player=0,
        rewards=(0.0,) * spec.players,
        terminated=False,
        truncated=False,
        info=np.zeros(info_count, np.float32) if info_count else None,
        shares=[0.0] * len(spec.agents) or None,
    )
    return stack_time_steps([template] * num_envs)


class HostVectorEnv:
    """Steps instances of this process, one after another."""

    def __init__(self, envs: Sequence[HostEnvironment]):
        self.envs = envs
        self.time_steps: list[TimeStep] = []

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        if indices is None:
            self.time_steps = [env.reset(seed) for env, seed in zip(self.envs, seeds, strict=True)]
        else:
            for index, seed in zip(indices, seeds, strict=True):
                self.time_steps[index] = self.envs[index].reset(seed)
        return stack_time_steps(self.time_steps)

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        envs, time_steps = self.envs, self.time_steps
        raw_actions = raw_actions or envs[0].spec.actions.decode_actions(actions)
        indices = range(len(envs)) if active_mask is None else active_mask.nonzero()[0].tolist()
        for index in indices:
            time_steps[index] = envs[index].step(raw_actions[index])
        return stack_time_steps(time_steps)

    def get_states(self) -> list[object]:
        return [env.output[0] for env in self.envs if isinstance(env, SimulatorEnv)]

    def get_raw_observation(self) -> object:
        return self.envs[0].raw_observation  # type: ignore[attr-defined]
