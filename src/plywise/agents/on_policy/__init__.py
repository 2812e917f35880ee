"""On-policy actor-critic agents: A2C, PPO, TRPO and MERLIN."""
