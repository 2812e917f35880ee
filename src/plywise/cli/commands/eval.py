"""`plywise eval`."""

import statistics
from collections.abc import Sequence

from plywise.cli.command import (
    CommandResult,
    add_policy_arguments,
    make_parser,
    parse_policy_arguments,
)
from plywise.evaluation.results import EvaluationOptions


def run_eval_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("eval")
    add_policy_arguments(parser, opponent=True)
    options = parse_policy_arguments(parser, "evaluation options", EvaluationOptions, arguments)

    from plywise.evaluation.api import evaluate_run

    result = evaluate_run(**options)
    returns = result.returns
    text = f"mean return {result.mean:.5g} over {len(returns)} episodes"
    if (standard_error := result.standard_error) is not None:
        text += (
            f" (standard error {standard_error:.2g}, from {min(returns):.5g} to {max(returns):.5g})"
        )
    text += f", with the policy from step {result.policy_steps:,}"
    for key, mean in (result.final_info or {}).items():
        text += f"\nmean final {key}: {mean:.5g}"
    for team, team_returns in (result.team_returns or {}).items():
        text += f"\nteam {team}: {statistics.fmean(team_returns):.5g}"
    for agent, agent_returns in (result.agent_returns or {}).items():
        text += f"\n  {agent}: {statistics.fmean(agent_returns):.5g}"
    for player_order, record in (result.seats or {}).items():
        text += (
            f"\nmoving {player_order}: {record.wins} wins, {record.draws} draws, {record.losses} "
            "losses"
        )
    if result.distinct_games is not None and result.distinct_games <= 2 < len(returns):
        text += f"\nonly {result.distinct_games} distinct games; --opening-moves varies them"
    if result.cut:
        text += f"\n{result.cut} episodes were truncated; --max-steps sets the limit"
    return CommandResult(result.to_json(), text)
