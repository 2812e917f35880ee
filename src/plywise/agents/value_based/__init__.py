"""Value-based agents for discrete actions: DQN and PQN."""
