"""Resolution of environment names with the `pettingzoo/` prefix."""

import subprocess
import sys
from pathlib import Path

import pytest

from plywise import UsageError
from plywise.envs.factory import EnvFactory
from plywise.envs.registry import list_env_names, needs_user_code

pytest.importorskip("mpe2")


@pytest.mark.parametrize(
    ("name", "player_count", "agent_count"),
    [
        ("classic/tictactoe-v3", 2, 0),
        ("classic/tictactoe_v3", 2, 0),
        ("classic/tictactoe", 2, 0),
        ("classic.tictactoe_v3", 2, 0),
        ("pettingzoo.classic.tictactoe_v3", 2, 0),
        ("classic/rps-v2", 1, 2),
        ("mpe/simple_spread-v4", 1, 3),
        ("mpe2.simple_spread_v4", 1, 3),
    ],
)
def test_registry_ids_and_module_names_are_simulators(name, player_count, agent_count, monkeypatch):
    monkeypatch.setattr("plywise.envs.games.property_detection.HOST_EPISODE_COUNT", 2)
    with EnvFactory(f"pettingzoo/{name}", {}) as envs:
        assert (envs.spec.players, len(envs.spec.agents)) == (player_count, agent_count)
        assert envs.is_simulator and not needs_user_code(envs.name)


def test_module_name_avoids_the_deprecated_import():
    # Python warns only on a module's first import, so this needs a new process.
    code = (
        "from plywise.envs.registry import resolve_env\n"
        "resolve_env('pettingzoo/classic.tictactoe_v3').factory()"
    )
    subprocess.run([sys.executable, "-W", "error:The old environment", "-c", code], check=True)


def test_env_kwargs_reach_a_registered_environment():
    with EnvFactory("pettingzoo/mpe/simple_spread-v4", {"N": 2, "max_cycles": 7}) as envs:
        assert (len(envs.spec.agents), envs.first_env.time_limit) == (2, 7)


def test_id_registered_by_a_module_is_user_code():
    Path("registers_relay.py").write_text(
        "import pettingzoo\n"
        "pettingzoo.register('parallel', 'probes/relay-v0', 'multi_agent_envs:SignallingEnv')"
    )
    with EnvFactory("pettingzoo/registers_relay:probes/relay-v0", {}) as envs:
        assert len(envs.spec.agents) == 3 and not envs.is_simulator
    for name in ("registers_relay:probes/relay-v0", "probes/relay-v0", "mpe.x", "classic/x:y"):
        assert needs_user_code(f"pettingzoo/{name}")


@pytest.mark.parametrize(
    "name", ["classic/tictactoe-v2", "classic.tictactoe_v2", "clasic/tictactoe"]
)
def test_unknown_id_suggests_a_registered_one(name):
    with pytest.raises(UsageError, match="pettingzoo/classic/tictactoe-v3"):
        EnvFactory(f"pettingzoo/{name}", {})


def test_registered_ids_are_listed():
    assert {"pettingzoo/classic/tictactoe-v3", "pettingzoo/mpe/simple-v3"} <= set(list_env_names())
