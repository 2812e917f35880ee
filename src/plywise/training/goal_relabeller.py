"""Connects hindsight experience replay to the environment's goal methods, and verifies those."""

import logging

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import GoalMethodError, OptionError
from plywise.core.goal_codec import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    GoalCodec,
    list_missing_goal_keys,
)
from plywise.core.goal_functions import (
    REWARD_METHOD,
    TERMINATION_METHOD,
    GoalFunctions,
    GoalOutcomes,
    GoalQuery,
)
from plywise.core.hash_prng import hash_rows
from plywise.core.timestep import Transition
from plywise.envs.factory import EnvFactory
from plywise.envs.goal_functions import HostGoalFunctions, JaxGoalFunctions
from plywise.envs.goal_methods import describe_missing_goal_interface
from plywise.replay.hindsight import relabel_outcomes
from plywise.replay.windows import Windows

REWARD_TOLERANCE, GOAL_TOLERANCE = 1e-4, 1e-6
"""Relative tolerances. Goals are stored in float32, so a distance may cross its threshold."""

logger = logging.getLogger("plywise")


def is_goal_conditioned(env_factory: EnvFactory, *, warn: bool) -> bool:
    """Returns whether HER applies. With `warn`, logs why not if the observation has goals."""
    if list_missing_goal_keys(space := env_factory.spec.observation_space):
        return False
    missing = describe_missing_goal_interface(space, env_factory.goal_methods)
    if missing and warn:
        logger.warning("her is off, because it requires %s", missing)
    return not missing


class GoalRelabeller:
    """Computes rewards for relabelled goals, traced if `is_traceable` and otherwise on the host."""

    def __init__(self, env_factory: EnvFactory):
        """Raises `OptionError` unless the environment is goal-conditioned."""
        spec, methods = env_factory.spec, env_factory.goal_methods
        if missing := describe_missing_goal_interface(spec.observation_space, methods):
            raise OptionError("her", f"her requires {missing}, which {env_factory.name} lacks")
        self.codec = GoalCodec(spec.observations)
        self.is_traceable = isinstance(env_factory.first_env, CompiledEnvironment)
        functions_class = JaxGoalFunctions if self.is_traceable else HostGoalFunctions
        self.functions: GoalFunctions = functions_class(methods, self.codec)  # type: ignore[assignment]
        self._has_termination_method = TERMINATION_METHOD in methods

    def relabel_windows(self, windows: Windows) -> Windows:
        """Completes the relabelling of sampled `windows`. Requires `is_traceable`."""
        assert windows.goal_query is not None
        return self.apply_outcomes(windows, self.functions.compute_outcomes(windows.goal_query))

    def apply_outcomes(self, windows: Windows, outcomes: GoalOutcomes[Array]) -> Windows:
        """Applies the `outcomes` of the query in `windows`, inferring undeclared terminations."""
        assert windows.goal_query is not None
        if not self._has_termination_method:
            threshold = windows.goal_query.terminal_threshold
            assert threshold is not None
            outcomes = outcomes._replace(terminated=outcomes.reward > threshold)
        return relabel_outcomes(windows, outcomes)

    def _compute_outcomes[Values: (NDArray, Array)](
        self, *goal_pairs: tuple[Values, Values]
    ) -> GoalOutcomes[Values]:
        """Returns the outcomes of (achieved, desired) `goal_pairs`, stacked on a new first axis."""
        xp = goal_pairs[0][0].__array_namespace__()
        goals = xp.moveaxis(xp.asarray(goal_pairs), 1, -2)
        outcomes = self.functions.compute_outcomes(
            GoalQuery(goals, xp.ones(goals.shape[:-2], bool))
        )
        return GoalOutcomes(*map(xp.asarray, outcomes))

    def compute_success_rewards(self, trajectory: Transition[Array]) -> Float[Array, "time envs"]:
        """Returns each step's reward if its goal had been the one that it achieves. Traced."""
        achieved_goals = self.codec.read_goals(trajectory.next_observation, ACHIEVED_GOAL)
        return self._compute_outcomes((achieved_goals, achieved_goals)).reward[0]

    def mix_in_successes(
        self, trajectory: Transition[Array], success_rewards: Float[Array, "time envs"]
    ) -> Transition[Array]:
        """Returns `trajectory` with about half of its steps relabelled as successes.

        The agent's running statistics are taken from this. Those of the real steps alone would
        treat relabelled rewards and goals as outliers. A hash of each step selects it, so the
        result needs no state.
        """
        features = [
            self.codec.read_goals(trajectory.observation, DESIRED_GOAL),
            self.codec.read_goals(trajectory.next_observation, ACHIEVED_GOAL),
            trajectory.action.reshape(*success_rewards.shape, -1).astype(jnp.float32),
        ]
        is_relabelled = hash_rows(jnp.concatenate(features, axis=-1)) % 2 == 1
        return trajectory._replace(
            observation=self.codec.replace_desired_goals(
                trajectory.observation, trajectory.next_observation, is_relabelled[..., None]
            ),
            reward=jnp.where(is_relabelled, success_rewards, trajectory.reward),
        )

    def find_mismatches[Values: (NDArray, Array)](self, trajectory: Transition[Values]) -> Values:
        """Returns the mask of the steps whose reward or termination the goal methods contradict.

        A step may use the desired goal from before or after it, and goals may be rounded.
        """
        xp, codec = trajectory.reward.__array_namespace__(), self.codec
        achieved_goals = codec.read_goals(trajectory.next_observation, ACHIEVED_GOAL)
        tolerance = xp.broadcast_to(
            np.float32(GOAL_TOLERANCE) * codec.is_continuous, achieved_goals.shape
        )
        goal_pairs = []
        for rows in (trajectory.observation, trajectory.next_observation):
            desired_goals = codec.read_goals(rows, DESIRED_GOAL)
            shift = tolerance * (abs(achieved_goals) + abs(desired_goals))
            shift *= xp.sign(achieved_goals - desired_goals)
            goal_pairs += [(achieved_goals + sign * shift, desired_goals) for sign in (-1, 0, 1)]
        rewards, terminated = (
            x.reshape(2, 3, *x.shape[1:]) for x in self._compute_outcomes(*goal_pairs)
        )
        real_rewards = trajectory.reward[None]
        is_match = _is_close(xp.clip(real_rewards, rewards.min(1), rewards.max(1)), real_rewards)
        is_match &= trajectory.terminated[None] | ~terminated.all(1)
        return ~is_match.any(0)

    def _read_step_goals(self, trajectory: Transition[NDArray]) -> tuple[NDArray, NDArray]:
        return (
            self.codec.read_goals(trajectory.next_observation, ACHIEVED_GOAL),
            self.codec.read_goals(trajectory.observation, DESIRED_GOAL),
        )

    def verify_trajectory(
        self, trajectory: Transition[NDArray], source: str = "the environment"
    ) -> Float[NDArray, "time envs"]:
        """Returns the success rewards. Raises `GoalMethodError` on a mismatch."""
        goal_pair = achieved_goals, _ = self._read_step_goals(trajectory)
        (rewards, success_rewards), (terminated, _) = self._compute_outcomes(
            goal_pair, (achieved_goals, achieved_goals)
        )
        is_match = _is_close(rewards, trajectory.reward) & (terminated <= trajectory.terminated)
        if not is_match.all() and self.find_mismatches(trajectory).any():
            raise self.make_mismatch_error(trajectory, source)
        return success_rewards

    def make_mismatch_error(
        self, trajectory: Transition[NDArray], source: str = "the environment"
    ) -> GoalMethodError:
        """Returns the error for the first mismatch in `trajectory`, which came from `source`."""
        index = np.unravel_index(self.find_mismatches(trajectory).argmax(), trajectory.reward.shape)
        goal_pair = achieved_goals, desired_goals = self._read_step_goals(trajectory)
        reward = self._compute_outcomes(goal_pair).reward[0][index]
        goals = f"achieved_goal {achieved_goals[index]} and desired_goal {desired_goals[index]}"
        if _is_close(reward, trajectory.reward[index]):
            return GoalMethodError(
                f"{TERMINATION_METHOD} returns true for {goals}, but that step of {source} does "
                "not terminate"
            )
        return GoalMethodError(
            f"{REWARD_METHOD} returns {reward:g} for {goals}, but that step of {source} has the "
            f"reward {trajectory.reward[index]:g}. Relabelling requires a reward that depends only "
            "on the two goals, not on info, the action or other rows of a batch, and a wrapper "
            f"that changes rewards or goals must define its own {REWARD_METHOD}"
        )


def _is_close[Values: (NDArray, Array)](rewards: Values, expected_rewards: Values) -> Values:
    return abs(rewards - expected_rewards) <= REWARD_TOLERANCE * abs(expected_rewards)
