"""The options of an export."""

import dataclasses
from typing import Literal

from plywise.core.options import Options, option

Format = Literal["stablehlo", "onnx"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    format: Format | None = option(
        None, "export format; unset, onnx if out ends in .onnx, and otherwise stablehlo"
    )
    out: str | None = option(None, "output file; unset, policy.FORMAT")
    latest: bool = option(False, "export the latest policy instead of the best")
    masks: bool = option(False, "add an action mask input, even if training never used a mask")
    deterministic: bool = option(
        True, "export greedy actions; if off, sample as in training, from an input named random_key"
    )
