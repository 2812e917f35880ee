"""Options that the value-based agents share."""

import dataclasses

from plywise.core.option_conditions import Condition
from plywise.core.options import Options, option
from plywise.maths.schedules import MAX_STEPS

HAS_HIDDEN_LAYER = Condition(
    lambda x, spec: x.hidden_sizes or (x.network is None and x.encoder_options.has_images(spec)),
    "without hidden layers or an image encoder",
    needs_spec=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QNetworkOptions(Options):
    duelling: bool = option(
        True, "duelling (dueling) network: Q is a state value plus a centred advantage"
    )
    layer_norm: bool = option(True, "applies layer normalisation in each dense hidden layer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonGreedyOptions(Options):
    initial_epsilon: float = option(
        1.0, "fraction of random actions (epsilon) at the start of training", low=0, high=1
    )
    final_epsilon: float = option(
        0.02, "fraction of random actions (epsilon) after epsilon_steps", low=0, high=1
    )
    epsilon_steps: int = option(
        10_000,
        "environment steps, after any warm-up, of the linear schedule from initial_epsilon to "
        "final_epsilon",
        low=1,
        high=MAX_STEPS,
    )
    max_random_repeat: int = option(
        48,
        "temporally extended epsilon-greedy: maximum number of consecutive steps of one random "
        "action; 1 samples each step independently",
        low=1,
        high=10_000,
    )
