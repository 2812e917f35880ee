"""Optional protocols of an agent. Test for one with `isinstance(unwrap_agent(agent), ...)`."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from plywise.core.agent import AgentState, Decision, SimulatorContext


class NetworkProgram(NamedTuple):
    """A planner's network, to export for a client that runs the search itself."""

    name: str
    function: Callable[..., dict[str, Array]]
    """Maps the policy and one encoded example of each of `inputs` to named outputs."""
    inputs: tuple[Literal["observation", "latent", "action"], ...]
    latent_size: int = 0
    observation_outputs: tuple[str, ...] = ()
    """The outputs with the layout of an encoded observation, which are split into its fields."""


class RawTreeTrace(NamedTuple):
    """One tree search. Node 0 is the root, and simulation i expands node i + 1."""

    edges: Int[Array, "nodes 3"]
    """For the edge into each node: its parent, its branch, and whether its discount is 0."""
    actions: Array
    """The action on the edge into each node, [nodes, ...]."""
    root_actions: Array
    """The action of each branch of the root, [branches, ...]."""
    prior: Float[Array, " branches"]
    """Negative for an illegal branch."""
    visits: Int[Array, " branches"]
    values: Float[Array, " branches"]
    selected_index: Int[Array, ""]


class PlanTrace(NamedTuple):
    """One optimisation of an action sequence."""

    actions: Array
    """The selected action sequence, [horizon, ...]. Only the first action is executed."""
    candidates: Array
    """The candidates of the last iteration, [candidates, horizon, ...], best first."""
    returns: Float[Array, " candidates"]
    """The predicted return of each candidate."""


@runtime_checkable
class SupportsTrace(Protocol):
    def act_with_trace(
        self,
        policy: PyTree,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        simulator_context: SimulatorContext | None = None,
    ) -> tuple[Decision, RawTreeTrace | PlanTrace | None]:
        """Returns `act(..., explore=False)` for a batch of 1, and the search that selected it.

        Values are in environment reward units. The trace is None if no search ran.
        """


@runtime_checkable
class SupportsExportPrograms(Protocol):
    def get_export_programs(self) -> list[NetworkProgram]:
        """Returns the networks that `act` searches with, for a format that cannot hold a search."""


@runtime_checkable
class SupportsSearchPrior(Protocol):
    def predict_search_prior(self, policy: PyTree, observation: Array) -> dict[str, Array]:
        """Returns the `logits` and any `value` of one observation, to guide a simulator search."""


@runtime_checkable
class SupportsActivations(Protocol):
    def get_activations(self, policy: PyTree, observations: Array) -> dict[str, Array]:
        """Returns the output of each layer for a batch of observations, by layer name."""


@runtime_checkable
class SupportsMissingObservations(Protocol):
    def mark_missing_observations(
        self, carry: PyTree, is_missing: Bool[Array | NDArray, " envs"]
    ) -> PyTree:
        """Returns a carry with which `act` ignores the observations where `is_missing` is true."""


@runtime_checkable
class SupportsPartialTransfer(Protocol):
    def get_transferable_state(self, state: AgentState) -> AgentState:
        """Returns `state` with None for each part that a warm start must not copy."""


@runtime_checkable
class SupportsParallelTasks(Protocol):
    has_parallel_tasks: bool
    """Whether `learn` spends its time in a `map_tasks`, each task of which uses only one core."""
