"""The callback interface for observing the steps of an evaluation."""

from typing import TYPE_CHECKING, Protocol

from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.timestep import TimeStep

if TYPE_CHECKING:
    from plywise.search import WidthSearch


class EvaluationObserver(Protocol):
    """Receives time steps, actions and any simulator `states` as batches, one row per episode.

    Each method is called directly after the environment's reset or step, so it can render the
    current state.
    """

    def on_reset(self, seed: int, policy_player: int, time_step: TimeStep, states: PyTree) -> None:
        """Called at the start of a batch. `seed` and `policy_player` are its first episode's."""

    def on_step(
        self,
        actions: NDArray,
        time_step: TimeStep,
        states: PyTree,
        search: WidthSearch | None = None,
    ) -> None:
        """Called after each step. `search` is the width-based search that selected the action."""
