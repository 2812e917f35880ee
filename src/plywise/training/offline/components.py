"""Builds the parts of an offline run that replace the collector and the replay buffer."""

import logging
from functools import partial

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from plywise.agents.offline.agent import OfflineAgent
from plywise.config.run_options import RunOptions
from plywise.core.agent import Agent, AgentState
from plywise.core.errors import UsageError
from plywise.core.sharding import count_shards, replicate_tree
from plywise.maths.running_statistics import CHECK_COUNT
from plywise.replay.dataset_replay import DatasetSampler, DatasetSubset, read_trajectory
from plywise.replay.windows import RecordStorage
from plywise.storage import system_info
from plywise.training.learner_builder import LearnerBuilder
from plywise.training.offline.dataset import OfflineDataset
from plywise.training.offline.evaluators import HoldoutEvaluator, ReturnEstimator
from plywise.training.offline.runner import NullCollector, OfflineRunner, compile_update_loop

DEFAULT_FQE_UPDATES = 10_000
MAX_OBSERVED_BYTES = 2**22
"""The agent observes the dataset in blocks of about this size, which bounds temporary arrays."""

logger = logging.getLogger("plywise")


class OfflineComponents:
    """The dataset on the run's devices, with the learner and the evaluators that read it."""

    def __init__(
        self,
        agent: Agent,
        learner_builder: LearnerBuilder,
        dataset: OfflineDataset,
        options: RunOptions,
        *,
        has_env: bool,
    ):
        if not isinstance(agent, OfflineAgent):
            raise UsageError("an offline algorithm must be a subclass of BC, IQL or TD3BC")
        self._agent, self._dataset, sampling = agent, dataset, agent.schedule(1).sampling
        assert sampling
        _check_dataset_size(dataset)
        self._storage = dataset.move_to_devices()
        self._sampler = DatasetSampler(dataset.layout, sampling)
        is_held_out = dataset.episodes.select_holdout(
            options.holdout_fraction or 0 if has_env else options.holdout_fraction
        )
        self._training_subset = self._make_subset(dataset.slots[~is_held_out])
        self.collector = NullCollector(
            jax.eval_shape(
                partial(read_trajectory, dataset.layout), self._storage, dataset.slots[:1]
            )
        )
        self.traced_learner = learner_builder.trace_offline_learner(
            self._sampler, self._training_subset
        )
        self.data_metrics = dataset.episodes.compute_return_metrics(agent.options.discount)
        self.holdout_evaluator: HoldoutEvaluator | None = None
        if is_held_out.any():
            subset = self._make_subset(dataset.slots[is_held_out])
            self.holdout_evaluator = HoldoutEvaluator(
                agent, self._sampler, subset, self.traced_learner.compiler_options
            )
        self.return_estimator = self._make_return_estimator(options.fqe_updates, has_env=has_env)

    def _make_subset(self, slots: NDArray[np.int32]) -> DatasetSubset:
        return DatasetSubset(self._storage, jax.device_put(replicate_tree(slots)))

    def _make_return_estimator(
        self, update_count: int | None, *, has_env: bool
    ) -> ReturnEstimator | None:
        if update_count is None and not has_env:
            discount = self._agent.options.discount
            if reason := ReturnEstimator.find_undefined_reason(self._dataset, discount):
                logger.warning("no return is estimated: %s", reason)
            else:
                update_count = DEFAULT_FQE_UPDATES
        if not update_count:
            return None
        return ReturnEstimator(
            self.traced_learner.learner,
            self._agent,
            self.traced_learner.state_shapes.agent.policy,
            self._dataset,
            self._storage,
            update_count,
            self.traced_learner.compiler_options,
        )

    def observe_dataset(self, state: AgentState) -> AgentState:
        """Returns `state` with the statistics of the training transitions.

        Each block takes rows from the whole dataset, because outlier detection compares blocks.
        To give all blocks one shape, a few rows are observed twice.
        """
        slots = np.asarray(self._training_subset.slots)
        block_count = min(-(-self._dataset.byte_count // MAX_OBSERVED_BYTES), len(slots))
        block_size = CHECK_COUNT * -(-len(slots) // (CHECK_COUNT * block_count))

        @jax.jit
        def observe_block(state: AgentState, storage: RecordStorage, slots: Array) -> AgentState:
            trajectory = read_trajectory(self._dataset.layout, storage, slots)
            return replicate_tree(self._agent.observe(state, trajectory))

        for block in np.resize(slots, (block_size, block_count)).T:
            state = observe_block(replicate_tree(state), self._storage, block)
        return state

    def make_runner(self) -> OfflineRunner:
        update_loop = compile_update_loop(
            self.traced_learner.learner,
            self._sampler,
            self._training_subset,
            self.traced_learner.state_shapes.agent,
            self.traced_learner.compiler_options,
        )
        return OfflineRunner(update_loop, self._dataset.masked_actions)


def _check_dataset_size(dataset: OfflineDataset) -> None:
    free_bytes = system_info.get_free_memory(on_device=True, shard_count=count_shards())
    if dataset.byte_count > free_bytes:
        raise UsageError(
            f"data needs {dataset.byte_count / 1e9:,.1f} GB on the training device, but "
            f"{free_bytes / 1e9:,.1f} GB is free; use fewer transitions, or another device"
        )
