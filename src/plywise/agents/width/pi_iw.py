"""pi-IW (Junyent et al., 2019), pi-IW+ and pi-HIW (Junyent et al., 2021)."""

import dataclasses
from functools import partial
from typing import Literal

from plywise.agents.width.agent import WidthAgent
from plywise.agents.width.features import make_tile_mean_extractor
from plywise.agents.width.options import WidthOptions
from plywise.core.options import option, override_default
from plywise.core.spec import Spec
from plywise.search import HierarchicalIW, RolloutIW


@dataclasses.dataclass(frozen=True, kw_only=True)
class PiIW(WidthOptions):
    """Width-based planning in a simulator, guided by a learned policy, for sparse rewards."""

    def build(self, spec: Spec) -> WidthAgent:
        return WidthAgent(self, spec)

    def make_search(self, action_count: int) -> RolloutIW:
        return RolloutIW(
            action_count, enter_kept=self.value_head != "none", **self.get_search_options()
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PiHIW(WidthOptions):
    """Hierarchical pi-IW+ with a high-level search over image tiles, for distant rewards."""

    simulations: int = override_default(WidthOptions, "simulations", 30)
    replay_size: int = override_default(WidthOptions, "replay_size", 10_000)
    tiles: int | Literal["auto"] = option(
        "auto",
        "number of tiles along each side of the image; auto is 2, or more in a large maze",
        low=1,
    )
    tile_levels: int = option(
        256, "number of quantisation levels of a tile's mean grey value", low=2, high=2**16
    )
    abstract_width: int | Literal["full"] = option(
        "full", "novelty width of the high-level search: the number of tiles per atom", low=1
    )

    def build(self, spec: Spec) -> WidthAgent:
        return WidthAgent(
            self, spec, partial(make_tile_mean_extractor, self.tiles, self.tile_levels)
        )

    def make_search(self, action_count: int) -> HierarchicalIW:
        return HierarchicalIW(
            action_count, abstract_width=self.abstract_width, **self.get_search_options()
        )
