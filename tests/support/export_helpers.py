"""Runs exported files without plywise, and computes the outputs expected of a planner's export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import plywise
from plywise.networks.observation_encoder import encode_action_features

CLIENT_PATH = Path(__file__).resolve().with_name("export_client.py")


def run_exports_in_subprocess(inputs_by_path):
    """Returns the outputs of each exported file, from a process that cannot import plywise."""
    for path, inputs in inputs_by_path.items():
        np.savez(f"{path}.inputs.npz", **inputs)
    jobs = json.dumps([(str(path), f"{path}.inputs.npz") for path in inputs_by_path])
    subprocess.run([sys.executable, "-I", CLIENT_PATH, jobs], check=True)
    return {path: dict(np.load(f"{path}.npz")) for path in inputs_by_path}


def compute_network_outputs(policy, observations, actions):
    """Returns an (inputs, expected outputs) pair per exported network of a PETS or MuZero agent."""
    inputs, agent, weights = {"observation": observations}, policy.agent, policy.weights
    if isinstance(agent.options, plywise.PETS):
        prediction = policy.model.predict(observations, actions)
        return [(inputs | {"action": actions}, prediction._asdict())]
    parameters = agent.layout.unflatten_parameters(weights.parameters)
    scale, codec = agent.get_reward_scale(weights), policy.spec.actions

    def predict_heads(latent):
        outputs, value = agent.predict_policy_value(parameters, latent)
        head = {"logits": outputs} if codec.is_index else {"mean": outputs[:, : codec.dimensions]}
        return head | {"value": value / scale}

    latent = parameters.apply_representation(weights.statistics, observations)
    features = encode_action_features(codec, np.array(list(map(codec.encode_action, actions))))
    next_latent, reward = parameters.apply_dynamics(latent, features)
    dynamics_outputs = {
        "next_latent": next_latent.T,
        "reward": agent.reward_support.decode_value(reward) / scale,
    }
    return [
        (inputs, {"latent": latent.T} | predict_heads(latent)),
        ({"latent": latent.T, "action": actions}, dynamics_outputs | predict_heads(next_latent)),
    ]
