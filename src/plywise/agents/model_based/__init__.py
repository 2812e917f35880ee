"""Model-based agents, which learn an environment model and use it to plan or to train a policy."""
