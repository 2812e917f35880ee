"""Option classes that several algorithm families share."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import optax

from plywise.core.agent import AgentRequirements, AlgorithmFamily, Sampling, Schedule
from plywise.core.option_conditions import Condition, is_set
from plywise.core.options import Options, option, override_default
from plywise.core.spec import Spec
from plywise.maths.schedules import MAX_STEPS
from plywise.networks.image_encoder import ImageLayout, ImageSpec
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.optimizers import MIN_LEARNING_RATE_FRACTION, Optimizer, OptimizerName

MAX_REPLAY_ROWS, MAX_REPLAY_BYTES = 1_000_000, 10**9


_HAS_NAMED_OPTIMIZER = Condition(
    lambda x: isinstance(x.optimizer, str),
    "when optimizer is an Optax transformation, which sets the learning rate",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmOptions(Options):
    run_defaults: ClassVar[dict[str, object]] = {}
    """Algorithm-specific overrides of the default run options."""
    gpu_defaults: ClassVar[dict[str, object]] = {}
    """Defaults of the algorithm's own options that differ on a GPU."""
    requirements: ClassVar[AgentRequirements] = AgentRequirements()
    family: ClassVar[AlgorithmFamily | None] = None

    discount: float = option(0.99, "discount factor (gamma)", low=0, high=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningOptions(AlgorithmOptions):
    optimizer: OptimizerName | optax.GradientTransformation = option(
        "adam", "optimiser name; in Python, also any Optax transformation"
    )
    learning_rate: float = option(
        1e-3, "learning rate of the optimiser", above=0, active_when=_HAS_NAMED_OPTIMIZER
    )
    learning_rate_half_life: int = option(
        0,
        "number of updates over which the learning rate halves; 0 keeps it constant",
        low=0,
        high=2**63 - 1,
        active_when=dataclasses.replace(
            _HAS_NAMED_OPTIMIZER,
            predicate=lambda x: isinstance(x.optimizer, str) or not x.learning_rate_half_life,
        ),
    )
    min_learning_rate_fraction: float = option(
        MIN_LEARNING_RATE_FRACTION,
        "floor of the learning rate schedule, as a fraction of learning_rate",
        above=0,
        high=1,
        active_when=[
            _HAS_NAMED_OPTIMIZER,
            is_set("learning_rate_half_life", "without learning_rate_half_life"),
        ],
    )
    max_gradient_norm: float | None = option(
        None, "gradient clipping threshold on the L2 norm", above=0
    )

    def make_optimizer(
        self,
        *,
        l2: float = 0.0,
        delay: int = 1,
        clip: bool = True,
        adam_epsilon: float = 1e-8,
    ) -> Optimizer:
        """Returns the optimiser for parameters that are updated once every `delay` updates.

        `l2` is the L2 regularisation coefficient, and `clip` enables gradient clipping at
        `max_gradient_norm`.
        """
        return Optimizer(
            self.optimizer,
            learning_rate=self.learning_rate,
            half_life=-(-self.learning_rate_half_life // delay),
            l2=l2,
            max_norm=self.max_gradient_norm if clip else None,
            min_fraction=self.min_learning_rate_fraction,
            adam_epsilon=adam_epsilon,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    image_layout: ImageLayout = option(
        "auto",
        "position of the channel axis in image observations; flat treats an image as a vector",
        active_when=Condition(
            lambda x, spec: x.is_layout_used(spec),
            "on an observation without an image",
            needs_spec=True,
        ),
    )

    def has_images(self, spec: Spec) -> bool:
        is_board = spec.players > 1
        return bool(ImageSpec.find_all(spec.observations, self.image_layout, is_board=is_board))

    def is_layout_used(self, spec: Spec) -> bool:
        if self.image_layout != "flat":
            return self.has_images(spec)
        return any(len(field.leaf.space.shape) > 1 for field in spec.observations.fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderOptions(ImageOptions):
    image_layout: ImageLayout = override_default(
        ImageOptions,
        "image_layout",
        "auto",
        Condition(lambda x, _: x.network is None, "with a custom network", needs_spec=True),
    )
    network: Callable | None = option(None, "factory of a custom observation encoder network")

    def build_encoder(
        self, spec: Spec, *, normalise: bool, memory_size: int, **encoder_kwargs: Any
    ) -> ObservationEncoder:
        """Returns the custom encoder if `network` is set, otherwise the default encoder.

        `encoder_kwargs` go to `ObservationEncoder`.
        """
        return ObservationEncoder(
            spec,
            self.image_layout,
            normalise=normalise,
            memory_size=memory_size,
            make_network=self.network,
            **encoder_kwargs,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayOptions(Options):
    batch_size: int = option(256, "minibatch size, in transitions", low=1, high=MAX_STEPS)
    replay_size: int | Literal["auto"] = option(
        "auto",
        "replay buffer capacity, in transitions; auto is 1,000,000, or fewer if the observations "
        "would exceed 1 GB",
        low=1,
    )
    prioritised: bool = option(
        False, "prioritised replay: samples transitions with larger errors more often"
    )
    priority_exponent: float = option(
        0.6,
        "prioritised replay exponent (alpha): priority = error ** alpha",
        above=0,
        high=1,
        active_when=is_set("prioritised"),
    )
    priority_correction: float = option(
        0.5,
        "importance-sampling exponent (beta) of prioritised replay; 1 removes all sampling bias",
        low=0,
        high=1,
        active_when=Condition(
            # If an algorithm overrides this default, its stored runs may hold the base default.
            lambda x: x.prioritised or x.priority_correction == ReplayOptions.priority_correction,
            "unless prioritised is set",
        ),
    )
    warmup_steps: int = option(
        1000, "environment steps with random actions before the first update", low=0
    )
    updates_per_step: float = option(
        1.0, "gradient updates per environment step (update-to-data ratio)", above=0, high=1000
    )
    rollout_steps: int = option(
        1, "steps per environment instance between update phases", low=1, high=MAX_STEPS
    )

    def make_replay_sampling(
        self, spec: Spec, window_count: int, window_length: int, history_length: int = 0
    ) -> Sampling:
        """Returns the replay configuration for `window_count` windows per minibatch.

        Resolves `replay_size="auto"` from the size of an observation in `spec`.
        """
        capacity, codec = self.replay_size, spec.observations
        if capacity == "auto":
            row_bytes = codec.width * codec.dtype().itemsize // spec.frames
            capacity = min(MAX_REPLAY_ROWS, MAX_REPLAY_BYTES // row_bytes)
        exponent = self.priority_exponent * self.prioritised
        return Sampling(
            capacity,
            window_count,
            window_length,
            history_length,
            exponent,
            self.priority_correction,
        )

    def make_replay_schedule(self, sampling: Sampling) -> Schedule:
        return Schedule(self.rollout_steps, self.updates_per_step, self.warmup_steps, sampling)
