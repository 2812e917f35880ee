"""Small training options shared by the multi-agent tests."""

SMALL_OPTIONS = {
    "hidden_sizes": [32],
    "batch_size": 64,
    "warmup_steps": 200,
    "num_envs": 2,
    "replay_size": 4000,
}
SMALL_OPTIONS |= {"updates_per_step": 0.5, "eval_every": 0, "log_every": 200, "target_rate": 0.1}
SHORT_RUN_OPTIONS = SMALL_OPTIONS | {"steps": 300, "updates_per_step": 0.1, "eval_episodes": 2}
