"""The commands and their flags. It imports none of them, so that `--help` is quick."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollstream import __version__
from rollstream.roles import ROLES

TOPICS = ["tasks", "trajectories", "groups", "samples", "weights", "drops", "metrics", "control"]
TOPICS += ["turns", "keys", "synth", "held_out"]

Add = Callable[[str, str, str], argparse.ArgumentParser]
"""Adds a command, given its name, its `module` or `module:function`, and its summary."""


def parse(argv: list[str]) -> dict[str, Any]:
    """The command's keyword arguments, and under `module` where it is."""
    parser = _parser()
    # Overrides may stand before and after options, which argparse alone does not allow.
    options, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        hint = ". A recipe's key is set as in train.steps=3" if "overrides" in options else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        options.overrides += rest
    return vars(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollstream",
        usage="rollstream [-h] [--version] COMMAND ...",
        description="Asynchronous reinforcement learning for LLM agents, on Kafka.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rollstream {__version__}")
    # argparse cannot put commands under headings, so the epilog lists them.
    commands = parser.add_subparsers(
        required=True, metavar="COMMAND", prog="rollstream", help=argparse.SUPPRESS
    )
    listing: list[str] = []

    def add(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        listing.append(f"  {name:<15}{summary}")
        command = commands.add_parser(name, description=summary)
        command.set_defaults(module=module)
        return command

    for heading, add_commands in (
        ("prepare a recipe", _add_preparing_commands),
        ("start a run", _add_starting_commands),
        ("watch a run", _add_watching_commands),
        ("see whether it learns", _add_learning_commands),
        ("use the results", _add_result_commands),
        ("learn online", _add_online_commands),
    ):
        listing.append(f"{heading}:")
        add_commands(add)
        listing.append("")
    listing.append("`rollstream COMMAND --help` shows a command's options.")
    listing.append("To begin: rollstream init mine && rollstream up mine/recipe.yaml")
    parser.epilog = "\n".join(listing)
    return parser


def _add_preparing_commands(add: Add) -> None:
    init = add("init", "writing:init", "write a recipe, for a sample task or for your data")
    init.add_argument("folder", type=Path, metavar="DIR", help="where to write it")
    init.add_argument("--data", type=Path, metavar="FILE", help="your own rows")
    init.add_argument("--prompt", metavar="COLUMN", help="their prompts (default: found by name)")
    init.add_argument("--answer", metavar="COLUMN", help="their answers (default: found by name)")
    init.add_argument(
        "--own-reward", action="store_true", help="train on them by RL, with a reward.py to change"
    )
    init.add_argument("--model", help="a hub name or a folder")

    areal = add(
        "import-areal", "writing:import_areal", "write the recipe that matches an AReaL config"
    )
    areal.add_argument("config", type=Path, metavar="CONFIG", help="AReaL's YAML file")
    areal.add_argument("--output", type=Path, metavar="RECIPE", help="a new file")

    _takes_recipe(
        add("check", "trying:check", "validate recipe and data, print the plan, start nothing")
    )

    trial = add("try", "trying:trial", "run a few rollouts in this process, to debug a task")
    _takes_recipe(trial)
    trial.add_argument("--groups", type=_positive, default=4, help="tasks to try (default 4)")

    _takes_recipe(
        add("synth", "starting:synth", "write tasks and dialogues; the same command resumes")
    )

    schema = add(
        "schema", "writing:schema", "print a JSON Schema: of producers' records, or of a recipe"
    )
    schema.add_argument("what", choices=["records", "recipe"], nargs="?", default="records")


def _add_starting_commands(add: Add) -> None:
    up = add("up", "starting:up", "run every role of a run; the same command resumes")
    _takes_recipe(up)
    up.add_argument("--fresh", action="store_true", help="set the old run aside and start over")

    run = add("run", "role", "run a single role, on a host of its own")
    run.add_argument("role", choices=ROLES, metavar="ROLE", help=", ".join(ROLES))
    _takes_recipe(run, "a recipe file, or the folder of a run that is up")

    install = add(
        "install", "starting:install", "install SGLang or vLLM in an environment of its own"
    )
    install.add_argument("what", choices=["sglang", "vllm"])
    install.add_argument(
        "folder", type=Path, nargs="?", metavar="FOLDER", help="default: the cache"
    )


def _add_watching_commands(add: Add) -> None:
    dashboard = add("dashboard", "monitor:dashboard", "serve a web page with curves and rollouts")
    _takes_run(dashboard)
    dashboard.add_argument("others", nargs="*", metavar="RUN", help="runs to compare it with")
    dashboard.add_argument("--port", type=_whole, help="default: 8500, or any if that is taken")
    dashboard.add_argument("--host", default="127.0.0.1", help="where to listen")
    dashboard.add_argument(
        "--compare", action="append", default=[], metavar="RUN", help="a run to compare it with"
    )

    status = add("status", "watch:status", "show each role's health and lag, and the bottleneck")
    _takes_run(status)
    status.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")

    tail = add(
        "tail", "watch:tail", "show a topic's last records, and follow it while the run is up"
    )
    _takes_run(tail)
    tail.add_argument("topic", choices=TOPICS, metavar="TOPIC", help=", ".join(TOPICS))
    tail.add_argument("--json", action="store_true", dest="as_json", help="one object a line")
    tail.add_argument("--from-start", action="store_true", help="show every record")
    tail.add_argument("--no-follow", action="store_false", dest="follow", help="stop at the end")
    tail.add_argument("--group", help="only this group's records, from the start")

    explain = add("explain", "watch:explain", "show a group's life, or what went into a version")
    _takes_run(explain)
    explain.add_argument("subject", metavar="GROUP|VERSION", help="such as ticket-7, or 3")
    explain.add_argument("--group", action="store_true", help="take a number for a group's id")

    ledger = add("ledger", "watch:ledger", "count what became of every group")
    _takes_run(ledger)
    ledger.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")

    masks = add("masks", "masks", "show what each metric and threshold would mask in a run")
    _takes_run(masks)
    masks.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")

    sinks = add("sinks", "monitor:sinks", "send a run's metrics to W&B, TensorBoard or Prometheus")
    _takes_run(sinks)
    sinks.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="of `sinks`")


def _add_learning_commands(add: Add) -> None:
    held = add("held-out", "held_out", "read held-out replies, or compare two versions row by row")
    _takes_run(held)
    held.add_argument("--version", type=_version, help="or best (default: the newest measured)")
    held.add_argument(
        "--against", type=_version, metavar="VERSION", help="show what changed since it, such as 0"
    )
    held.add_argument("--row", type=_whole, metavar="N", help="this row, under every version")
    _takes_page(held, "rows")

    tasks = add("tasks", "tasks", "list tasks by pass rate, or show how one's replies changed")
    _takes_run(tasks)
    tasks.add_argument("task", nargs="?", metavar="TASK", help="its id, or as train.jsonl:12")
    tasks.add_argument(
        "--solved", dest="status", choices=["never", "sometimes", "always"], help="only those"
    )
    tasks.add_argument("--role", help="go by this role's rewards")
    _takes_page(tasks, "tasks")

    compare = add("compare", "compare", "set runs side by side, with the settings that differ")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="such as runs/*")
    compare.add_argument("--bootstrap", metavar="HOST:PORT", help="the cluster that holds the runs")
    compare.add_argument("--json", action="store_true", dest="as_json", help="one object a line")


def _add_result_commands(add: Add) -> None:
    chat = add("chat", "chat", "talk to a run's version")
    _takes_run(chat)
    chat.add_argument("--version", type=_version, help="a kept one, or best (default: newest)")
    chat.add_argument("--temperature", type=float, help="0 is greedy")

    evaluate = add(
        "eval", "results:evaluate", "measure a recipe's model or a run's version on data.eval"
    )
    _takes_recipe(evaluate, "a recipe file, a run's folder, or a run's name with --bootstrap")
    evaluate.add_argument("--bootstrap", metavar="HOST:PORT", help="the cluster that holds the run")
    evaluate.add_argument("--version", type=_version, help="a run's, or best (default: the newest)")
    evaluate.add_argument("--show", type=_whole, default=0, metavar="N", help="the N worst rows")
    evaluate.add_argument(
        "--save", type=Path, metavar="FILE", help="every row, as .jsonl or .parquet"
    )
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")

    export = add("export", "results:export", "write a version for from_pretrained, or the rollouts")
    _takes_run(export)
    export.add_argument(
        "target", type=Path, metavar="FOLDER", help="new or empty; or the rollouts' file"
    )
    export.add_argument("--version", type=_version, help="a kept one, or best (default: newest)")
    export.add_argument("--adapter", action="store_true", help="the LoRA adapter alone, for PEFT")
    export.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="of the model (default: as published, and float32 for a merged adapter)",
    )
    export.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="with --bootstrap: run the model's own code",
    )
    export.add_argument(
        "--trajectories", action="store_true", help="the rollouts, to a .jsonl or .parquet file"
    )
    export.add_argument(
        "--held-out", action="store_true", help="the same for held-out rows, of --version or all"
    )

    best = add("best", "results:best", "print a run's best-rated trajectories as rows for SFT")
    _takes_run(best)
    best.add_argument(
        "--top", type=_positive, metavar="N", help="at most N (default: the best tenth)"
    )
    best.add_argument("--min-reward", type=float, metavar="R", help="only those rated R or more")

    replay = add("replay", "replay", "train again from the log and compare checksums, or fork")
    _takes_run(replay)
    replay.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="changes to a fork's recipe"
    )
    replay.add_argument("--into", metavar="NAME", help="fork a new run from the logged rollouts")
    replay.add_argument(
        "--from",
        type=_whole,
        dest="start",
        metavar="VERSION",
        help="where to begin (default: the oldest version that the log reaches back to)",
    )
    replay.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")


def _add_online_commands(add: Add) -> None:
    key = add("key", "online:key", "make a key for an agent, revoke it, or list the keys")
    _takes_run(key)
    key.add_argument("name", nargs="?", metavar="NAME", help="without it, the keys are listed")
    key.add_argument("--revoke", action="store_true", help="the key stops working at once")

    rate = add("rate", "online:rate", "reward a conversation; by default, the latest")
    _takes_run(rate)
    rate.add_argument(
        "rewards",
        nargs="+",
        metavar="REWARD",
        help="any number, such as 1 or -1; or one for each role, as white=1 black=-1",
    )
    rate.add_argument("--role", help="the number is for this role alone")
    rate.add_argument("--conversation", metavar="ID", help="the caller's own id, or the gateway's")
    rate.add_argument("--response", metavar="ID", help="one response, such as chatcmpl-...")
    rate.add_argument("--user", help="only this user's conversations")
    rate.add_argument("--key", metavar="NAME", help="only this key's conversations")

    listing = add(
        "conversations", "online:conversations", "print recorded conversations as JSON lines"
    )
    _takes_run(listing)
    listing.add_argument("--min-reward", type=float, metavar="R", help="only those rated R or more")

    for name, summary in (
        ("promote", "serve a version; by default, the newest"),
        ("rollback", "serve and train from an earlier version; by default, the one before"),
    ):
        choice = add(name, f"online:{name}", summary)
        _takes_run(choice)
        choice.add_argument("version", type=_whole, nargs="?", metavar="VERSION")

    forget = add("forget", "online:forget", "erase a conversation or a user from every topic")
    _takes_run(forget)
    whom = forget.add_mutually_exclusive_group(required=True)
    whom.add_argument("--conversation", metavar="ID", help="any of its ids, or a response's")
    whom.add_argument("--user", help="as requests named them in `user` or `metadata.user_id`")


def _takes_recipe(command: argparse.ArgumentParser, summary: str = "a YAML file") -> None:
    command.add_argument("path", type=Path, metavar="RECIPE", help=summary)
    command.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-5"
    )


def _takes_run(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "run", metavar="RUN", help="a run's folder, or its name in runs/ or on --bootstrap"
    )
    command.add_argument("--bootstrap", metavar="HOST:PORT", help="the cluster that holds the run")


def _takes_page(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("--set", dest="set_name", metavar="NAME", help=f"only this set's {what}")
    command.add_argument("--search", default="", metavar="TEXT", help=f"only {what} that hold it")
    command.add_argument("--limit", type=_whole, default=10, metavar="N", help="default: 10")
    command.add_argument(
        "--skip", type=_whole, default=0, metavar="N", help="leave out the first N"
    )
    command.add_argument("--json", action="store_true", dest="as_json", help="one JSON object")


def _whole(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _version(text: str) -> int | str:
    return text if text == "best" else _whole(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
