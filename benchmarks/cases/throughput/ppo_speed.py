"""PPO's throughput against the peer libraries, at equal work."""

from benchmarks.cases.throughput.equal_work import (
    PPO,
    REJAX_PPO,
    compare_workloads,
    format_comparisons,
)

SB3_PPO = {"num_envs": 8, "settings": {"n_steps": 128, "n_epochs": 4, "batch_size": 256}}


def make_gymnax_workload(num_envs):
    """Returns PPO with rollouts of 64 steps, and 4 epochs of 4 minibatches."""
    options = PPO | {"num_envs": num_envs, "rollout_steps": 64, "batch_size": 16 * num_envs}
    job = {"steps": 2**19, "settings": REJAX_PPO | {"num_envs": num_envs, "num_steps": 64}}
    return (
        "ppo",
        "gymnax/CartPole-v1",
        options | {"steps": 2**20, "log_every": 2**17},
        {"rejax": job},
    )


def make_sb3_job(threads, steps, **overrides):
    return SB3_PPO | {"threads": threads, "steps": steps, "timed_from": 1024} | overrides


WORKLOADS = {
    "PPO, CartPole on Gymnasium": (
        *("ppo", "CartPole-v1", PPO | {"steps": 102_400, "log_every": 10_240}),
        {
            "SB3, 1 thread": make_sb3_job(1, 20_480),
            "SBX": make_sb3_job(1, 24_576, timed_from=4096),
        },
    ),
    "PPO, Humanoid": (
        *("ppo", "Humanoid-v5", PPO | {"steps": 10_240, "log_every": 2048}),
        {
            "SBX": make_sb3_job(1, 7168, timed_from=2048),
        },
    ),
    "PPO, CartPole on gymnax, 16 environments": make_gymnax_workload(16),
    "PPO, CartPole on gymnax, 256 environments": make_gymnax_workload(256),
    "PPO, Pong": (
        *("ppo", "ALE/Pong-v5", PPO | {"hidden_sizes": [], "steps": 4096, "log_every": 1024}),
        {"SB3, 2 threads": make_sb3_job(2, 4096)},
    ),
}


def measure_case(quick):
    return {"comparisons": compare_workloads(WORKLOADS, quick)}


def format_result(result):
    return format_comparisons(result["comparisons"])
