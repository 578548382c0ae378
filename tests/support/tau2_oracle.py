"""Runs in τ²-bench's own Python, with nothing of ours: what the benchmark itself makes of things.

python tau2_oracle.py db|airline_db|pass_hat < QUESTION
"""

import json
import sys

from loguru import logger

logger.remove()

from tau2.data_model import simulation  # noqa: E402
from tau2.data_model.message import AssistantMessage, ToolCall  # noqa: E402
from tau2.environment.environment import EnvironmentInfo  # noqa: E402
from tau2.evaluator.evaluator_env import EnvironmentEvaluator  # noqa: E402
from tau2.metrics.agent_metrics import compute_metrics  # noqa: E402
from tau2.registry import registry  # noqa: E402


def tasks_of(domain):
    return {task.id: task for task in registry.get_tasks_loader(domain)(None)}


def db(episodes, domain="retail"):
    """For each pair of a task's id and some actions, the database reward."""
    tasks, construct = tasks_of(domain), registry.get_env_constructor(domain)
    for name, actions in episodes:
        environment, messages = construct(), []
        for number, action in enumerate(actions):
            call = ToolCall(id=str(number), name=action["name"], arguments=action["arguments"])
            messages += [
                AssistantMessage(role="assistant", tool_calls=[call]),
                environment.get_response(call),
            ]
        yield EnvironmentEvaluator.calculate_reward(
            construct, tasks[name], messages
        ).db_check.db_reward


def pass_hat(rewards):
    """From each retail task's rewards, pass^k by k."""
    runs = [
        simulation.SimulationRun(
            id=f"{name}-{trial}",
            task_id=name,
            trial=trial,
            start_time="",
            end_time="",
            duration=0,
            termination_reason="user_stop",
            reward_info=simulation.RewardInfo(reward=reward),
            messages=[],
        )
        for name, own in rewards.items()
        for trial, reward in enumerate(own)
    ]
    info = simulation.Info(
        git_commit="",
        num_trials=len(runs) // len(rewards),
        max_steps=200,
        max_errors=10,
        user_info=simulation.UserInfo(implementation="script"),
        agent_info=simulation.AgentInfo(implementation="script"),
        environment_info=EnvironmentInfo(domain_name="retail", policy=""),
    )
    tasks = [task for name, task in tasks_of("retail").items() if name in rewards]
    return compute_metrics(
        simulation.Results(info=info, tasks=tasks, simulations=runs)
    ).pass_hat_ks.items()


KINDS = {"db": db, "airline_db": lambda episodes: db(episodes, "airline"), "pass_hat": pass_hat}
print(json.dumps(list(KINDS[sys.argv[1]](json.load(sys.stdin)))))
