"""MERLIN (Wayne et al., 2018): a predictor writes an external memory, which the actor reads."""

import dataclasses
from typing import Any, ClassVar, Literal

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.on_policy.agent import OnPolicyAgent
from plywise.agents.on_policy.merlin_networks import MerlinEncoder
from plywise.agents.on_policy.networks import AbstractActorCritic
from plywise.agents.on_policy.ppo import PPO
from plywise.agents.on_policy.state import OnPolicyActorState
from plywise.core.agent import Agent, AgentRequirements, Decision
from plywise.core.errors import attribute_errors_to
from plywise.core.options import option, override_default, parse_mapping, validate_option
from plywise.core.prng import sample_normal, split_key
from plywise.core.spec import Spec
from plywise.networks.ensemble import Ensemble
from plywise.networks.mlp import MLP


@dataclasses.dataclass(frozen=True, kw_only=True)
class MERLIN(PPO, fixed={"recurrent": True, "network": None}):
    """PPO with an external memory written by a predictive model, for long-term dependencies."""

    # The actor and the critic read one latent, so neither can have entries of its own.
    requirements: ClassVar[AgentRequirements] = AgentRequirements()

    latent_size: int = option(
        16, "size of the latent of each step, and of each external memory row", low=1
    )
    memory_rows: int = option(64, "number of rows in the external memory", low=2, high=10_000)
    read_heads: int = option(
        3, "number of read heads of the predictor; the actor has one additional head", low=1
    )
    memory_reads: bool = option(
        True, "enables reads of the external memory; --no-memory-reads zeroes them, as an ablation"
    )
    predictor_weight: float = option(
        0.1, "coefficient of the memory-based predictor's total loss", above=0
    )
    decoder_weight: float = option(
        10.0, "coefficient of each decoder's reconstruction loss within the predictor loss", above=0
    )
    decoder_weights: dict[str, Any] = option(
        {}, "overrides of decoder_weight by field name, as a JSON object"
    )
    hidden_sizes: tuple[int, ...] = override_default(PPO, "hidden_sizes", (64,))
    epochs: int = override_default(PPO, "epochs", 4)
    learning_rate: float = override_default(PPO, "learning_rate", 2e-3)
    fit_value_bias: bool = override_default(PPO, "fit_value_bias", False)
    entropy_weight: float | Literal["auto"] = override_default(PPO, "entropy_weight", 0.01)

    def _convert_values(self) -> None:
        weights = parse_mapping(self.decoder_weights, "decoder_weights", '{"action": 1}')
        with attribute_errors_to("decoder_weights"):
            weights = {
                name: validate_option(f"decoder_weights[{name!r}]", weight, float, low=0)
                for name, weight in weights.items()
            }
        object.__setattr__(self, "decoder_weights", weights)
        super()._convert_values()

    def build(self, spec: Spec) -> Agent:
        agent = MerlinAgent(
            self,
            spec,
            self.compute_policy_loss,
            network_class=MerlinNetwork,
            epochs=self.epochs,
            batch_size=self.batch_size,
        )
        return add_curiosity(agent, self, spec)


class MerlinNetwork(AbstractActorCritic):
    """MERLIN's actor and critic heads.

    The actor's input is the latent, its recurrent state and its memory readout. The critic's input
    is the latent.
    """

    encoder: MerlinEncoder  # type: ignore[assignment]
    actor: MLP
    critic: Ensemble
    _predictor_weight: float = eqx.field(static=True)
    _decoder_weights: tuple[float, ...] = eqx.field(static=True)
    """One per decoder, in the order of `encoder.decoders`."""

    def __init__(self, options: MERLIN, spec: Spec, *, has_actor: bool, has_critic: bool):
        super().__init__(options, spec, has_actor=has_actor, has_critic=has_critic)
        options.require_one_player(spec)
        self.encoder, hidden_sizes = MerlinEncoder(options, spec), options.hidden_sizes
        input_size = 2 * options.latent_size + options.memory_size
        output_size = sum(spec.actions.sizes) + spec.actions.dimensions
        self.actor = MLP(
            [input_size, *hidden_sizes, output_size], options.activation, output_scale=0.0
        )
        self.critic = Ensemble(
            [options.latent_size, *hidden_sizes, 1], 1, options.activation, output_scale=0.0
        )
        self._predictor_weight = options.predictor_weight
        self._decoder_weights = tuple(
            options.decoder_weights.get(name, options.decoder_weight)
            for name in self.encoder.decoders
        )

    def apply_heads(self, features: Array) -> tuple[Array, Array]:
        step_features = self.encoder.feature_layout.unpack_tree(features)
        actor_outputs = self.actor.apply_to_rows(step_features.actor_input)
        return actor_outputs, self.critic(step_features.latent)[0, :, 0]

    def get_critic_ensemble(self) -> Ensemble:
        return self.critic

    def compute_auxiliary_losses(self, features: Array) -> dict[str, Array]:
        step_features = self.encoder.feature_layout.unpack_tree(features)
        terms = {"loss/divergence": step_features.kl_divergence}
        for name, weight, errors in zip(
            self.encoder.decoders,
            self._decoder_weights,
            step_features.reconstruction_losses.T,
            strict=True,
        ):
            terms[f"loss/decoding/{name}"] = weight * errors
        return {name: self._predictor_weight * x for name, x in terms.items()}


class MerlinAgent(OnPolicyAgent):
    options: MERLIN

    def act(
        self,
        policy: OnPolicyActorState,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        """Stores the latent noise in the carry, so that `learn` reproduces the same latent."""
        if explore:
            (recurrent_carry,), (noise_key, key) = carry, split_key(key)
            latent_size = self.options.latent_size
            noise = sample_normal(noise_key, (len(observation), latent_size))
            carry = (
                recurrent_carry._replace(
                    action=recurrent_carry.action.at[:, -latent_size:].set(noise)
                ),
            )
        return super().act(policy, carry, observation, action_mask, key, explore=explore)
