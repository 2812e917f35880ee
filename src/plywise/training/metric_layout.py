"""Packs the metrics of `Agent.learn` into one vector, which is summed over updates."""

from collections.abc import Mapping

from jaxtyping import Array, Float
from numpy.typing import NDArray

from plywise.core.agent import WeightedMean
from plywise.core.pytree import PackedLayout

type MetricSums = Float[Array, " metrics"]


class MetricLayout(PackedLayout):
    def __init__(self, metric_shapes: Mapping[str, object]):
        super().__init__(metric_shapes, batch_ndim=0)
        self.has_weighted_metrics = any(isinstance(x, WeightedMean) for x in metric_shapes.values())

    def compute_means(
        self, metric_sums: NDArray, update_count: int
    ) -> dict[str, float | list[float]]:
        """Returns each metric's mean over `update_count` updates, omitting any of zero weight."""
        totals = self.unpack_tree(metric_sums).items()
        totals_and_weights = (
            (name, x if isinstance(x, WeightedMean) else (x, update_count)) for name, x in totals
        )
        return {
            name: (total / weight).tolist()
            for name, (total, weight) in totals_and_weights
            if weight
        }
