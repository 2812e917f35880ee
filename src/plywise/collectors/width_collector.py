"""Collects by width-based planning in a simulator, one step per instance and iteration."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from plywise.agents.width.agent import SearchTargets, WidthAgent
from plywise.collectors.base import StepCounters, TruncatedEpisodes
from plywise.collectors.width_planner import WidthPlanner
from plywise.core.environment import SimulatorOutput
from plywise.core.prng import Stream, derive_seed
from plywise.core.pytree import Arrays, select_by_prefix
from plywise.core.timestep import TimeStep, Transition, compute_checksum
from plywise.envs.factory import EnvFactory
from plywise.envs.host_vector_env import stack_time_steps
from plywise.search.width.serialisation import to_arrays


class WidthCollector:
    def __init__(self, env_factory: EnvFactory, agent: WidthAgent, num_envs: int):
        self._agent, self._env_indices = agent, range(num_envs)
        self._simulator = env_factory.make_simulator(num_envs)
        self._planner = WidthPlanner(agent, self._simulator, num_envs)
        self.steps_per_iteration = num_envs * (agent.options.simulations + 1)
        """The simulator calls of the last iteration, or their upper bound before the first."""
        templates = [self._simulator.start_episode(0)[1]] * num_envs
        targets = SearchTargets(np.zeros(agent.action_count, np.float32), np.float32(0))
        trajectory = _build_trajectory(
            templates, [0] * len(templates), [targets] * len(templates), templates
        )
        self.trajectory_spec = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trajectory
        )

    def _reset_simulator(self, env_index: int, episode: int) -> SimulatorOutput:
        return self._simulator.start_episode(
            derive_seed(self._seed, Stream.RESETS, env_index, episode)
        )

    def _begin_episode(self, env_index: int, episode: int, output: SimulatorOutput) -> None:
        self._episodes[env_index], self._action_histories[env_index] = episode, []
        self._planner.begin_episode(env_index, output)

    def start_collection(self, seed: int) -> None:
        self._seed = seed
        self._episodes = [0 for _ in self._env_indices]
        self._action_histories: list[list[int]] = [[] for _ in self._env_indices]
        for env_index in self._env_indices:
            self._begin_episode(env_index, 0, self._reset_simulator(env_index, 0))

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        planner, first_seed = self._planner, derive_seed(self._seed, Stream.COLLECTION) << 80
        is_uniform = counters.steps < self._agent.options.warmup_steps
        planner.inference_cache.set_policy(
            policy, f"after step {counters.steps}", uniform=is_uniform
        )
        time_steps = [time_step for _, time_step in planner.outputs]
        seeds = [
            first_seed + counters.iterations * len(time_steps) + env_index
            for env_index in self._env_indices
        ]
        planned_steps = planner.plan_steps(self._env_indices, seeds)
        # Every call that can fail comes first, so that a failure leaves all episodes unchanged.
        reset_outputs = {
            env_index: self._reset_simulator(env_index, self._episodes[env_index] + 1)
            for env_index, (_, _, (_, next_time_step)) in enumerate(planned_steps)
            if next_time_step.terminated or next_time_step.truncated
        }
        for env_index, planned_step in enumerate(planned_steps):
            if env_index in reset_outputs:
                self._begin_episode(
                    env_index, self._episodes[env_index] + 1, reset_outputs[env_index]
                )
            else:
                planner.commit_step(env_index, planned_step)
                self._action_histories[env_index].append(planned_step.action)
        self.steps_per_iteration = planner.simulator_calls
        actions, search_targets, next_outputs = zip(*planned_steps, strict=True)
        return _build_trajectory(
            time_steps, actions, search_targets, [time_step for _, time_step in next_outputs]
        )

    def get_state_dict(self) -> Arrays:
        planner = self._planner
        time_steps = [time_step for _, time_step in planner.outputs]
        arrays = {
            "episode": np.array(self._episodes),
            "checksum": np.array(list(map(compute_checksum, time_steps))),
            "observation": np.array([time_step.observation for time_step in time_steps]),
            "action_mask": np.array([time_step.action_mask for time_step in time_steps]),
        }
        for env_index, action_history in enumerate(self._action_histories):
            tree = to_arrays(planner.searches[env_index]) if action_history else {}
            arrays |= {f"{env_index}/tree/{name}": array for name, array in tree.items()}
            arrays[f"{env_index}/actions"] = np.array(action_history, np.int32)
        return {f"collector/{name}": array for name, array in arrays.items()}

    def load_state_dict(self, seed: int, checkpoint: Arrays) -> TruncatedEpisodes | None:
        """Replays each episode from its seed, and then each edge of its search tree."""
        self.start_collection(seed)
        truncated_mask = np.array(
            [not self._replay_episode(env_index, checkpoint) for env_index in self._env_indices]
        )
        for env_index in np.flatnonzero(truncated_mask).tolist():
            episode = self._episodes[env_index] + 1
            self._begin_episode(env_index, episode, self._reset_simulator(env_index, episode))
        saved_inputs = checkpoint["collector/observation"], checkpoint["collector/action_mask"]
        reason = (
            "replaying their actions gave different results; draw randomness from self.np_random"
        )
        return (
            TruncatedEpisodes(truncated_mask, *saved_inputs, reason)
            if truncated_mask.any()
            else None
        )

    def _replay_episode(self, env_index: int, checkpoint: Arrays) -> bool:
        """Restores instance `env_index` from `checkpoint`, and returns whether that succeeded."""
        planner, episode = self._planner, int(checkpoint["collector/episode"][env_index])
        action_history: list[int] = checkpoint[f"collector/{env_index}/actions"].tolist()
        self._begin_episode(env_index, episode, output := self._reset_simulator(env_index, episode))
        if not action_history:
            return True
        for action in action_history:
            if output[1].terminated or output[1].truncated or not output[1].action_mask[action]:
                return False
            (output,) = self._simulator.simulate_steps([output[0]], [action])
        if compute_checksum(output[1]) != checkpoint["collector/checksum"][env_index]:
            return False
        planner.restore_tree(
            env_index, output, select_by_prefix(f"collector/{env_index}/tree/", checkpoint)
        )
        self._action_histories[env_index] = action_history
        return True


def _build_trajectory(
    time_steps: list[TimeStep],
    actions: Sequence[int],
    search_targets: Sequence[SearchTargets],
    next_time_steps: list[TimeStep],
) -> Transition:
    """Returns one step of each instance as a trajectory [1, num_envs, ...]."""
    extras = SearchTargets(*map(np.array, zip(*search_targets, strict=True)))
    trajectory = Transition.from_time_steps(
        stack_time_steps(time_steps),
        np.array(actions, np.int32),
        extras,
        stack_time_steps(next_time_steps),
    )
    return jax.tree.map(lambda x: x[None], trajectory)
