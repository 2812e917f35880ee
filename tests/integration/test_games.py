"""Two-player games: planning, evaluation opponents and rejection of invalid games."""

import jax
import numpy as np
import pgx
import probe_games
import pytest
from probe_envs import SMALL_MUZERO, PgxNim, RandomWalkEnv
from probe_games import Nim

import plywise
from plywise import AlphaZero, UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.envs.factory import EnvFactory
from plywise.inference.policy import Policy


def make_untrained_alphazero(env, **options):
    with EnvFactory(env, {}) as env_factory:
        agent = AlphaZero(hidden_sizes=(8,), **options).build(env_factory.spec)
        return Policy(agent, env_factory.spec, jax.jit(agent.init_policy)(wrap_key(DUMMY_KEY)))


@pytest.mark.parametrize("search", ["gumbel", "puct"])
def test_untrained_search_finds_the_winning_move_in_a_custom_game(search):
    policy, game = make_untrained_alphazero(Nim, search=search, simulations=100), Nim()
    assert [policy.plan(game, [stones]) + 1 for stones in (5, 4, 2, 1)] == [2, 1, 2, 1]
    with pytest.raises(UsageError, match="game is over"):
        policy.plan(game, [0])
    with pytest.raises(UsageError, match="observation_space"):
        policy.plan(Nim(7), [7])


def test_planning_in_pgx_and_pettingzoo_blocks_a_line_without_mutating_the_game():
    module = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    env, game = module.env(), pgx.make("tic_tac_toe")
    env.reset(seed=0)
    state, step = jax.jit(game.init)(jax.random.key(0)), jax.jit(game.step)
    for move in (8, 4, 7):
        env.step(move)
        state = step(state, move)
    assert make_untrained_alphazero("pgx/tic_tac_toe", simulations=200).plan(game, state) == 6
    assert make_untrained_alphazero(module.env, simulations=200).plan(env) == 6
    assert np.flatnonzero(env.unwrapped.board.squares).tolist() == [4, 7, 8]
    env.step(6)
    assert env.agent_selection == "player_1"


def test_muzero_trains_on_a_pettingzoo_aec_game():
    pytest.importorskip("pettingzoo")
    options = SMALL_MUZERO | {"steps": 100, "eval_rollouts": 2}
    run = plywise.train("muzero", "pettingzoo/classic.tictactoe_v3", **options)
    assert 5 <= run.history[-1]["replay/mean_length"] <= 9
    assert 0 <= run.history[-1]["eval/score_against_rollouts"] <= 1


@pytest.mark.parametrize("game", [Nim, PgxNim], ids=["in Python", "compiled"])
def test_rollout_opponent_plays_a_small_game_optimally(game):
    def select_optimal_move(observation):
        return max(0, int(np.argmax(observation)) % 3 - 1)

    kwargs = {"env_kwargs": {"stones": 7}, "episodes": 6}
    result = plywise.evaluate(
        select_optimal_move, game, opponent="rollouts", rollouts=300, **kwargs
    )
    assert result.seats == {"first": (3, 0, 0), "second": (0, 0, 3)}


def test_evaluation_searches_only_when_plan_is_set():
    policy, options = make_untrained_alphazero(Nim), {"opponent": "perfect", "episodes": 2}
    assert plywise.evaluate(policy, Nim, **options).seats["first"].losses == 1
    search_result = plywise.evaluate(policy, Nim, plan=True, simulations=100, **options)
    assert search_result.seats["first"].wins == 1
    with pytest.raises(UsageError, match="simulations has no effect"):
        plywise.evaluate(policy, Nim, simulations=100)


@pytest.mark.parametrize("algorithm", ["muzero", "alphazero"])
@pytest.mark.parametrize(
    ("game", "message"),
    [
        (probe_games.MutatingGame, "MutatingGame.play changed its state in place"),
        (probe_games.NoLegalMoveGame, r"NoLegalMoveGame.legal_moves returned no move for \[0\]"),
        (
            probe_games.StochasticGame,
            "StochasticGame.play returned different results .* stochastic",
        ),
        (
            probe_games.MaskReturningGame,
            "MaskReturningGame.legal_moves must return distinct integers",
        ),
        (probe_games.BooleanOutcomeGame, "BooleanOutcomeGame.outcome must be None or a number"),
        (probe_games.NoObservationGame, "NoObservationGame.observe must return finite values"),
        (probe_games.HiddenStateGame, "HiddenStateGame.* hidden information or stochastic"),
        ("pgx/2048", "does not support pgx/2048: .* stochastic"),
    ],
)
def test_invalid_game_is_rejected_before_anything_is_written(algorithm, game, message, tmp_path):
    with jax.numpy_rank_promotion("allow"), pytest.raises(UsageError, match=message):
        plywise.train(algorithm, game)
    assert not list(tmp_path.iterdir())


def test_alphazero_rejects_a_stochastic_environment_by_name():
    with pytest.raises(UsageError, match="RandomWalkEnv> is stochastic"):
        plywise.train("alphazero", RandomWalkEnv)


def test_user_exception_during_search_keeps_its_type():
    class RaisingGame(Nim):
        def play(self, state, move):
            if state[0] < 4:
                raise ZeroDivisionError
            return super().play(state, move)

    with pytest.raises(ZeroDivisionError):
        make_untrained_alphazero(Nim).plan(RaisingGame(), [5])
