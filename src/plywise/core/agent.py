"""The interface between the training loop and an algorithm: frozen options and pure functions."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep, Transition


class AgentState(NamedTuple):
    policy: PyTree
    """Everything that `act` needs: weights, normalisers and counters. This part is deployed."""
    learner: PyTree
    """State that only training needs, such as the optimiser state."""


class Decision(NamedTuple):
    """The output of `Agent.act` for a batch of environment instances."""

    action: Array
    carry: PyTree
    """Recurrent state. The collector resets it at the start of each episode."""
    extras: PyTree
    """Values that `learn` needs later. They are stored with the transition."""


class WeightedMean(NamedTuple):
    """A metric that is not computed exactly once per update. It is not logged if `count` is 0."""

    total: Array
    count: Array  # type: ignore[assignment]


class Learned(NamedTuple):
    """The output of `Agent.learn`."""

    state: AgentState
    metrics: dict[str, PyTree]
    """Scalars, except that a name starting with `histogram/` maps to a vector of bin fractions."""
    errors: Array | None = None
    """The error of each window, from which prioritised replay computes its priority."""
    extras: PyTree = None
    """Replacements for the stored extras at the first step of each window.

    A leading axis of length n covers the first n windows of the batch.
    """


class SimulatorStep(Protocol):
    def __call__(
        self, state: PyTree, action: Array, active_mask: Array, *, retain_state: bool
    ) -> tuple[PyTree, TimeStep]:
        """Steps a batch of states. Outputs are undefined where `active_mask` is false.

        With `retain_state=False`, a new state is valid only until the next such call.
        """


class SimulatorContext(NamedTuple):
    """The simulator and each environment instance's state, for an agent that plans in `act`."""

    state: PyTree
    player: Array
    active_mask: Array
    step: SimulatorStep


class Sampling(NamedTuple):
    """The replay buffer configuration that an agent requires."""

    replay_size: int
    batch_size: int
    """The number of windows per update."""
    window: int
    """The number of consecutive steps per window."""
    history: int = 0
    """The number of steps before the window to include, for example for burn-in."""
    priority_exponent: float = 0.0
    """The prioritisation exponent (alpha). 0 samples uniformly."""
    priority_correction: float = 0.0
    """The importance-sampling exponent (beta)."""
    observed: int | None = None
    """The number of leading steps of a window whose observations are needed. None means all."""
    recency_rows: int = 0
    """If nonzero, a row is sampled with weight max(0.1, 1 - newer rows / `recency_rows`)."""
    hindsight_fraction: float = 0.0
    """The probability that a window's goal is relabelled (HER). Requires `observed` of None."""
    demonstration_fraction: float = 0.0
    """The fraction of windows from the run's dataset, which is then never overwritten.

    With 0, a dataset only prefills the buffer. Without a dataset, the run ignores this.
    """


class Schedule(NamedTuple):
    """How the training loop collects data for an agent and schedules its updates."""

    rollout_steps: int
    updates_per_step: float
    warmup_steps: int = 0
    sampling: Sampling | None = None
    """If None, `learn` receives each trajectory once, and performs all updates on it."""
    steps_per_move: int = 1
    """The number of simulator calls per action, for an agent that plans in `act`."""
    bout_steps: int = 0
    """If nonzero, the environment steps per update phase. The first phase follows the warm-up."""


class AgentRequirements(NamedTuple):
    """What an algorithm requires of a run. It is known before the agent is built."""

    simulator_access: Literal["none", "in_act", "on_host"] = "none"
    """Where the agent plans in the environment itself. Every simulator call counts as a step.

    With "in_act", `act` takes the keyword `simulator_context`. With "on_host", a collector runs
    the search in Python.
    """
    data_source: Literal["online", "online_or_dataset", "dataset"] = "online"
    """An online agent gets a dataset through the replay buffer or its own `prefill_buffer`."""
    environment_kind: Literal["single_agent", "multi_agent"] = "single_agent"
    """Only simultaneous-move agents are "multi_agent". A turn-based game is "single_agent"."""
    supports_privileged_keys: bool = False
    """Whether the actions are independent of the entries in `Spec.privileged_keys`."""
    has_nested_loops: bool = False
    """Whether `learn` nests many loops, so that it needs its own `get_compiler_options`."""

    @property
    def is_offline(self) -> bool:
        return self.data_source == "dataset"


AlgorithmFamily = Literal["on_policy", "off_policy", "self_play"]
"""Selects the rules by which an algorithm's defaults scale with `num_envs`."""


class Agent(Protocol):
    @property
    def options(self) -> Algorithm: ...

    @property
    def input_descriptions(self) -> dict[str, str]:
        """Describes, by field name, how each ambiguous observation field is interpreted."""

    def schedule(self, num_envs: int) -> Schedule: ...

    def init_policy(self, key: PRNGKeyArray) -> PyTree: ...

    def init_learner(self, policy: PyTree, key: PRNGKeyArray) -> PyTree: ...

    def init_carry(self, num_envs: int) -> PyTree: ...

    def act(
        self,
        policy: PyTree,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        """Selects actions for a batch of observations. `key` is unused unless `explore` is true."""

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        """Updates normalisers and schedules from `trajectory`. Each transition is passed once.

        It is called before `learn` if the agent uses a replay buffer. Otherwise it is called after
        `learn`, which must receive the policy that collected the trajectory.
        """

    def learn(self, state: AgentState, batch: PyTree, key: PRNGKeyArray) -> Learned: ...


class BaseAgent(abc.ABC):
    """A base class for custom agents. By default it has no recurrent state or normalisers."""

    def __init__(self, options: Any, spec: Spec):
        self.options, self.spec = options, spec
        self.input_descriptions: dict[str, str] = {}

    @abc.abstractmethod
    def schedule(self, num_envs: int) -> Schedule: ...

    @abc.abstractmethod
    def init_policy(self, key: PRNGKeyArray) -> PyTree: ...

    @abc.abstractmethod
    def init_learner(self, policy: PyTree, key: PRNGKeyArray) -> PyTree: ...

    def init_carry(self, num_envs: int) -> PyTree:
        return None

    @abc.abstractmethod
    def act(self, policy: PyTree, carry: PyTree, *arguments: PyTree, explore: bool) -> Decision: ...

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        return state

    @abc.abstractmethod
    def learn(self, state: AgentState, batch: PyTree, key: PRNGKeyArray) -> Learned: ...


class AgentWrapper:
    """Delegates the `Agent` protocol to `inner`. A subclass overrides the methods it changes."""

    def __init__(self, inner: Agent):
        self.inner, self.options = inner, inner.options
        self.input_descriptions = inner.input_descriptions

    def schedule(self, num_envs: int) -> Schedule:
        return self.inner.schedule(num_envs)

    def init_policy(self, key: PRNGKeyArray) -> PyTree:
        return self.inner.init_policy(key)

    def init_learner(self, policy: PyTree, key: PRNGKeyArray) -> PyTree:
        return self.inner.init_learner(policy, key)

    def init_carry(self, num_envs: int) -> PyTree:
        return self.inner.init_carry(num_envs)

    def act(self, *args: PyTree, **kwargs: PyTree) -> Decision:
        return self.inner.act(*args, **kwargs)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        return self.inner.observe(state, trajectory)

    def learn(self, state: AgentState, batch: PyTree, key: PRNGKeyArray) -> Learned:
        return self.inner.learn(state, batch, key)


def unwrap_agent(agent: Agent) -> Agent:
    """Returns the agent inside all wrappers, on which optional protocols are tested and called."""
    return unwrap_agent(agent.inner) if isinstance(agent, AgentWrapper) else agent


@runtime_checkable
class Algorithm(Protocol):
    """An `Options` dataclass that can build its agent."""

    requirements: ClassVar[AgentRequirements]
    family: ClassVar[AlgorithmFamily | None]
    run_defaults: ClassVar[dict[str, object]]
    gpu_defaults: ClassVar[dict[str, object]]

    def to_dict(self) -> dict[str, Any]: ...

    def reject_inactive_options(self, names: Iterable[str], reason: str) -> None: ...

    @classmethod
    def get_names(cls) -> list[str]: ...

    @classmethod
    def get_previous_defaults(cls) -> dict[str, object]: ...

    @classmethod
    def resolve_values(
        cls, overrides: Mapping[str, object], candidates: Mapping[str, object], spec: Spec | None
    ) -> tuple[Self, Mapping[str, Exception]]: ...

    def build(self, spec: Spec) -> Agent:
        """Returns the agent for `spec`. Raises `UsageError` if the environment is unsupported."""
