"""Evaluates an offline run from its dataset: held-out losses, and fitted Q evaluation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from plywise.agents.offline.agent import OfflineAgent
from plywise.agents.offline.fqe import FittedQEvaluation
from plywise.core.agent import AgentState
from plywise.core.devices import CompilerOptions
from plywise.core.errors import OptionError
from plywise.core.finite_checks import require_finite
from plywise.core.prng import DUMMY_KEY, KeyData, offset_key, split_update_key, wrap_key
from plywise.core.sharding import replicate_tree
from plywise.replay.dataset_replay import DatasetSampler, DatasetSubset
from plywise.replay.windows import RecordStorage
from plywise.training.metric_layout import MetricLayout
from plywise.training.offline.dataset import OfflineDataset
from plywise.training.offline.runner import compile_update_loop
from plywise.training.train_step import Learner

HOLDOUT_BATCH_COUNT = 16
FQE_UPDATES_PER_CALL = 500
"""The interval at which a stop request is handled. `fqe/loss` is the mean of the last call."""


class HoldoutEvaluator:
    """Computes the metrics of an update on held-out minibatches, the same ones at every call."""

    def __init__(
        self,
        agent: OfflineAgent,
        sampler: DatasetSampler,
        subset: DatasetSubset,
        compiler_options: CompilerOptions,
    ):
        def compute_means(state: AgentState, subset: DatasetSubset) -> dict[str, Array]:
            def compute_batch_metrics(batch_index: Array) -> dict[str, Array]:
                sample_key, key = split_update_key(offset_key(DUMMY_KEY, batch_index))
                return agent.compute_metrics(state, sampler.sample(subset, sample_key)[0], key)

            metrics = jax.lax.map(compute_batch_metrics, jnp.arange(HOLDOUT_BATCH_COUNT))
            return {name: values.mean() for name, values in metrics.items()}

        self._compute_means = jax.jit(compute_means, compiler_options=compiler_options)
        self._subset = subset

    def __call__(self, state: AgentState) -> dict[str, float]:
        means = jax.device_get(self._compute_means(state, self._subset))
        means.pop("learner/learning_rate", None)
        return {f"holdout/{name.removeprefix('learner/')}": float(x) for name, x in means.items()}


class ReturnEstimator:
    """Fits a new Q-function to the whole dataset at each call, so it has no state to resume."""

    def __init__(
        self,
        learner: Learner,
        agent: OfflineAgent,
        policy_shapes: PyTree,
        dataset: OfflineDataset,
        storage: RecordStorage,
        update_count: int,
        compiler_options: CompilerOptions,
    ):
        """Raises `OptionError` if the returns in `dataset` are undefined."""
        episodes, rewards = dataset.episodes, dataset.reward_summary
        if reason := self.find_undefined_reason(dataset, agent.options.discount):
            raise OptionError("fqe_updates", f"{reason}; set fqe_updates to 0")
        fqe = FittedQEvaluation(agent, dataset.spec, rewards, episodes.time_limit, update_count)
        sampler = DatasetSampler(dataset.layout, fqe.sampling)
        subset = DatasetSubset(storage, jax.device_put(replicate_tree(dataset.slots)))
        self._storage, self._update_count = storage, update_count

        # Padding fills the last minibatch, and is dropped from the result.
        indices, horizons = episodes.initial_states
        self._state_count, batch_size = len(indices), fqe.sampling.batch_size
        shape = -(-len(indices) // batch_size), batch_size
        self._initial_states = (
            np.resize(dataset.slots[indices], shape),
            np.resize(np.minimum(horizons, fqe.max_horizon), shape),
        )

        def init_state(policy: PyTree, key: KeyData) -> AgentState:
            return replicate_tree(
                AgentState(jax.tree.map(jnp.copy, policy), fqe.init(wrap_key(key)))
            )

        def predict_values(state: AgentState, storage: RecordStorage, inputs: PyTree) -> Array:
            return jax.lax.map(
                lambda x: fqe.estimate_returns(state, sampler.read_windows(storage, x[0]), x[1]),
                inputs,
            )

        self._init_state = jax.jit(init_state)
        self._predict_values = jax.jit(predict_values, compiler_options=compiler_options)
        layout = MetricLayout({"fqe/loss": np.float32(0)})
        self._update_loop = compile_update_loop(
            learner._replace(learn=fqe.learn, metric_layout=layout),
            sampler,
            subset,
            jax.eval_shape(self._init_state, policy_shapes, DUMMY_KEY),
            compiler_options,
        )

    @staticmethod
    def find_undefined_reason(dataset: OfflineDataset, discount: float) -> str | None:
        """Returns why no return can be estimated from `dataset`, or None."""
        if not len(dataset.episodes.initial_states.indices):
            return (
                "fitted Q evaluation requires initial states, but the rows of data are not in "
                "temporal order and have no starts array"
            )
        has_end = dataset.episodes.time_limit or dataset.reward_summary.termination_rate
        if discount == 1 and not has_end:
            return (
                "fitted Q evaluation with discount=1 requires episodes that end, but data has none"
            )
        return None

    def __call__(
        self, policy: PyTree, key: KeyData, raise_if_stopped: Callable[[], None]
    ) -> dict[str, float]:
        """Returns the estimated discounted return of the greedy `policy`, and the final loss."""
        state = self._init_state(policy, key)
        for start in range(0, self._update_count, FQE_UPDATES_PER_CALL):
            raise_if_stopped()
            stop = min(start + FQE_UPDATES_PER_CALL, self._update_count)
            state, loss_sum = self._update_loop(state, key, start + 1, stop + 1)
            loss = np.asarray(loss_sum)[0] / (stop - start)
        require_finite("fqe/loss", loss, "in fitted Q evaluation")
        values = np.ravel(self._predict_values(state, self._storage, self._initial_states))
        estimate = values[: self._state_count].mean(dtype=np.float64)
        return {"fqe/discounted_return": float(estimate), "fqe/loss": float(loss)}
