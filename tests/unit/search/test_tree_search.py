"""PUCT and Gumbel search against mctx and hand-computed values."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
import pytest
import scipy.stats
import tic_tac_toe as rules

from plywise import UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.search import Root, Step, gumbel, parallel_backup, puct, reductions, simulation
from plywise.search.gumbel_search import make_halving_schedule
from plywise.search.noise import sample_log_gamma

KEY = jax.random.key(0)
NOISELESS_SEARCHES = {
    "puct": partial(puct, noise_fraction=0.0, temperature=0.0),
    "gumbel": partial(gumbel, noise_scale=0.0),
}
parametrize_searches = pytest.mark.parametrize("search_name", NOISELESS_SEARCHES)


def make_random_problem(batch_size, action_count, discount, masked, seed=0):
    """Returns the root and step function of a 97-state tabular MDP, shared by both searches."""
    generator = np.random.default_rng(seed)
    logits, rewards = np.float32(generator.normal(size=(2, 97, action_count)))
    values = np.float32(generator.normal(size=97))
    successors = np.int32(generator.integers(97, size=(97, action_count)))
    masks = generator.random((97, action_count)) < 0.6
    masks[np.arange(97), generator.integers(action_count, size=97)] = True
    state = np.arange(batch_size, dtype=np.int32)
    root = Root(logits[state], values[state], state, masks[state] if masked else None)
    root, logits, rewards, values, successors, masks = jax.device_put(
        (root, logits, rewards, values, successors, masks)
    )

    def step(state, action, key):
        next_state = successors[state, action]
        discounts = jnp.where(next_state % 11 == 0, 0.0, discount)
        mask = masks[next_state] if masked else None
        return Step(
            logits[next_state],
            values[next_state],
            rewards[state, action],
            discounts,
            next_state,
            mask,
        )

    return root, step


def run_jitted_search(search, root, step, **options):
    """Runs `search` as one program, which compiles faster than its operations do one by one."""
    return jax.jit(lambda root: search(root, step, key=KEY, **options))(root)


def force_parallel_backup(monkeypatch):
    """Makes searches on a CPU use the backup for accelerators."""
    monkeypatch.setattr(simulation, "_expand_trees_on_cpu", simulation._expand_trees_on_accelerator)


def run_mctx(search_name, root, step, simulations):
    def apply_model(_, key, action, state):
        result = step(state, action, key)
        logits = result.logits
        if result.action_mask is not None:
            logits = jnp.where(result.action_mask, logits, -1e9)
        return mctx.RecurrentFnOutput(
            reward=result.reward, discount=result.discount, prior_logits=logits, value=result.value
        ), result.state

    policy = {
        "puct": partial(mctx.muzero_policy, dirichlet_fraction=0.0),
        "gumbel": partial(mctx.gumbel_muzero_policy, gumbel_scale=0.0),
    }[search_name]
    mctx_root = mctx.RootFnOutput(prior_logits=root.logits, value=root.value, embedding=root.state)
    invalid_actions = None if root.action_mask is None else ~root.action_mask
    with jax.numpy_rank_promotion("allow"):

        @jax.jit
        def run_search(root, invalid_actions):
            output = policy((), KEY, root, apply_model, simulations, invalid_actions)
            return output, output.search_tree.summary()

        return run_search(mctx_root, invalid_actions)


@parametrize_searches
@pytest.mark.parametrize(
    ("batch_size", "action_count", "simulations", "discount", "masked"),
    [(1, 2, 50, 0.99, False), (16, 9, 32, -1.0, True), (8, 40, 100, 0.9, True)],
)
@pytest.mark.slow
def test_both_backups_match_mctx(
    search_name, batch_size, action_count, simulations, discount, masked, monkeypatch
):
    root, step = make_random_problem(batch_size, action_count, discount, masked)
    search = NOISELESS_SEARCHES[search_name]
    expected, summary = run_mctx(search_name, root, step, simulations)
    sequential_output = run_jitted_search(search, root, step, simulations=simulations)
    force_parallel_backup(monkeypatch)
    for actual in sequential_output, run_jitted_search(search, root, step, simulations=simulations):
        np.testing.assert_array_equal(actual.visits, summary.visit_counts)
        np.testing.assert_allclose(actual.value, summary.value, atol=1e-4)
        np.testing.assert_allclose(actual.action_values, summary.qvalues, atol=1e-4)
        np.testing.assert_allclose(actual.policy, expected.action_weights, atol=1e-4)
        if search_name == "gumbel":
            np.testing.assert_array_equal(actual.action, expected.action)


@pytest.mark.slow
def test_parallel_backup_is_exact_for_a_path_of_maximum_depth(monkeypatch):
    simulations, discount = 49, -0.9

    def step(depth, action, key):
        return Step(jnp.zeros((1, 1)), jnp.cos(depth), depth, jnp.full(1, discount), depth + 1)

    force_parallel_backup(monkeypatch)
    root = Root(jnp.zeros((1, 1)), jnp.zeros(1), jnp.zeros(1))
    actual = run_jitted_search(NOISELESS_SEARCHES["puct"], root, step, simulations=simulations)
    depths = np.arange(simulations)
    returns = np.cumsum(depths * discount**depths) + discount ** (depths + 1) * np.cos(depths)
    assert actual.value[0] == pytest.approx(returns.sum() / (simulations + 1), abs=1e-5)


@pytest.mark.slow
def test_backups_agree_when_paths_cross_the_shallow_depth(monkeypatch):
    root, step = make_random_problem(4, 3, -0.9, masked=True)
    search = partial(run_jitted_search, NOISELESS_SEARCHES["puct"], root, step, simulations=60)
    expected = search()
    force_parallel_backup(monkeypatch)
    monkeypatch.setattr(parallel_backup, "SHALLOW_DEPTH", 3)
    monkeypatch.setattr(parallel_backup, "MAX_UNCONDITIONAL_SCORES", 0)
    actual = search()
    np.testing.assert_array_equal(actual.visits, expected.visits)
    np.testing.assert_allclose(actual.action_values, expected.action_values, atol=1e-5)


@parametrize_searches
def test_cuda_program_has_only_the_simulation_loop_and_bounded_memory(search_name):
    root, step = make_random_problem(97, 7, 0.9, masked=True)
    root = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1024, *x.shape[1:]), x.dtype), root)
    search = partial(
        {"puct": puct, "gumbel": gumbel}[search_name], step=step, key=KEY, simulations=800
    )
    traced_program = jax.jit(search).trace(root)
    assert "xla_cpu" in traced_program.lower(lowering_platforms=("cpu",)).as_text()
    text = traced_program.lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu" not in text and "callback" not in text
    (loop_condition,) = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do", text, re.DOTALL)
    assert "dense<800>" in loop_condition and loop_condition.count("stablehlo.compare") == 1
    shapes = set(re.findall(r"tensor<([\dx]+)x[fi]32>", text))
    assert max(4 * np.prod(list(map(int, shape.split("x")))) for shape in shapes) < 600e6


@pytest.mark.slow
def test_search_supports_vmap_and_grad():
    root, step = make_random_problem(3, 4, 0.9, masked=True)

    @jax.jit
    def run_search(key, scale=1.0):
        return gumbel(root._replace(logits=scale * root.logits), step, key=key, simulations=9)

    keys = jax.random.split(KEY, 2)
    np.testing.assert_array_equal(jax.vmap(run_search)(keys).visits[1], run_search(keys[1]).visits)
    gradient = jax.grad(lambda scale: scale * (run_search(KEY, scale).policy ** 2).sum())(1.0)
    assert gradient == pytest.approx(float((run_search(KEY).policy ** 2).sum()), rel=1e-5)


@parametrize_searches
@pytest.mark.parametrize(("action_count", "simulations"), [(1, 3), (2, 1), (510, 4), (4672, 4)])
@pytest.mark.slow
def test_extreme_action_and_simulation_counts_are_supported(search_name, action_count, simulations):
    root, step = make_random_problem(2, action_count, 0.9, masked=False)
    actual = run_jitted_search(NOISELESS_SEARCHES[search_name], root, step, simulations=simulations)
    assert actual.visits.sum(1).tolist() == [simulations] * 2
    np.testing.assert_allclose(actual.policy.sum(1), 1, atol=1e-5)


@pytest.mark.slow
def test_backup_matches_hand_computed_values():
    def step(depth, action, key):
        unit_value = jnp.ones(1)
        return Step(jnp.zeros((1, 1)), 4 * unit_value, (depth + 1.0), -0.5 * unit_value, depth + 1)

    actual = NOISELESS_SEARCHES["puct"](
        Root(jnp.zeros((1, 1)), jnp.float32([2]), jnp.zeros(1)), step, key=KEY, simulations=2
    )
    # The returns are 1 - 0.5 * 4 = -1 and 1 - 0.5 * (2 - 0.5 * 4) = 1; the root's own value is 2.
    assert actual.value[0] == pytest.approx(2 / 3)
    # The child's value is the mean of 4 and 0.
    assert actual.action_values[0, 0] == pytest.approx(1 - 0.5 * 2)


@pytest.mark.parametrize("search", [puct, gumbel])
@pytest.mark.slow
def test_noise_never_selects_an_illegal_action_at_any_depth(search):
    def step(legal_action, action, key):
        # The prior prefers illegal actions, and taking one makes the value NaN.
        mask = jax.nn.one_hot((legal_action + 1) % 4, 4, dtype=bool)
        reward = jnp.where(action == legal_action, -1.0, jnp.nan)
        return Step(-200.0 * mask, reward, reward, jnp.ones(4), (legal_action + 1) % 4, mask)

    root = Root(-200 * jnp.eye(4), jnp.zeros(4), jnp.arange(4), jnp.eye(4, dtype=bool))
    actual = search(root, step, key=KEY, simulations=12)
    assert actual.action.tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(actual.policy, np.eye(4))
    assert np.isfinite(actual.value).all()


@parametrize_searches
@pytest.mark.slow
def test_search_finds_a_win_or_a_forced_block_for_either_player(search_name):
    game = pgx.make("tic_tac_toe")
    # In order: the first player wins, the second wins, the second blocks, the first blocks.
    cases = [([0, 3, 1, 4], 2), ([0, 3, 1, 4, 8], 5), ([0, 4, 1], 2), ([0, 4, 8, 1], 7)]
    states, step_game, initial_state = [], jax.jit(game.step), jax.jit(game.init)(KEY)
    for history, best_move in cases:
        state, board = initial_state, rules.EMPTY_BOARD
        for move in history:
            state, board = step_game(state, jnp.int32(move)), rules.apply_move(board, move)
        assert -rules.compute_value(rules.apply_move(board, best_move)) == rules.compute_value(
            board
        )
        states.append(state)

    def step(state, action, key):
        next_state = jax.vmap(game.step)(state, action)
        reward = next_state.rewards[jnp.arange(4), state.current_player]
        discount = jnp.where(next_state.terminated, 0.0, -1.0)
        return Step(
            jnp.zeros((4, 9)),
            jnp.zeros(4),
            reward,
            discount,
            next_state,
            next_state.legal_action_mask,
        )

    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    root = Root(jnp.zeros((4, 9)), jnp.zeros(4), state, state.legal_action_mask)
    actual = run_jitted_search(NOISELESS_SEARCHES[search_name], root, step, simulations=800)
    assert actual.action.tolist() == [best_move for _, best_move in cases]


def make_constant_problem(prior, batch_size=4000):
    def step(state, action, key):
        zero = jnp.zeros(batch_size)
        return Step(jnp.zeros((batch_size, len(prior))), zero, zero, zero, state)

    return Root(
        jnp.log(jnp.tile(jnp.array(prior), (batch_size, 1))), jnp.zeros(batch_size), ()
    ), step


@pytest.mark.parametrize(
    ("temperature", "expected_fraction"), [(1.0, 0.75), (0.5, 0.9), (0.0, 1.0)]
)
@pytest.mark.slow
def test_puct_samples_visits_at_the_temperature(temperature, expected_fraction):
    actual = puct(
        *make_constant_problem([0.75, 0.25]),
        key=KEY,
        simulations=8,
        noise_fraction=0.0,
        temperature=temperature,
    )
    assert actual.visits[0].tolist() == [6, 2]
    assert (actual.action == 0).mean() == pytest.approx(expected_fraction, abs=0.02)


@pytest.mark.slow
def test_dirichlet_noise_shifts_the_prior_by_noise_fraction():
    actual = puct(*make_constant_problem([1.0, 1e-9]), key=KEY, simulations=100, noise_fraction=0.5)
    assert actual.policy[:, 1].mean() == pytest.approx(0.25, abs=0.02)
    assert actual.policy[:, 1].std() > 0.1


@pytest.mark.slow
def test_gumbel_samples_the_prior_when_all_values_are_equal():
    actual = gumbel(*make_constant_problem([0.6, 0.3, 0.1]), key=KEY, simulations=6, candidates=2)
    np.testing.assert_allclose(np.bincount(actual.action) / 4000, [0.6, 0.3, 0.1], atol=0.025)
    assert ((actual.visits > 0).sum(1) == 2).all()


@pytest.mark.parametrize("concentration", [0.03, 10.0])
def test_log_gamma_samples_follow_the_gamma_distribution(concentration):
    sample = jax.jit(lambda data: sample_log_gamma(wrap_key(data), concentration, (20_000,)))
    result = scipy.stats.kstest(sample(DUMMY_KEY), scipy.stats.loggamma(concentration).cdf)
    assert result.pvalue > 0.001


@pytest.mark.parametrize("size", [33, 64, 82])
def test_blocked_reductions_match_numpy(size):
    # Row `i` has its first maximum at index `i`, and ties at all later indices.
    values = np.float32(np.triu(np.full((size, size), 2)) - 3)
    functions = reductions.compute_sum, reductions.compute_min, reductions.compute_argmax
    total, minimum, indices = jax.jit(lambda x: [reduce(x, 1) for reduce in functions])(values)
    np.testing.assert_array_equal(total[:, 0], values.sum(1))
    np.testing.assert_array_equal(minimum[:, 0], values.min(1))
    np.testing.assert_array_equal(indices, np.arange(size))


def test_halving_schedule_matches_hand_computed_values():
    assert make_halving_schedule(4, 16) == [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]
    assert make_halving_schedule(1, 3) == [0, 1, 2]


def test_invalid_input_is_rejected_by_name():
    root, step = make_random_problem(2, 3, 0.9, masked=False)

    def step_with_column_reward(*arguments):
        return step(*arguments)._replace(reward=jnp.zeros((2, 1)))

    with pytest.raises(UsageError, match=r"Step.reward must have shape \(2,\)"):
        puct(root, step_with_column_reward, key=KEY, simulations=2)
    with pytest.raises(UsageError, match=r"structure, dtypes and shapes of Root\.state"):
        puct(root, lambda *x: step(*x)._replace(state=jnp.zeros(2)), key=KEY, simulations=2)
    with pytest.raises(UsageError, match="simulations"):
        gumbel(root, step, key=KEY, simulations=0)
    with pytest.raises(UsageError, match="noise_fraction"):
        puct(root, step, key=KEY, simulations=2, noise_fraction=2)


@pytest.mark.slow
def test_eager_search_matches_compiled_search():
    search = partial(
        NOISELESS_SEARCHES["puct"], *make_random_problem(2, 3, 0.9, False), key=KEY, simulations=4
    )
    with jax.disable_jit():
        eager_result = search()
    np.testing.assert_array_equal(eager_result.visits, jax.jit(search)().visits)
