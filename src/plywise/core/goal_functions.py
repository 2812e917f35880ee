"""The interface to a goal-conditioned environment's `compute_reward` and `compute_terminated`."""

from typing import NamedTuple, Protocol

from plywise.core.types import NumpyOrJaxArray

REWARD_METHOD, TERMINATION_METHOD = "compute_reward", "compute_terminated"


class GoalQuery[Values: NumpyOrJaxArray](NamedTuple):
    goal_pairs: Values
    """[..., 2, goal size]: an achieved and a desired goal, as vectors of a `GoalCodec`."""
    mask: Values
    """[...]: the pairs whose outcomes are needed. The others are valid goals too."""
    terminal_threshold: Values | None = None
    """[..., 1]: the reward above which real steps terminate. Only the replay buffer sets it."""


class GoalOutcomes[Values: NumpyOrJaxArray](NamedTuple):
    """The results for a `GoalQuery`, shaped like its mask, and undefined where that is false."""

    reward: Values
    terminated: Values
    """All false if the environment has no `compute_terminated`."""


class GoalFunctions(Protocol):
    def compute_outcomes[Values: NumpyOrJaxArray](
        self, query: GoalQuery[Values]
    ) -> GoalOutcomes[Values]: ...
