"""Search algorithms that are independent of learning.

`puct` and `gumbel` search a batch of trees over any model; wrap the calling function in `jax.jit`.
The width-based searches run in Python, over any deterministic simulator.
"""

from plywise.search.gumbel_search import gumbel
from plywise.search.puct_search import puct
from plywise.search.types import Found, Root, Step
from plywise.search.width.base import WidthSearch, plan_together
from plywise.search.width.count_iw import CountIW, HierarchicalIW
from plywise.search.width.iw import IW
from plywise.search.width.nodes import Reached
from plywise.search.width.rollout_iw import RolloutIW

__all__ = [
    "IW",
    "CountIW",
    "Found",
    "HierarchicalIW",
    "Reached",
    "RolloutIW",
    "Root",
    "Step",
    "WidthSearch",
    "gumbel",
    "plan_together",
    "puct",
]
