"""Width-based search in several episodes, whose trees share batched network evaluations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from plywise.agents.width.agent import NetworkOutput, SearchTargets, WidthAgent
from plywise.collectors.inference_cache import InferenceCache
from plywise.core.environment import Simulator, SimulatorOutput
from plywise.core.finite_checks import require_finite
from plywise.core.pytree import Arrays
from plywise.core.timestep import TimeStep, compute_checksum
from plywise.envs.simulators.implementations import make_nondeterminism_error
from plywise.search import Reached, plan_together
from plywise.search.width.serialisation import from_arrays


class NodeState(NamedTuple):
    """The state of a search node. It has no observation, because only the root's is reused."""

    simulator_state: object
    checksum: int


class PlannedStep(NamedTuple):
    action: int
    targets: SearchTargets
    next_output: SimulatorOutput


class WidthPlanner:
    def __init__(self, agent: WidthAgent, simulator: Simulator, tree_count: int):
        self._agent, self._simulator = agent, simulator
        self.inference_cache = InferenceCache(agent, simulator.spec.observations)
        self.searches = [agent.options.make_search(agent.action_count) for _ in range(tree_count)]
        self.outputs: list[Any] = [None] * tree_count
        """The current simulator output of each episode."""
        self.has_tree = [False] * tree_count
        self.simulator_calls = 0
        """The number of simulator calls in the last `plan_steps`."""

    def begin_episode(self, tree_index: int, output: SimulatorOutput) -> None:
        self.outputs[tree_index], self.has_tree[tree_index] = output, False

    def evaluate_outputs(self, outputs: Sequence[SimulatorOutput]) -> list[Reached]:
        """Evaluates the network on `outputs`, and returns them as successor states."""
        network_outputs = self.inference_cache([time_step.observation for _, time_step in outputs])
        return list(map(self._make_successor, outputs, network_outputs, strict=True))

    def _make_successor(self, output: SimulatorOutput, network_output: NetworkOutput) -> Reached:
        _, mask, _, (reward,), terminated, truncated, *_ = output[1]
        if not math.isfinite(reward):
            require_finite("reward", reward, self.inference_cache.error_context)
        mask = None if mask is self._simulator.spec.actions.all_legal_mask else mask
        state = NodeState(output[0], compute_checksum(output[1]))
        logits, value, features, abstract_features = network_output
        return Reached(
            state, features, reward, terminated, truncated, mask, logits, value, abstract_features
        )

    def restore_tree(self, tree_index: int, output: SimulatorOutput, tree_arrays: Arrays) -> None:
        """Resumes an episode at `output`, with the tree that `to_arrays` wrote to `tree_arrays`."""
        empty_network_output = NetworkOutput(None, 0.0, None, None)

        def step(state: NodeState, action: int) -> Reached:
            return self._make_successor(
                self._simulator.simulate_steps([state.simulator_state], [action])[0],
                empty_network_output,
            )

        from_arrays(
            self.searches[tree_index],
            tree_arrays,
            self._make_successor(output, empty_network_output),
            step,
        )
        self.outputs[tree_index], self.has_tree[tree_index] = output, True

    def step(self, states: list[NodeState], actions: list[int]) -> list[Reached]:
        return self.evaluate_outputs(
            self._simulator.simulate_steps([state.simulator_state for state in states], actions)
        )

    def plan_steps(self, tree_indices: Sequence[int], seeds: Sequence[int]) -> list[PlannedStep]:
        """Searches each tree in `tree_indices`, and simulates the selected action.

        The episodes do not advance until `commit_step`.
        """
        if new_indices := [
            tree_index for tree_index in tree_indices if not self.has_tree[tree_index]
        ]:
            for tree_index, root in zip(
                new_indices,
                self.evaluate_outputs([self.outputs[index] for index in new_indices]),
                strict=True,
            ):
                self.searches[tree_index].start(root)
                self.has_tree[tree_index] = True
        searches = [self.searches[tree_index] for tree_index in tree_indices]
        for search, seed in zip(searches, seeds, strict=True):
            search.random.seed(seed)
        self.simulator_calls = len(tree_indices) + plan_together(
            searches, self.step, self._agent.options.simulations
        )
        value_scale = self.inference_cache.value_scale
        actions, search_targets = zip(
            *(self._agent.select_action(search, value_scale) for search in searches), strict=True
        )
        # The step is simulated again, to get its observation and to verify determinism.
        next_outputs = self._simulator.simulate_steps(
            [self.outputs[tree_index][0] for tree_index in tree_indices], actions
        )
        for search, action, (_, time_step) in zip(searches, actions, next_outputs, strict=True):
            if compute_checksum(time_step) != search.root.children[action].successor.state.checksum:
                raise make_nondeterminism_error()
        return list(map(PlannedStep, actions, search_targets, next_outputs, strict=True))

    def commit_step(self, tree_index: int, planned_step: PlannedStep) -> TimeStep:
        """Advances tree `tree_index` and its episode by `planned_step`."""
        self.searches[tree_index].advance(planned_step.action)
        self.outputs[tree_index] = planned_step.next_output
        return planned_step.next_output[1]
