"""Infers the spaces of a dataset from its values and from `DatasetOptions`."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import OptionError, UnusedOptionError, UsageError
from plywise.core.spec import Spec
from plywise.datasets.columns import DatasetColumns
from plywise.datasets.options import DatasetOptions
from plywise.datasets.source_arrays import SourceArrays, get_root_name

MAX_INFERRED_CATEGORIES = 10_000

logger = logging.getLogger("plywise")


class _LeafSummary:
    """The shape and the range of the values that all sources have for one leaf space."""

    def __init__(self, name: str, arrays: Sequence[NDArray]):
        self.name, self.shape, self._arrays = name, arrays[0].shape[1:], arrays
        self.size, self.dtype = int(np.prod(self.shape)), np.result_type(*arrays)

    def compute_range(self) -> tuple[NDArray, NDArray]:
        """Returns the minimum and the maximum of each component, as float64 [size]."""
        minima = [x.min(0).reshape(-1) for x in self._arrays]
        maxima = [x.max(0).reshape(-1) for x in self._arrays]
        return np.min(minima, 0).astype(np.float64), np.max(maxima, 0).astype(np.float64)

    def find_integer_components(self) -> NDArray[np.bool_]:
        if self.dtype.kind != "f":
            return np.ones(self.size, bool)
        return np.all([(x == x.round()).all(0).reshape(-1) for x in self._arrays], axis=0)


def infer_spec(sources: Sequence[SourceArrays], options: DatasetOptions) -> Spec:
    """Returns the spaces of `sources`. Raises `UsageError` where the values are ambiguous."""
    return Spec(
        observation_space=_nest_spaces(_infer_observation_spaces(sources, options)),
        action_space=_nest_spaces(_infer_action_spaces(sources, options)),
    )


def _summarise_leaves(sources: Sequence[SourceArrays], root: str) -> list[_LeafSummary]:
    """Summarises the arrays named `root` or `root/...`. The first source determines the leaves."""
    arrays_by_name: dict[str, list[NDArray]] = {}
    for source in sources:
        columns = DatasetColumns(source)
        names = list(arrays_by_name) or [x for x in source.arrays if get_root_name(x) == root]
        for name in names:
            previous_arrays = arrays_by_name.setdefault(name, [])
            shape = previous_arrays[0].shape[1:] if previous_arrays else None
            previous_arrays.append(columns.read_column(name, shape))
    # This is the order of `get_leaf_spaces`, except in a Tuple of more than ten spaces.
    names = sorted(arrays_by_name, key=lambda name: name.split("/"))
    return [_LeafSummary(name, arrays_by_name[name]) for name in names]


def _nest_spaces(leaf_spaces: Mapping[str, spaces.Space]) -> spaces.Space:
    """Returns the space whose leaves are named like `actions/push`. Keys from 0 form a Tuple."""
    groups: dict[str, dict[str, spaces.Space]] = {}
    for name, space in leaf_spaces.items():
        _, separator, path = name.partition("/")
        if not separator:
            return space
        groups.setdefault(path.split("/")[0], {})[path] = space
    subspaces = {key: _nest_spaces(group) for key, group in groups.items()}
    indices = list(map(str, range(len(subspaces))))
    if set(indices) == set(subspaces):
        return spaces.Tuple([subspaces[index] for index in indices])
    return spaces.Dict(subspaces)


def _infer_observation_spaces(
    sources: Sequence[SourceArrays], options: DatasetOptions
) -> dict[str, spaces.Space]:
    leaves = _summarise_leaves(sources, "observations")
    leaf = leaves[0]
    if len(leaves) > 1 or leaf.size > 1 or not leaf.find_integer_components().all():
        options.reject_inactive_options(
            ["observation_type"], "unless the observation is one integer"
        )
    elif options.observation_type is None:
        raise OptionError(
            "observation_type",
            f"the {_describe_integers(leaf)}, which could be categories or quantities; set "
            "observation_type to discrete or continuous, or give an environment",
        )
    elif options.observation_type == "discrete":
        # A state may occur only as a next observation, which is arbitrary after a termination.
        next_values = [DatasetColumns(x).read_array(f"next_{leaf.name}").ravel() for x in sources]
        values = np.concatenate([*leaf.compute_range(), *next_values])
        leaf = _LeafSummary(leaf.name, [values[np.isfinite(values)]])
        return {leaf.name: _make_discrete_space(leaf, *_get_category_ranges(leaf))}
    return {
        x.name: spaces.Box(0, 255, x.shape, np.uint8)
        if x.dtype == np.uint8 and len(x.shape) > 1
        else spaces.Box(-np.inf, np.inf, x.shape or (1,))
        for x in leaves
    }


def _describe_integers(leaf: _LeafSummary) -> str:
    is_integer, (low, high) = leaf.find_integer_components(), leaf.compute_range()
    location = "" if is_integer.all() else f" at index {is_integer.argmax()}"
    return (
        f"{leaf.name} in data are all integers{location}, from {low[is_integer].min():g} to "
        f"{high[is_integer].max():g}"
    )


def _infer_action_spaces(
    sources: Sequence[SourceArrays], options: DatasetOptions
) -> dict[str, spaces.Space]:
    leaves = _summarise_leaves(sources, "actions")
    mask_sizes = [
        DatasetColumns(x).read_array("action_masks")[0].size
        for x in sources
        if "action_masks" in x.arrays
    ]
    discrete_leaves = [x for x in leaves if _is_discrete_action(x, options, bool(mask_sizes))]
    box_leaves = [x for x in leaves if x not in discrete_leaves]
    if not discrete_leaves and (options.action_type == "discrete" or options.num_actions):
        raise OptionError(
            "num_actions" if options.num_actions else "action_type",
            f"discrete actions must be integers, but {leaves[0].name} in data has other values; "
            "for a hybrid action, store each part under its own name, such as actions/gear",
        )
    if not box_leaves and options.action_low:
        raise UnusedOptionError("action_low", "without continuous actions")
    sizes = options.num_actions
    if not sizes and mask_sizes and sum(x.size for x in discrete_leaves) == 1:
        sizes = (mask_sizes[0],)
    leaf_spaces: dict[str, spaces.Space] = {}
    get_sizes = _split_by_leaf("num_actions", sizes, discrete_leaves)
    for leaf in discrete_leaves:
        ranges = (get_sizes(leaf), np.zeros(leaf.size)) if sizes else _get_category_ranges(leaf)
        leaf_spaces[leaf.name] = _make_discrete_space(leaf, *ranges)
    get_low = _split_by_leaf("action_low", options.action_low, box_leaves)
    get_high = _split_by_leaf("action_high", options.action_high, box_leaves)
    for leaf in box_leaves:
        low, high = (get_low(leaf), get_high(leaf)) if options.action_low else leaf.compute_range()
        if (low > high).any():
            raise OptionError(
                "action_low", f"action_low must not exceed action_high, got {low} and {high}"
            )
        if not options.action_low:
            logger.warning(
                "data does not store the bounds of %s, so the policy is limited to their recorded "
                "range, %s to %s; set action_low and action_high to use the true bounds",
                *(leaf.name, low.astype(np.float32), high.astype(np.float32)),
            )
        low, high = (x.astype(np.float32).reshape(leaf.shape or (1,)) for x in (low, high))
        leaf_spaces[leaf.name] = spaces.Box(low, high)
    return leaf_spaces


def _is_discrete_action(leaf: _LeafSummary, options: DatasetOptions, has_masks: bool) -> bool:
    is_integer = leaf.find_integer_components()
    if options.action_type == "continuous" or not is_integer.any():
        return False
    if options.action_type or options.num_actions or has_masks or leaf.dtype == bool:
        return bool(is_integer.all())
    if options.action_low:
        return False
    raise OptionError(
        "action_type",
        f"the {_describe_integers(leaf)}, which could be discrete or continuous; set action_type "
        "to discrete or continuous, or give an environment",
    )


def _split_by_leaf(
    option_name: str, values: tuple[float, ...] | None, leaves: Sequence[_LeafSummary]
) -> Callable[[_LeafSummary], NDArray]:
    """Returns a function that gives a leaf's part of an option with one value, or one for each."""
    ends = np.cumsum([0, *(leaf.size for leaf in leaves)])
    if values and len(values) not in (1, ends[-1]):
        raise OptionError(
            option_name,
            f"{option_name} needs one value, or one for each of the {ends[-1]} action components; "
            f"got {len(values)}",
        )
    parts = np.split(np.broadcast_to(values or 0, ends[-1]), ends[1:-1])
    return lambda leaf: parts[leaves.index(leaf)]


def _get_category_ranges(leaf: _LeafSummary) -> tuple[NDArray, NDArray]:
    """Returns the number of values and the lowest value of each component."""
    low, high = leaf.compute_range()
    if (high - low).max() >= MAX_INFERRED_CATEGORIES:
        raise UsageError(
            f"the {_describe_integers(leaf)}, which exceeds {MAX_INFERRED_CATEGORIES:,} "
            "categories; number them consecutively, or give an environment"
        )
    return high - low + 1, low


def _make_discrete_space(leaf: _LeafSummary, sizes: NDArray, start: NDArray) -> spaces.Space:
    sizes, start = sizes.astype(int), start.astype(int)
    if leaf.size == 1:
        return spaces.Discrete(sizes[0], start=start[0])
    return spaces.MultiDiscrete(sizes.reshape(leaf.shape), start=start.reshape(leaf.shape))
