"""Candidate actions at a search node: all actions, or a sample (Hubert et al., 2021)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.core.action_codec import ActionCodec
from plywise.core.prng import sample_normal, split_key
from plywise.maths.distributions import Gaussian, MultiCategorical

Outputs = Float[Array, "batch outputs"]
BranchValues = Float[Array, "batch branches"]


class ActionCandidates(NamedTuple):
    logits: BranchValues
    action_mask: Bool[Array, "batch branches"] | None
    candidates: Float[Array, "batch branches action"] | None
    """The sampled actions, with continuous values before tanh."""


class EnumeratedActions:
    def __init__(self, codec: ActionCodec):
        (self.output_size,) = codec.sizes

    def propose_candidates(
        self, outputs: Outputs, mask: Array | None, key: PRNGKeyArray | None
    ) -> ActionCandidates:
        return ActionCandidates(outputs, mask, None)

    def get_action(self, candidates: None, branch_index: Int[Array, " batch"]) -> Array:
        return branch_index

    def compute_loss(
        self, outputs: Outputs, target: BranchValues, candidates: None, key: PRNGKeyArray
    ) -> Array:
        return -(target * jax.nn.log_softmax(outputs)).sum(-1)


class SampledActions:
    """Sampled MuZero. All samples but one come from the policy, so the search prior is uniform."""

    def __init__(self, codec: ActionCodec, sample_count: int, entropy_weight: float):
        self._codec, self._sample_count, self._entropy_weight = codec, sample_count, entropy_weight
        self._logit_count = sum(codec.sizes)
        self.output_size = self._logit_count + 2 * codec.dimensions

    def _make_distributions(
        self, outputs: Outputs, mask: Array | None = None
    ) -> tuple[MultiCategorical, Gaussian]:
        logits, gaussian_outputs = outputs[:, : self._logit_count], outputs[:, self._logit_count :]
        mask = jnp.ones(logits.shape, bool) if mask is None else mask
        return MultiCategorical.from_logits(logits, mask, self._codec.sizes), Gaussian.from_outputs(
            gaussian_outputs
        )

    def propose_candidates(
        self, outputs: Outputs, mask: Array | None, key: PRNGKeyArray | None
    ) -> ActionCandidates:
        """Samples candidate actions from the policy with `outputs`.

        If `key` is None, every row uses the same fixed noise, and the first candidate is the mode.
        """
        categorical, (mean, log_std) = self._make_distributions(outputs, mask)
        sample_shape = 1 if key is None else len(outputs), self._sample_count
        gumbel_key, normal_key = split_key(jax.random.key(0) if key is None else key)
        gumbel_noise = jax.random.gumbel(
            gumbel_key, sample_shape + categorical.legal_mask.shape[1:]
        )
        normal_noise = sample_normal(normal_key, sample_shape + mean.shape[1:])
        if key is None:
            gumbel_noise, normal_noise = gumbel_noise.at[:, 0].set(0), normal_noise.at[:, 0].set(0)
        discrete_actions = (categorical.log_probabilities[:, None] + gumbel_noise).argmax(-1)
        continuous_actions = Gaussian(mean[:, None], log_std[:, None]).transform_noise(normal_noise)
        if key is not None:
            # The last candidate is independent of the policy, which could otherwise never leave a
            # saturated action bound.
            continuous_actions = continuous_actions.at[:, -1].set(normal_noise[:, -1])
        logits = jnp.zeros((len(outputs), self._sample_count))
        return ActionCandidates(
            logits, None, self._codec.join_components(discrete_actions, continuous_actions)
        )

    def get_action(self, candidates: Array, branch_index: Int[Array, " batch"]) -> Array:
        selected_candidates = jnp.take_along_axis(
            candidates, branch_index[:, None, None], axis=1, mode="clip"
        )
        discrete_actions, continuous_actions = self._codec.split_components(
            selected_candidates[:, 0]
        )
        return self._codec.join_components(discrete_actions, jnp.tanh(continuous_actions))

    def compute_loss(
        self, outputs: Outputs, target: BranchValues, candidates: Array, key: PRNGKeyArray
    ) -> Array:
        """Returns the cross-entropy with `target` over `candidates`, minus the entropy bonus."""
        categorical, gaussian = self._make_distributions(outputs)

        def compute_log_probability(candidate: Array) -> Array:
            discrete_actions, continuous_actions = self._codec.split_components(candidate)
            return categorical.compute_log_probability(
                discrete_actions
            ) + gaussian.compute_log_probability(continuous_actions)

        # The entropy is computed after tanh, so it also penalises a saturated mean.
        entropy = categorical.compute_entropy() - gaussian.sample_squashed(key)[1]
        log_likelihood = (target * jax.vmap(compute_log_probability, 1, 1)(candidates)).sum(-1)
        return -log_likelihood - self._entropy_weight * entropy
