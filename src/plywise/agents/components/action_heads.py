"""Action heads, which map an actor's outputs to actions, entropies and expected Q-values.

Continuous actions are scaled to [-1, 1].
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from plywise.agents.components.joint_actions import JointActions
from plywise.agents.components.options import TargetNoiseOptions
from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError
from plywise.core.prng import sample_normal, split_key
from plywise.core.spec import Spec
from plywise.maths.distributions import Gaussian, MultiCategorical, convert_normal_to_uniform
from plywise.maths.losses import compute_dpg_objective, compute_min_q
from plywise.networks.observation_encoder import encode_action_features

Outputs = Float[Array, "batch outputs"]
Mask = Bool[Array, "batch values"]
CriticFunction = Callable[[Float[Array, "batch dimensions"]], Float[Array, "critics batch outputs"]]
"""Maps actions to Q-values at fixed states.

For discrete actions the input has no columns, and there is one output per joint action.
"""


class ActionHead(Protocol):
    output_size: int
    critic_output_size: int

    def init_noise(self, num_envs: int) -> PyTree:
        """Returns the state of the exploration noise, which is None unless it is correlated."""
        return None

    def select_greedy_action(self, outputs: Outputs, mask: Mask) -> Array: ...

    def sample_action(
        self, outputs: Outputs, mask: Mask, noise: PyTree, use_uniform: Array, key: PRNGKeyArray
    ) -> tuple[Array, PyTree]:
        """Returns an exploratory action, uniform if `use_uniform`, and the next noise state."""

    def compute_q_values(
        self, critics: CriticFunction, action: Array
    ) -> Float[Array, "critics batch"]:
        """Returns each critic's Q-value of `action`."""

    def estimate_value(
        self,
        critics: CriticFunction,
        outputs: Outputs,
        mask: Mask,
        key: PRNGKeyArray,
        *,
        is_target: bool,
    ) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
        """Returns the expected Q-value and the entropy of the policy with `outputs`.

        The value is a bootstrap value if `is_target`, and otherwise the actor's objective.
        """

    def compute_max_discrete_entropy(self, mask: Mask) -> Array | float: ...


def require_continuous_actions(spec: Spec, algorithm_name: str) -> None:
    """Raises `UsageError` unless every action component of `spec` is continuous and bounded."""
    space, codec = spec.action_space, spec.actions
    if codec.sizes:
        suggestion = "use ppo" + ("" if codec.dimensions else ", dqn or sac")
        supported_types = (
            "all continuous or all discrete" if algorithm_name == "SAC" else "continuous"
        )
        raise UsageError(
            f"{algorithm_name} requires actions that are {supported_types}, got {space}; "
            f"{suggestion}"
        )
    if not codec.is_bounded.all():
        raise UsageError(
            f"{algorithm_name} requires finite action bounds, got {space}; declare the range "
            "to explore in the action space, or use ppo"
        )


def add_smoothing_noise(actions: Array, options: TargetNoiseOptions, key: PRNGKeyArray) -> Array:
    """Returns `actions` plus clipped Gaussian noise: the target policy smoothing of TD3."""
    noise = options.target_noise * sample_normal(key, actions.shape)
    limit = options.target_noise_limit
    return (actions + noise.clip(-limit, limit)).clip(-1, 1)


class ContinuousActionHead(ActionHead):
    """A head whose first `dimensions` outputs are the mean action before tanh.

    `gradient_limit` clips dQ/da in the actor's objective.
    """

    critic_output_size = 1
    objective_critic_count: int | None = None
    """The actor maximises the minimum Q-value of this many critics, or of all if it is None."""
    smoothing: TargetNoiseOptions | None = None
    dimensions: int
    gradient_limit: float | None

    @abc.abstractmethod
    def add_exploration_noise(
        self, outputs: Outputs, noise: PyTree, normal_sample: Array
    ) -> tuple[Array, PyTree]:
        """Returns the exploratory action for `normal_sample`, and the next noise state."""

    @abc.abstractmethod
    def sample_reparameterised(self, outputs: Outputs, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Returns an action of the policy and its entropy estimate, both differentiable."""

    def select_greedy_action(self, outputs: Outputs, mask: Mask | None = None) -> Array:
        return jnp.tanh(outputs[:, : self.dimensions])

    def sample_action(
        self, outputs: Outputs, mask: Mask, noise: PyTree, use_uniform: Array, key: PRNGKeyArray
    ) -> tuple[Array, PyTree]:
        normal_sample = sample_normal(key, (len(outputs), self.dimensions))
        action, noise = self.add_exploration_noise(outputs, noise, normal_sample)
        return jnp.where(use_uniform, convert_normal_to_uniform(normal_sample), action), noise

    def compute_q_values(self, critics: CriticFunction, action: Array) -> Array:
        return critics(action)[..., 0]

    def estimate_value(
        self,
        critics: CriticFunction,
        outputs: Outputs,
        mask: Mask,
        key: PRNGKeyArray,
        *,
        is_target: bool,
    ) -> tuple[Array, Array]:
        def estimate_min_q(action: Array) -> Array:
            critic_count = None if is_target else self.objective_critic_count
            return compute_min_q(self.compute_q_values(critics, action)[:critic_count])

        action, entropy = self.sample_reparameterised(outputs, key)
        if not is_target:
            return compute_dpg_objective(estimate_min_q, action, self.gradient_limit), entropy
        if self.smoothing and self.smoothing.target_noise:
            action = add_smoothing_noise(action, self.smoothing, key)
        return estimate_min_q(action), entropy

    def compute_max_discrete_entropy(self, mask: Mask) -> float:
        return 0.0


class DeterministicActionHead(ContinuousActionHead):
    """Explores with Ornstein-Uhlenbeck noise, which is Gaussian if `noise_damping` is 1."""

    objective_critic_count = 1

    def __init__(
        self,
        dimensions: int,
        gradient_limit: float | None = None,
        *,
        noise_scale: float,
        noise_damping: float = 1.0,
        smoothing: TargetNoiseOptions | None = None,
    ):
        self.output_size = self.dimensions = dimensions
        self.gradient_limit, self.smoothing = gradient_limit, smoothing
        self._noise_scale, self._noise_damping = noise_scale, noise_damping

    def init_noise(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.dimensions))

    def add_exploration_noise(
        self, outputs: Outputs, noise: ArrayLike, normal_sample: Array
    ) -> tuple[Array, Array]:
        next_noise = (1 - self._noise_damping) * noise + self._noise_scale * normal_sample
        return (self.select_greedy_action(outputs) + next_noise).clip(-1, 1), next_noise

    def sample_reparameterised(self, outputs: Outputs, key: PRNGKeyArray) -> tuple[Array, Array]:
        return self.select_greedy_action(outputs), jnp.zeros(len(outputs))


class SquashedGaussianActionHead(ContinuousActionHead):
    """The tanh of a Gaussian, whose raw log standard deviations follow the means."""

    def __init__(self, dimensions: int, gradient_limit: float | None = None):
        self.dimensions, self.output_size = dimensions, 2 * dimensions
        self.gradient_limit = gradient_limit

    def make_gaussian(self, outputs: Outputs) -> Gaussian:
        return Gaussian.from_outputs(outputs)

    def add_exploration_noise(
        self, outputs: Outputs, noise: PyTree, normal_sample: Array
    ) -> tuple[Array, None]:
        return jnp.tanh(self.make_gaussian(outputs).transform_noise(normal_sample)), None

    def sample_reparameterised(self, outputs: Outputs, key: PRNGKeyArray) -> tuple[Array, Array]:
        action, log_density = self.make_gaussian(outputs).sample_squashed(key)
        return action, -log_density


class RepeatedNoise(NamedTuple):
    sample: Float[Array, "envs dimensions"]
    remaining_steps: Int[Array, " envs"]
    """The number of further steps that use `sample`."""


class RepeatedNoiseActionHead(SquashedGaussianActionHead):
    """Explores with the same noise for k <= `max_steps` steps, with P(k) proportional to 1 / k^2.

    The log standard deviation is in (-10, 2), and starts near -4, because large repeated actions
    destabilise a robot. For the same reason, the uniform actions of the warm-up are independent.
    """

    def __init__(self, dimensions: int, gradient_limit: float | None = None, *, max_steps: int):
        super().__init__(dimensions, gradient_limit)
        cumulative_weights = np.cumsum(1 / np.arange(1, max_steps + 1) ** 2)
        self._cumulative_probabilities = cumulative_weights[:-1] / cumulative_weights[-1]

    def make_gaussian(self, outputs: Outputs) -> Gaussian:
        mean, raw_log_std = jnp.split(outputs, 2, axis=-1)
        return Gaussian(mean, -4 + 6 * jnp.tanh(raw_log_std))

    def init_noise(self, num_envs: int) -> RepeatedNoise:
        return RepeatedNoise(jnp.zeros((num_envs, self.dimensions)), jnp.zeros(num_envs, jnp.int32))

    def sample_action(
        self,
        outputs: Outputs,
        mask: Mask,
        noise: RepeatedNoise,
        use_uniform: Array,
        key: PRNGKeyArray,
    ) -> tuple[Array, RepeatedNoise]:
        samples = sample_normal(key, (len(outputs), self.dimensions + 1))
        uniforms = (convert_normal_to_uniform(samples[:, -1:]) + 1) / 2
        repeat_counts = (uniforms > self._cumulative_probabilities[None]).sum(1, dtype=jnp.int32)
        is_repeated = noise.remaining_steps > 0
        sample = jnp.where(is_repeated[:, None], noise.sample, samples[:, :-1])
        action, _ = self.add_exploration_noise(outputs, None, sample)
        remaining_steps = jnp.where(is_repeated, noise.remaining_steps - 1, repeat_counts)
        action = jnp.where(use_uniform, convert_normal_to_uniform(samples[:, :-1]), action)
        return action, RepeatedNoise(sample, remaining_steps)


class CategoricalActionHead(ActionHead):
    """A categorical distribution over all joint actions, which makes expectations exact."""

    def __init__(self, spec: Spec):
        self._actions = JointActions(spec.actions, "SAC")
        self.output_size = self.critic_output_size = self._actions.count

    def _make_distribution(self, logits: Outputs, mask: Mask) -> MultiCategorical:
        joint_mask = self._actions.expand_mask(mask)
        return MultiCategorical.from_logits(logits, joint_mask, [self.output_size])

    def select_greedy_action(self, outputs: Outputs, mask: Mask) -> Array:
        return self._actions.decode_indices(
            self._make_distribution(outputs, mask).compute_mode()[:, 0]
        )

    def sample_action(
        self, outputs: Outputs, mask: Mask, noise: None, use_uniform: Array, key: PRNGKeyArray
    ) -> tuple[Array, None]:
        categorical = self._make_distribution(jnp.where(use_uniform, 0.0, outputs), mask)
        return self._actions.decode_indices(categorical.sample(key)[:, 0]), None

    def compute_q_values(self, critics: CriticFunction, action: Array) -> Array:
        q_values = critics(jnp.zeros((len(action), 0)))
        return jnp.where(self._actions.encode_one_hot(action)[None], q_values, 0).sum(-1)

    def estimate_value(
        self,
        critics: CriticFunction,
        outputs: Outputs,
        mask: Mask,
        key: PRNGKeyArray,
        *,
        is_target: bool,
    ) -> tuple[Array, Array]:
        categorical, q_values = (
            self._make_distribution(outputs, mask),
            critics(jnp.zeros((len(outputs), 0))),
        )
        probabilities = jnp.exp(categorical.log_probabilities[:, 0])
        # The minimum over critics would discourage all untried actions, so the mean is used.
        return (probabilities * q_values.mean(0)).sum(-1), categorical.compute_entropy()

    def compute_max_discrete_entropy(self, mask: Mask) -> Array:
        return self._make_distribution(
            jnp.zeros((len(mask), self.output_size)), mask
        ).compute_max_entropy()


class MixedActionHead:
    """Independent categorical components, followed by the outputs of `continuous_head`.

    Critics receive an action as one-hot vectors followed by its continuous values. The gradient
    of the one-hot vectors is that of a Gumbel-softmax sample at `gumbel_temperature`.
    """

    def __init__(
        self,
        codec: ActionCodec,
        continuous_head: ContinuousActionHead,
        gumbel_temperature: float,
        *,
        straight_through: bool,
    ):
        if not codec.is_bounded.all():
            raise UsageError(
                f"actions require finite bounds, got {codec.space}; declare the range to explore"
            )
        self.codec, self._continuous_head = codec, continuous_head
        self._gumbel_temperature, self._straight_through = gumbel_temperature, straight_through
        self._logit_count = sum(codec.sizes)
        self.output_size = self._logit_count + continuous_head.output_size

    def _split_outputs(self, outputs: Outputs, mask: Mask) -> tuple[MultiCategorical, Outputs]:
        logits, continuous_outputs = (
            outputs[:, : self._logit_count],
            outputs[:, self._logit_count :],
        )
        return MultiCategorical.from_logits(logits, mask, self.codec.sizes), continuous_outputs

    def _split_key(self, key: PRNGKeyArray) -> tuple[PRNGKeyArray, ...]:
        is_mixed = self._logit_count and self.codec.dimensions
        return tuple(split_key(key)) if is_mixed else (key, key)

    def select_greedy_action(self, outputs: Outputs, mask: Mask) -> Array:
        """Returns the discrete indices followed by the continuous values, as float32."""
        categorical, outputs = self._split_outputs(outputs, mask)
        components = categorical.compute_mode(), self._continuous_head.select_greedy_action(outputs)
        return jnp.concatenate(components, axis=-1, dtype=jnp.float32)

    def sample_action(
        self, outputs: Outputs, mask: Mask, use_uniform: Array, key: PRNGKeyArray
    ) -> Array:
        """Returns an exploratory action with uncorrelated noise, uniform if `use_uniform`."""
        keys = self._split_key(key)
        categorical, _ = self._split_outputs(jnp.where(use_uniform, 0.0, outputs), mask)
        continuous_actions, _ = self._continuous_head.sample_action(
            outputs[:, self._logit_count :], mask, 0.0, use_uniform, keys[1]
        )
        components = categorical.sample(keys[0]), continuous_actions
        return jnp.concatenate(components, axis=-1, dtype=jnp.float32)

    def encode_action(self, action: Array) -> Float[Array, "batch features"]:
        return encode_action_features(self.codec, action[:, 0] if self.codec.is_index else action)

    def sample_relaxed_action(
        self, outputs: Outputs, mask: Mask, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        """Returns the features of a reparameterised action sample, and the entropy, [batch]."""
        keys, (categorical, outputs) = self._split_key(key), self._split_outputs(outputs, mask)
        one_hot_vectors = categorical.sample_relaxed(
            keys[0], self._gumbel_temperature, self._straight_through
        )
        components = [
            one_hot_vectors[:, index, :size] for index, size in enumerate(self.codec.sizes)
        ]
        continuous_actions, entropy = self._continuous_head.sample_reparameterised(outputs, keys[1])
        features = jnp.concatenate([*components, continuous_actions], axis=-1)
        return features, categorical.compute_entropy() + entropy

    def compute_max_discrete_entropy(self, mask: Mask) -> Array:
        return self._split_outputs(jnp.zeros(mask.shape), mask)[0].compute_max_entropy()

    def compute_mean_square(self, outputs: Outputs, mask: Mask) -> Float[Array, " batch"]:
        """Returns the mean square of the legal logits and the pre-tanh means."""
        output_mask = jnp.pad(mask, ((0, 0), (0, self.codec.dimensions)), constant_values=np.True_)
        return jnp.mean(outputs[:, : self.codec.feature_size] ** 2, axis=-1, where=output_mask)
