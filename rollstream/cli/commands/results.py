"""`rollstream eval`, `export` and `best`: what a run has made."""

import json
from pathlib import Path
from typing import Any

from rollstream.cli.named_run import named_run
from rollstream.cli.records import held_out_lines
from rollstream.config.loading import load_recipe
from rollstream.runs.attach import RunRef
from rollstream.runs.best import best_rows
from rollstream.runs.evaluate import evaluate_model, evaluate_version
from rollstream.runs.export import export_model
from rollstream.runs.export.held_out import export_held_out, write_rows
from rollstream.runs.export.tables import require_new_table
from rollstream.runs.export.trajectories import export_trajectories
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Estimate
from rollstream.terminal import note, say


def evaluate(
    path: Path,
    overrides: list[str],
    bootstrap: str | None,
    version: int | str | None,
    as_json: bool,
    show: int,
    save: Path | None,
) -> None:
    if show and as_json:
        raise InputError("--show prints text: with --json, write the rows with --save FILE")
    if save:
        require_new_table(save)
    rows: list[dict[str, Any]] = []
    ref, on_row = named_run(str(path), bootstrap), rows.append if show or save else None
    if bootstrap is not None or not (path.is_file() or path.suffix in (".yaml", ".yml")):
        result = ref.wait(evaluate_version(ref, version, overrides, on_row))
    elif version is None:
        result = ref.wait(evaluate_model(load_recipe(path, overrides), note, on_row=on_row))
    else:
        raise InputError("--version is for a run: name its folder in place of the recipe")
    if save:
        note(f"wrote {write_rows(rows, save):,} replies to {save}")
    if as_json:
        print(wire.to_json(result))
        return
    for row in rows[:show]:
        for line in held_out_lines(row):
            say(line)
    say(f"{result.headline()}, with 95% intervals")
    _show_estimates(result.overall())
    for name, count in result.sets.items():
        say(f"the set {name}, on {count:,} rows")
        _show_estimates(result.of_set(name))


def _show_estimates(metrics: dict[str, Estimate]) -> None:
    for name, estimate in metrics.items():
        say(f"  {name:<15} {estimate}")


def export(
    ref: RunRef,
    target: Path,
    version: int | str | None,
    adapter: bool,
    trajectories: bool = False,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    held_out: bool = False,
) -> None:
    if held_out:
        if adapter or trajectories or dtype:
            raise InputError("--held-out takes none of --adapter, --trajectories and --dtype")
        say(f"wrote {export_held_out(ref, target, version):,} held-out replies to {target}")
        return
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
