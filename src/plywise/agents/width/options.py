"""Options that pi-IW and pi-HIW share."""

import dataclasses
from typing import Any, ClassVar, Literal

from plywise.agents.options import ImageOptions, LearningOptions
from plywise.agents.tree_search.value_scaling import ValueScalingOptions
from plywise.core.agent import AgentRequirements
from plywise.core.errors import OptionError
from plywise.core.option_conditions import Condition, differs_from, has_value, is_set
from plywise.core.options import OptionGroup, option, override_default
from plywise.maths.schedules import MAX_STEPS
from plywise.search.width.base import WidthSearch

_HAS_VALUE_HEAD = differs_from("value_head", "none", "without a value head")
_HAS_IMAGES = Condition(
    lambda x, spec: x.image_options.has_images(spec),
    "on an observation without an image",
    needs_spec=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidthOptions(LearningOptions):
    requirements: ClassVar[AgentRequirements] = AgentRequirements(simulator_access="on_host")
    run_defaults: ClassVar[dict[str, object]] = {
        "steps": 1_000_000,
        "eval_every": 50_000,
        "log_every": 10_000,
    }

    image_options = OptionGroup(ImageOptions)
    scaling_options = OptionGroup(ValueScalingOptions)
    reward_scale: float | Literal["auto"] = override_default(
        ValueScalingOptions,
        "reward_scale",
        "auto",
        Condition(
            lambda x: x.value_head != "none" or x.target_temperature,
            "without a value head or a target_temperature",
        ),
    )
    discount: float = override_default(LearningOptions, "discount", 0.95)
    simulations: int = option(50, "search budget per action, in simulator calls", low=1)
    width: int = option(1, "novelty width: the number of features per atom", low=1)
    features: Literal["learned", "basic"] = option(
        "learned",
        "novelty features: the binarised last hidden layer, or the colour of each image cell",
    )
    cells: int | Literal["auto"] = option(
        "auto",
        "number of cells along each side of an image; auto is the maze's size, otherwise 21",
        low=1,
        active_when=[has_value("features", "basic"), _HAS_IMAGES],
    )
    node_cap: int = option(5000, "maximum number of nodes in a search tree", low=2)
    target_temperature: float = option(
        0.0,
        "temperature of the softmax over returns that forms the policy target; 0 is greedy",
        low=0,
    )
    value_head: Literal["none", "scalar", "categorical"] = option(
        "scalar", "type of the value head that evaluates leaves; with a value head, pi-IW is pi-IW+"
    )
    optimistic: bool = option(
        True,
        "uses an inner node's predicted value as a lower bound of its backed-up return",
        active_when=_HAS_VALUE_HEAD,
    )
    value_untried: bool = option(
        True,
        "assigns the root's value to unexpanded actions in the policy target",
        active_when=_HAS_VALUE_HEAD,
    )
    size_weight: float = option(
        1.0,
        "logit bonus per node in an action's subtree, used in action selection",
        low=0,
        active_when=_HAS_VALUE_HEAD,
    )
    value_bins: int = option(
        61,
        "number of bins in the categorical value support",
        low=2,
        high=10_001,
        active_when=has_value("value_head", "categorical"),
    )
    value_limit: float = option(
        20.0,
        "largest scaled value on the categorical support",
        above=0,
        active_when=has_value("value_head", "categorical"),
    )
    value_weight: float = option(
        1.0, "coefficient of the value loss", above=0, active_when=_HAS_VALUE_HEAD
    )
    td_steps: int = option(
        200,
        "maximum number of rewards (n) in the n-step value target",
        low=1,
        high=10_000,
        active_when=_HAS_VALUE_HEAD,
    )

    hidden_sizes: tuple[int, ...] = option(
        (256,), "sizes of the dense layers after the convolutions", low=1, high=MAX_STEPS
    )
    batch_norm: bool = option(False, "batch normalisation before each ReLU")
    renormalise: bool = option(
        False,
        "uses batch renormalisation instead of batch normalisation",
        active_when=is_set("batch_norm"),
    )
    l2: float = option(
        0.0, "L2 regularisation coefficient, applied to half the sum of squared parameters", low=0
    )
    learning_rate: float = override_default(LearningOptions, "learning_rate", 5e-4)
    adam_epsilon: float = option(
        1e-4,
        "epsilon of Adam; it suppresses much smaller gradients, such as rounding errors",
        previous_default=1e-8,
        above=0,
    )
    max_gradient_norm: float | None = override_default(LearningOptions, "max_gradient_norm", 40.0)
    batch_size: int = option(32, "minibatch size, in transitions", low=1, high=MAX_STEPS)
    replay_size: int = option(1000, "replay buffer capacity, in transitions", low=1)
    warmup_steps: int = option(
        2000, "simulator calls in uniform rollouts before the first update", low=0
    )
    updates_per_step: float = option(
        0.02, "gradient updates per simulator call", above=0, high=1000
    )

    def validate_combination(self) -> None:
        if self.batch_norm and self.batch_size < 2:
            raise OptionError(
                "batch_norm",
                f"batch_norm requires a batch_size of at least 2, got {self.batch_size}",
            )
        if not self.hidden_sizes:
            raise OptionError("hidden_sizes", "hidden_sizes must have at least one layer, got []")

    def get_search_options(self) -> dict[str, Any]:
        is_optimistic = self.optimistic and self.value_head != "none"
        shared_options = {name: getattr(self, name) for name in ("width", "discount", "node_cap")}
        return shared_options | {"optimistic": is_optimistic}

    def make_search(self, action_count: int) -> WidthSearch:
        raise NotImplementedError
