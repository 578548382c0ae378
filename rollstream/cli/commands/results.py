"""`rollstream eval`, `export` and `best`: what a run has made."""

import json
from pathlib import Path

from rollstream.cli.named_run import named_run
from rollstream.config.loading import load_recipe
from rollstream.runs.attach import RunRef
from rollstream.runs.best import best_rows
from rollstream.runs.evaluate import evaluate_model, evaluate_version
from rollstream.runs.export import export_model
from rollstream.runs.export.trajectories import export_trajectories
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say


def evaluate(
    path: Path,
    overrides: list[str],
    bootstrap: str | None,
    version: int | str | None,
    as_json: bool,
) -> None:
    ref = named_run(str(path), bootstrap)
    if bootstrap is not None or not (path.is_file() or path.suffix in (".yaml", ".yml")):
        result = ref.wait(evaluate_version(ref, version, overrides))
    elif version is None:
        result = ref.wait(evaluate_model(load_recipe(path, overrides)))
    else:
        raise InputError("--version is for a run: name its folder in place of the recipe")
    if as_json:
        print(wire.to_json(result))
        return
    say(f"{result.headline()}, with 95% intervals")
    for name, estimate in result.metrics.items():
        say(f"  {name:<16}{estimate}")


def export(
    ref: RunRef,
    target: Path,
    version: int | str | None,
    adapter: bool,
    trajectories: bool = False,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    if dtype and (adapter or trajectories):
        raise InputError("--dtype is for a whole model: --adapter and --trajectories take none")
    if not trajectories:
        written, notes = export_model(ref, target, version, adapter, dtype, trust_remote_code)
        say(f"wrote version {written} to {target}")
        for each in notes:
            note(each)
    elif version is not None or adapter:
        raise InputError("--version and --adapter choose a model: --trajectories takes neither")
    else:
        outcomes = export_trajectories(ref, target)
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        say(f"wrote {outcomes.total():,} rollouts to {target}: {counts}")


def best(ref: RunRef, top: int | None, min_reward: float | None) -> None:
    for row in best_rows(ref, top, min_reward):
        print(json.dumps(row))
