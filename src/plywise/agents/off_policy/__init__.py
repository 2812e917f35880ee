"""Off-policy actor-critic agents: DDPG, TD3, SAC and RPC."""
