"""The command-line interface: output, exit codes and error messages."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import probe_envs
import pytest
from probe_envs import SMALL_MUZERO, SMALL_SAC, make_cli_flags

from plywise.cli.main import main
from plywise.config.resolution import resolve_train_arguments

ENVS_PATH = Path(probe_envs.__file__)
MUZERO_FLAGS = shlex.join(make_cli_flags(SMALL_MUZERO))
SAC_FLAGS = shlex.join(make_cli_flags(SMALL_SAC))


@pytest.fixture
def run_cli(capsys):
    def run_command(command_line):
        exit_code = main(shlex.split(command_line))
        return exit_code, *capsys.readouterr()

    return run_command


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_help_imports_no_heavy_library():
    script = """
import contextlib, sys
from plywise.cli.command import COMMANDS
from plywise.cli.main import main

main(["--help"])
assert not {"jax", "numpy", "gymnasium"} & set(sys.modules)
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--json", "--help"])
    assert "jax" not in sys.modules, command
"""
    stdout = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert all(command in stdout.decode() for command in ("train", "resume", "eval", "list"))


def test_list_prints_algorithms_presets_and_environments(run_cli):
    listing = json.loads(run_cli("list --json")[1])
    assert "pgx/tic_tac_toe" in listing["algorithms"]["muzero"]["presets"]
    assert {"CartPole-v1", "pgx/connect_four"} <= set(listing["environments"])


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train", "specify an algorithm and an environment"),
        ("train muzro CartPole-v1", "did you mean 'muzero'"),
        ("train muzero cartpole-v1", "did you mean 'CartPole-v1'"),
        ("train muzero pgx/tictactoe", "did you mean 'pgx/tic_tac_toe'"),
        ("train muzero CartPole-v1 --simulation 3", "did you mean '--simulations'"),
        ("train muzero CartPole-v1 --lr 0.1", "did you mean '--learning-rate'"),
        ("resume run --learning-rate 0.1", "learning_rate cannot change"),
        (f"train muzero {ENVS_PATH}:MatchingPennies", "hidden information"),
        ("train muzero CartPole-v1 --discount 1.5", "discount must be at most 1, got 1.5"),
        ("train muzero CartPole-v1 --discount nan", "discount must be finite"),
        ("train muzero CartPole-v1 --discount 1", "set value_limit"),
        ("train muzero CartPole-v1 --steps 2.5", "steps must be an integer"),
        ("train muzero CartPole-v1 --hidden-sizes 8 0", "hidden_sizes must be at least 1"),
        ("train muzero CartPole-v1 --search uct", "'gumbel' or 'puct'"),
        ("train muzero CartPole-v1 --noise-fraction 0.5", "no effect unless search is puct"),
        ("train muzero CartPole-v1 --temperatures 1 0.5", "one step for each temperature"),
        ("train muzero CartPole-v1 --until 9 --eval-episodes 0", "until has no effect"),
        (
            "train muzero CartPole-v1 --eval-opponent perfect",
            "no effect in a single-player environment",
        ),
        ("train muzero CartPole-v1 --checkpoint-every soon", "a duration such as"),
        ("train muzero CartPole-v1 --env-kwargs {a:1}", "must be JSON"),
        ("""train muzero CartPole-v1 --env-kwargs '{"mass": 1}'""", "mass"),
        ("train muzero CartPole-v1 --replay-size 1e12", "GB of memory is free"),
        ("train muzero CartPole-v1 --replay-size 10", "replay_size must be at least"),
        ("train muzero CartPole-v1 --resume", "resume requires `out`"),
        ("train alphazero Pendulum-v1", "requires a Discrete action space"),
        ("train ddpg CartPole-v1", "requires actions that are continuous"),
        ("train ppo pgx/tic_tac_toe", "has 2 players"),
        ("train ppo CartPole-v1 --distribution squashed", "no effect without continuous"),
        ("train ppo CartPole-v1 --entropy-share 0.5", "no effect unless entropy is target"),
        ("train ppo CartPole-v1 --memory-size 8", "no effect unless recurrent"),
        ("train ppo CartPole-v1 --recurrent --sequence-length 256", "multiple of sequence_length"),
        (
            "train ppo CartPole-v1 --image-layout channels_last",
            "on an observation without an image",
        ),
        ("train ppo CartPole-v1 --workers 9", "at most num_envs"),
        ("train ppo pgx/2048 --workers 2", "workers has no effect"),
        ("train ppo CartPole-v1 --seeds 0", "seeds must be at least 1"),
        ("train sac Pendulum-v1 --entropy-share 0.5", "no effect without discrete"),
        ("train td3 Pendulum-v1 --noise-damping 0.5", "no effect unless noise is ou"),
        ("train sac Pendulum-v1 --priority-exponent 0.5", "no effect unless prioritised"),
        ("train muzero pgx/kuhn_poker", "hidden information"),
        (
            f"""train muzero {ENVS_PATH}:PgxNim --env-kwargs '{{"extra_turn_after_two": true}}'""",
            "alternate",
        ),
        (
            f"""train muzero {ENVS_PATH}:PgxNim --env-kwargs '{{"loser_reward": 0}}'""",
            "zero-sum",
        ),
        ("train muzero pgx/sparrow_mahjong", "has 3 players"),
        ("train muzero missing.py:make", "does not exist"),
        (f"train muzero {ENVS_PATH}:CountrEnv", "did you mean 'CounterEnv'"),
        ("train muzero no_such_module:Thing-v0", "No module named 'no_such_module'"),
        ("train --config missing.toml", "could not read missing.toml"),
        ("resume nowhere", "not a run directory"),
        ("eval nowhere", "not a run directory"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(run_cli, command_line, message):
    exit_code, stdout, stderr = run_cli(command_line)
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning-rate = 0.1", "did you mean 'learning_rate'"),
        ("steps = 'many'", "steps must be an integer"),
        ("compile = 0", "compile must be true or false"),
        ("steps = ", "line 3"),
        ("[muzero]\nsimulations = 3", "top level"),
    ],
)
def test_invalid_config_file_is_rejected_with_the_line_number(run_cli, text, message):
    Path("my.toml").write_text(f"algorithm = 'muzero'\nenv = 'CartPole-v1'\n{text}\n")
    exit_code, _, stderr = run_cli("train --config my.toml")
    assert exit_code == 2
    assert message in stderr and "line 3" in stderr


def test_config_with_bom_crlf_and_other_number_formats_gives_the_same_options():
    def resolve_options(content):
        Path("my.toml").write_bytes(content)
        return resolve_train_arguments(None, None, "my.toml", None, None, {})[1].to_record()

    canonical_config = b"algorithm = 'ppo'\nenv = 'Acrobot-v1'\nsteps = 100000\nbatch_size = 1000\n"
    variant_config = (
        canonical_config.replace(b"100000", b"1e5")
        .replace(b"1000", b"1_000")
        .replace(b"\n", b"\r\n")
    )
    assert resolve_options(b"\xef\xbb\xbf" + variant_config) == resolve_options(canonical_config)
    assert type(resolve_options(variant_config)["steps"]) is int


def test_non_empty_output_directory_is_not_modified(run_cli):
    assert run_cli(f"train sac CartPole-v1 --steps 4 {SAC_FLAGS} --out run")[0] == 0
    Path("custom").mkdir()
    Path("custom/config.toml").write_text("user_setting = true")
    original_files = read_all_files()
    for options, message in [
        ("--out run", "already contains a run"),
        (
            "--out run --resume --seed 1",
            "seed is 0 in the stored configuration and 1 in the request",
        ),
        ("--out custom --resume", "already contains config.toml"),
        ("--out custom/config.toml", "cannot use"),
    ]:
        exit_code, _, stderr = run_cli(f"train sac CartPole-v1 --steps 8 {SAC_FLAGS} {options}")
        assert exit_code == 2
        assert message in stderr
    assert read_all_files() == original_files


def test_run_directory_never_executes_user_code_and_stdout_is_valid_json(run_cli):
    Path("custom.py").write_text(
        "from probe_envs import CounterEnv\nprint('imported')\n"
        "def make(length, unused):\n    return CounterEnv(length)\n"
    )
    kwargs = shlex.quote('{"length": 3, "unused": null}')
    stdout = run_cli(
        f"train sac custom.py:make --env-kwargs {kwargs} --steps 4 {SAC_FLAGS} --json"
    )[1]
    run = json.loads(stdout)["out"]
    for command_line in (
        f"eval {run}",
        f"resume {run} --steps 8",
        f"train --config {run}/config.toml",
    ):
        exit_code, stdout, stderr = run_cli(command_line)
        assert (exit_code, "imported" in stdout + stderr) == (2, False)
        assert "custom.py:make" in stderr and "--env" in stderr
    result = json.loads(run_cli(f"eval {run} --env custom.py:make --episodes 2 --json")[1])
    assert result == {
        "mean": 3,
        "standard_error": 0,
        "returns": [3, 3],
        "lengths": [3, 3],
        "cut": 0,
        "policy_steps": 4,
    }
    assert "8 steps" in run_cli(f"resume {run} --env custom.py:make --steps 8")[1]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def reset(self): return [0], {}", "reset(self, *, seed=None"),
        ("def reset(self, seed): return [0]", "reset must return"),
        ("def step(self, action): return [0], 1, False, {}", "step must return"),
        ("def step(self, action): pass", "step must return"),
        ("def step(self, action): return [0], None, False, False, {}", "reward must be a scalar"),
        (
            "def step(self, _): return [0], 1, {'a': False}, False, {}",
            "terminated must be a boolean",
        ),
        ("def __init__(self): import neighbour; neighbour.sizes[0]", "custom.py, line 3"),
    ],
)
def test_error_in_a_custom_environment_is_reported_and_creates_no_run(run_cli, method, message):
    Path("code").mkdir()
    Path("code/neighbour.py").write_text("sizes = []")
    Path("code/custom.py").write_text(
        f"from probe_envs import CounterEnv\nclass CustomEnv(CounterEnv):\n    {method}\n"
    )
    exit_code, _, stderr = run_cli(f"train sac code/custom.py:CustomEnv {SAC_FLAGS} --out run")
    assert exit_code == 2
    assert message in stderr
    assert {path.name for path in Path().glob("run/*")} <= {".lock"}


def test_json_output_excludes_native_stdout_writes():
    Path("custom.py").write_text(
        "import os, probe_envs\nos.write(1, b'noise')\nmake = probe_envs.CounterEnv\n"
    )
    command_line = f"-m plywise train sac custom.py:make --steps 4 {SAC_FLAGS} --json"
    env = os.environ | {"PYTHONPATH": str(ENVS_PATH.parent)}
    process = subprocess.run(
        [sys.executable, *shlex.split(command_line)], capture_output=True, env=env
    )
    assert (json.loads(process.stdout)["steps"], b"noise" in process.stderr) == (4, True)


def test_failed_run_exits_with_1(run_cli):
    kwargs = shlex.quote('{"fault": "reward", "fault_step": 2}')
    exit_code, _, stderr = run_cli(
        f"train sac {ENVS_PATH}:CounterEnv --env-kwargs {kwargs} {SAC_FLAGS}"
    )
    assert exit_code == 1
    assert "non-finite reward (inf) at step 4" in stderr


def test_board_game_results_are_reported_by_player_order_for_each_opponent(run_cli):
    run_cli(f"train muzero pgx/tic_tac_toe --steps 2 {MUZERO_FLAGS} --out one")
    shutil.copytree("one", "two")

    def evaluate_run(options):
        return json.loads(run_cli(f"eval one --episodes 41 --json {options}")[1])

    perfect_result, random_result = evaluate_run("--opponent perfect"), evaluate_run("")
    assert [sum(counts.values()) for counts in perfect_result["seats"].values()] == [21, 20]
    assert [counts["wins"] for counts in perfect_result["seats"].values()] == [0, 0]
    assert random_result["seats"]["first"]["wins"] == random_result["returns"][::2].count(1) > 0
    # Identical policies play the same game in both player orders, with opposite returns.
    self_play_result = evaluate_run("--opponent two")
    assert self_play_result["returns"][0] == -self_play_result["returns"][1]
    assert (
        self_play_result["distinct_games"]
        == 2
        < evaluate_run("--opponent two --opening-moves 2")["distinct_games"]
    )
    assert "moving second:" in run_cli("eval one --episodes 41")[1]
    assert "did you mean 'perfect'" in run_cli("eval one --opponent prefect")[2]


def test_terminal_shows_the_live_progress_display(run_cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stderr = run_cli(f"train sac CartPole-v1 --steps 4 {SAC_FLAGS}")[2]
    assert "4 of 4 steps" in stderr and "evaluations" in stderr and "\x1b[" in stderr
