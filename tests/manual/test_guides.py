"""Runs each page's commands in order, with tiny random models under the hub's names."""

import json
import re
import shlex
import shutil

import pytest

from rollstream.cli.arguments import parse
from rollstream.schemas.recipe.keys import find_key
from tests.support.areal import CONFIG as AREAL_CONFIG
from tests.support.pages import (
    DOCS,
    PAGES,
    ROOT,
    blocks_in,
    commands_in,
    name_of,
    transcribed_commands_in,
)
from tests.support.s3 import s3_on_loopback
from tests.support.synth import HELD_OUT
from tests.support.terminal import Terminal

# By what a command holds, why it is left out. Its flags and keys are still checked.
LEFT_OUT = {
    r"^make |^source \.venv": "is how these tests were installed and started",
    r"pip install|^git clone|rollstream install": "needs the network; see test_packages.py",
    r"docker compose|^RECIPE=|^ARGS=": "needs Docker; see tests/compose",
    r"^kcat ": "needs kcat and a run that is up; see tests/kafka",
    r"sglang|up .*one-gpu|SGLANG": "needs a GPU, or the set-up of tests/sglang",
    r"vllm|VLLM": "needs a GPU, or the set-up of tests/vllm",
    r"=slurm|run (masker|trainer) my\.yaml": "needs a cluster; see tests/hosts",
    r"examples/tau2/": "needs a user's model behind an API; see tests/tau2",
    r"environment\.python=": "needs what the line before installs; see test_library_runs.py",
    r"\.\.\.$": "stands for a secret",
    r"-m benchmarks\.": "is a measurement; see tests/benchmarks",
}
QUICKSTART = "rollstream up examples/quickstart.yaml"
# What a page takes for done.
EARLIER = {
    "docs/guides/dashboard.md": [
        QUICKSTART,
        *(f"rollstream up my.yaml run.name={n}" for n in ("icepop", "kpop")),
    ],
    "docs/guides/masks.md": [QUICKSTART],
    "docs/guides/post-training.md": [QUICKSTART, "rollstream up examples/online.yaml"],
    "docs/guides/production.md": ["rollstream up examples/online.yaml"],
    "docs/guides/replay.md": [QUICKSTART],
    "docs/guides/synth.md": ["rollstream synth synth.yaml"],
    "docs/reference/commands.md": [QUICKSTART],
}
AN_AGENT_IS_USED = (
    "OPENAI_BASE_URL=http://127.0.0.1:8400/v1 OPENAI_API_KEY=$(rollstream key online someone) "
    "python examples/online/chat.py"
)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def to_run(page):
    return [c for c in commands_in(page) if not any(re.search(kind, c) for kind in LEFT_OUT)]


def write_the_readers_files(folder, page):
    def write(name, *rows):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    shutil.copytree(
        ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("node_modules")
    )
    large = page.name == "large-models.md"
    for name in ("my", "my-rl", "my-run", "recipe"):
        recipe = {
            "model": {"path": "Qwen/Qwen3-235B-A22B" if large else MODEL},
            "data": {"train": "examples/addition.jsonl", "holdout": 4},
            "reward": {"function": "examples/addition.py:reward"},
            "rollout": {"max_new_tokens": 8},
        }
        write(f"{name}.yaml", recipe)
    asked = [f"Is {n} a number?" for n in range(320)]
    write("pairs.jsonl", *({"prompt": q, "chosen": "Yes.", "rejected": "No."} for q in asked))
    write("chats.jsonl", *({"prompt": q, "completion": "Yes."} for q in asked))
    (folder / "pairs.csv").write_text(
        "prompt,chosen,rejected\n" + "".join(f"{q},Yes.,No.\n" for q in asked)
    )
    (folder / "capitals.csv").write_text(blocks_in(DOCS / "start/your-task.md", "csv")[0])
    (folder / "ideas.py").write_text(blocks_in(DOCS / "guides/own-loss.md", "python")[0])
    (folder / "lenient.py").write_text(
        "def reward(task, said): return len(set(said[-1]['content']))"
    )
    shutil.copy(ROOT / "examples/addition.py", folder / "strict.py")
    (folder / "gsm8k_grpo.yaml").write_text(AREAL_CONFIG.replace("Qwen3-0.6B", "Qwen3-8B"))

    shutil.copy(ROOT / "tests/support/synth.py", folder / "cast.py")
    write("held-out.jsonl", HELD_OUT)
    shop = {
        "model": {"path": MODEL},
        "environment": {"function": "cast.py:Shop", "max_turns": 2},
        "user": {"script": "cast.py:user"},
    }
    cast = {part: {"script": f"cast.py:{part}"} for part in ("writer", "agent")}
    write("synth.yaml", shop | {"data": {"eval": "held-out.jsonl"}, "synth": cast | {"plans": 1}})
    write("rl.yaml", shop | {"gateway": {"port": 0}, "rollout": {"max_new_tokens": 8}})


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "page",
    # Compose's only other command sets a variable.
    [page for page in PAGES if any("rollstream" in command for command in to_run(page))],
    ids=name_of,
)
def test_the_commands_of_a_page_succeed(page, hub_cache, tmp_path, request):
    write_the_readers_files(tmp_path, page)
    if page.name == "code.md":
        request.getfixturevalue("bubblewrap")
    with Terminal(tmp_path, hub_cache | {"WANDB_MODE": "offline"}) as terminal:
        if page.name == "weight-store.md":
            terminal.env |= terminal.enter_context(s3_on_loopback(tmp_path)).env
        for command in (*EARLIER.get(name_of(page), []), *to_run(page)):
            terminal.run(command)
            if command == "rollstream up examples/online.yaml":
                terminal.run(AN_AGENT_IS_USED)
    assert terminal.tracebacks() == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_has_flags_and_keys_that_exist(page):
    for command in (*commands_in(page), *transcribed_commands_in(page)):
        for arguments in re.findall(r"(?:^|[ (])rollstream ([^&>)]+)", command):
            for override in parse(shlex.split(arguments)).get("overrides", []):
                assert find_key(override.partition("=")[0]), command


def test_nothing_is_left_out_without_need():
    commands = [command for page in PAGES for command in commands_in(page)]
    assert [kind for kind in LEFT_OUT if not any(re.search(kind, c) for c in commands)] == []


@pytest.mark.integration
@pytest.mark.parametrize(
    "command", ["false && true", "export KEY=$(rollstream nothing)", "rollstream dashboard nowhere"]
)
def test_the_terminal_notices_a_failure(command, tmp_path):
    with pytest.raises(AssertionError), Terminal(tmp_path, {}) as terminal:
        terminal.run(command)
