"""`rollstream status`, `ledger`, `tail` and `explain`: what a run is doing, and has done."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rollstream.cli.records import text_renderer
from rollstream.log.ledger import read_ledger
from rollstream.log.topics import FLOW, Topic
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.explain import explain_group, explain_version
from rollstream.runs.status import crash_lines, headline, read_status
from rollstream.runs.tail import as_dict, read_topic
from rollstream.terminal import say


def status(ref: RunRef, as_json: bool) -> None:
    status = ref.read(read_status)
    if as_json:
        print(json.dumps(status))
        return
    say(f"{status['name']}: {headline(status)}, {status['log_bytes'] / 1e6:,.1f} MB of topics")
    for role, each in status["roles"].items():
        lag = "" if each["lag"] is None else f"{ROLES[role].backlog} to do: {each['lag']:,}"
        say(f"  {role:<12}{each['state']:<10}{lag:<24}{' '.join(each['processes'])}".rstrip())
    for line in (*crash_lines(status), status["bottleneck"]):
        say(line)


def ledger(ref: RunRef, as_json: bool) -> None:
    ledger = asdict(ref.read(lambda run: read_ledger(run.log)))
    if as_json:
        print(json.dumps(ledger))
        return
    for name, count in ledger.items():
        by_reason = count if isinstance(count, dict) else {}
        total = sum(count.values()) if isinstance(count, dict) else count
        say(f"{name.replace('_', ' '):<22}{total:>8,}")
        for reason, each in sorted(by_reason.items()):
            say(f"  {reason:<20}{each:>8,}")


def tail(
    ref: RunRef, topic: str, as_json: bool, from_start: bool, follow: bool, group: str | None
) -> None:
    async def show(run: AttachedRun) -> None:
        source = Topic(topic)
        render = text_renderer(run.recipe.model.path if source in FLOW and not as_json else None)
        async for entry in read_topic(run, source, group, from_start=from_start, follow=follow):
            # JSON's ASCII output holds nothing that a terminal would act on.
            print(json.dumps(as_dict(entry)) if as_json else render(entry), flush=True)

    ref.ask(show)


def explain(ref: RunRef, subject: str, group: bool) -> None:
    async def show_group(run: AttachedRun) -> None:
        life = await explain_group(run, subject)
        for line in life.summary:
            say(line)
        render = text_renderer(run.recipe.model.path if life.entries else None)
        for entry in life.entries:  # the text is shown once
            with_text = any(entry is each for each in life.last_stage)
            print(render(entry) if with_text else render.headline(entry))

    if group or not (number := re.fullmatch(r"v?([0-9]{1,18})", subject)):
        ref.ask(show_group)
        return
    version = ref.read(lambda run: explain_version(run, int(number[1])))
    say(version["summary"])
    for line in _step_lines(version) if "groups" in version else ():
        say(f"  {line}")


def _step_lines(step: dict[str, Any]) -> Iterator[str]:
    missing = f" ({step['files_missing']})" if step["files_missing"] else ""
    yield f"checksum  {step['checksum']}"
    yield f"files     {step['files']}{missing}"
    yield f"settings  {' '.join(f'{key}={value}' for key, value in step['settings'].items())}"
    for role, own in step["baselines"].items():
        whose = f" of the role {role}" if role else ""
        yield f"baseline  {own['mean']:.3g} ± {own['std']:.3g}, for groups of one{whose}"
    yield f"metrics   {' '.join(f'{name}={value:.4g}' for name, value in step['metrics'].items())}"
    for group in step["groups"]:
        yield from _group_lines(group)


def _group_lines(group: dict[str, Any]) -> Iterator[str]:
    if "missing" in group:
        yield f"{group['group']}  ({group['missing']})"
        return
    yield (
        f"{group['group']}  sampled by version {', '.join(map(str, group['versions']))}  "
        f"lag {group['lag']}  {group['masked_tokens']} of {group['tokens']} tokens masked by the "
        f"masker{'' if group['scored'] else ', which did not score them'}"
    )
    for role, own in group.get("roles", {None: group}).items():
        if "roles" in group:
            yield f"  as {role}" if role else "  with no role"
        yield f"  rewards     {' '.join(f'{each:6.3g}' for each in own['rewards'])}"
        yield f"  advantages  {' '.join(f'{each:+6.2f}' for each in own['advantages'])}"
