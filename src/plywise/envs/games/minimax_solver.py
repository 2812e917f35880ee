"""Solves a small two-player game by minimax over all reachable states."""

import itertools

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import Simulator, SimulatorOutput
from plywise.core.errors import UsageError
from plywise.core.timestep import TimeStep

MAX_MOVES, MAX_BYTES = 500_000, 2**28
BATCH_SIZE, INITIAL_SEED_COUNT = 256, 256
OPPONENT_HINT = "play against random, rollouts or another run instead of perfect"


def _make_state_key(observation: NDArray, mask: NDArray) -> bytes:
    return observation.tobytes() + mask.tobytes()


def _enumerate_moves(simulator: Simulator, max_moves: int) -> tuple[dict[bytes, int], NDArray]:
    """Returns the index of each state by its key, and an array [moves, 4] of all legal moves.

    The columns are the state index, the action, the successor's index (-1 if the game ends) and the
    reward.
    """
    state_indices: dict[bytes, int] = {}
    frontier: list[SimulatorOutput] = []

    def register_state(output: SimulatorOutput) -> int:
        if output[1].terminated or output[1].truncated:
            return -1
        if (key := _make_state_key(*output[1][:2])) not in state_indices:
            state_indices[key] = len(state_indices)
            frontier.append(output)
        return state_indices[key]

    for seed in range(INITIAL_SEED_COUNT):
        register_state(simulator.start_episode(seed))
    move_limit = min(max_moves, MAX_BYTES // (2 * len(next(iter(state_indices)))))
    edges: list[tuple[int, int, int, float]] = []
    while frontier:
        outputs, first_index, frontier = frontier, len(state_indices) - len(frontier), []
        moves = np.argwhere([time_step.action_mask for _, time_step in outputs]).tolist()
        if len(edges) + len(moves) > move_limit:
            raise UsageError(
                f"this game is too large to solve (over {move_limit:,} moves); {OPPONENT_HINT}"
            )
        for batch in itertools.batched(moves, BATCH_SIZE, strict=False):
            indices, actions = zip(*batch, strict=True)
            next_outputs = simulator.simulate_steps(
                [outputs[index][0] for index in indices], actions
            )
            for index, action, output in zip(indices, actions, next_outputs, strict=True):
                reward = output[1].rewards[outputs[index][1].player]
                edges.append((first_index + index, action, register_state(output), reward))
    return state_indices, np.array(edges)


class MinimaxSolution:
    """The optimal moves of an alternating zero-sum game whose observation is the complete state.

    An infinite cycle counts as a draw.
    """

    def __init__(self, simulator: Simulator, max_moves: int = MAX_MOVES):
        self._state_indices, edges = _enumerate_moves(simulator, max_moves)
        state_index, action, successor = edges[:, :3].astype(int).T
        edge_offsets = np.flatnonzero(np.diff(state_index, prepend=-1))
        values = np.zeros(len(edge_offsets))
        # Negamax value iteration: each sweep extends the horizon by one move.
        for _ in range(len(values) + 1):
            action_values = edges[:, 3] - np.append(values, 0.0)[successor]
            previous_values, values = values, np.maximum.reduceat(action_values, edge_offsets)
            if (previous_values == values).all():
                break
        else:
            raise UsageError(
                "this game has a cycle with non-zero reward, so its values do not converge; "
                f"{OPPONENT_HINT}"
            )
        self._optimal_mask = np.zeros((len(values), *simulator.spec.actions.sizes), bool)
        self._optimal_mask[state_index, action] = action_values == values[state_index]

    def get_optimal_moves(
        self, time_step: TimeStep, active_mask: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Returns a mask [batch, actions]: optimal moves where `active_mask`, else legal ones."""
        instances = zip(time_step.observation, time_step.action_mask, active_mask, strict=True)
        try:
            return np.array(
                [
                    self._optimal_mask[self._state_indices[_make_state_key(observation, mask)]]
                    if is_active
                    else mask
                    for observation, mask, is_active in instances
                ]
            )
        except KeyError:
            raise UsageError(
                f"this game has too many initial states to solve; {OPPONENT_HINT}"
            ) from None
