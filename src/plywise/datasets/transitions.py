"""Assembles the transitions of a source that is in the NPZ layout."""

import logging

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import make_unknown_name_error
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.datasets.action_masks import MASK_NAMES, read_action_masks
from plywise.datasets.columns import list_leaf_names, split_rows
from plywise.datasets.encoding import DatasetEncoder
from plywise.datasets.source_arrays import SourceArrays

logger = logging.getLogger("plywise")


def read_transitions(source: SourceArrays, spec: Spec) -> Transition[NDArray]:
    """Returns the encoded transitions in `source`. `extras` flags the episode starts."""
    columns = DatasetEncoder(source, spec)
    arrays, observations = columns.source.arrays, columns.read_observations()
    actions, rewards = columns.read_actions(), columns.read_column("rewards", ())
    terminated = columns.read_flags("terminations")
    truncated, is_first = (
        columns.read_flags(name) if name in arrays else np.zeros_like(terminated)
        for name in ("truncations", "starts")
    )
    next_observations = columns.read_next_observations(observations, terminated)
    known_names = [
        *list_leaf_names(spec),
        *MASK_NAMES,
        "rewards",
        "terminations",
        "truncations",
        "starts",
    ]
    for name in arrays.keys() - known_names:
        raise make_unknown_name_error(f"array in {source.name}:", name, known_names)

    is_end = (terminated | truncated)[:-1] | is_first[1:]
    is_gap = _find_discontinuities(observations, next_observations) & ~is_end
    is_sequential = bool(2 * is_gap.sum() <= (~is_end).sum())
    if "starts" not in arrays:
        is_first = np.append(True, is_end) & is_sequential
    # A discontinuity is a truncation, so that no return spans it.
    is_final = np.append(is_end | is_gap, True)
    masks, next_masks = read_action_masks(columns, spec.actions, actions, is_final)
    columns.check_precision(np.append(0, is_final[:-1].cumsum()) if is_sequential else None)
    _warn_of_gaps(source, is_gap, is_sequential=is_sequential)
    _warn_of_bounds_violation(source, spec, observations)
    players = np.zeros(len(observations), np.int32)
    return Transition(
        observation=observations,
        action_mask=masks,
        action=actions,
        extras=is_first,
        player=players,
        reward=rewards.astype(np.float32, copy=False),
        terminated=terminated,
        truncated=is_final & ~terminated,
        next_observation=next_observations,
        next_player=players,
        next_action_mask=next_masks,
    )


def _find_discontinuities(observations: NDArray, next_observations: NDArray) -> NDArray[np.bool_]:
    """Returns [steps - 1]: whether a row's next observation differs from the following row's."""
    expected, actual = next_observations[:-1], observations[1:]
    is_different = np.zeros(len(actual), bool)
    for chunk in split_rows(*actual.shape):
        is_different[chunk] = (expected[chunk] != actual[chunk]).any(1)
    return is_different


def _warn_of_gaps(source: SourceArrays, is_gap: NDArray[np.bool_], *, is_sequential: bool) -> None:
    if not is_gap.any():
        return
    logger.warning(
        "in %s, %s rows do not end an episode, yet their next observation is not the following "
        "row's observation; the first is %s. %s",
        *(source.name, f"{is_gap.sum():,} of {len(is_gap) + 1:,}"),
        source.describe_row(is_gap.argmax()),
        "Each is a gap or an unmarked episode end, and is treated as a truncation"
        if is_sequential
        else "The rows are out of order, so each is used as a separate transition, and episode "
        "returns are unknown; episode and step numbers would restore the order",
    )


def _warn_of_bounds_violation(source: SourceArrays, spec: Spec, observations: NDArray) -> None:
    for chunk in split_rows(*observations.shape):
        if violation := spec.observations.describe_bounds_violation(observations[chunk]):
            logger.warning(
                "in %s, %s. It is used unchanged; check its units", source.name, violation
            )
            return
