"""Training a model for a moment in this process, exporting it, and asking both."""

import json
import re
from contextlib import chdir
from pathlib import Path

import torch

from rollstream.model.adapters import load_policy
from rollstream.model.loading import named_weights
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.models import require_loadable
from rollstream.planning.checks.preflight import read_inputs
from rollstream.runs.export.model import write_model
from rollstream.text.model_files import fetch_model
from tests.support.records import recipe

TOKENS = torch.tensor([[2, 20, 21, 1, 3]])


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def checked(folder, tmp_path, rows=({"prompt": "a?", "completion": "b"},), **sections):
    """An SFT recipe, as `check` passes it."""
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sections["model"] = {"path": str(folder), "device": "cpu"} | sections.get("model", {})
    sections["data"] = {"train": str(file)} | sections.get("data", {})
    own = recipe(**{"algorithm": "sft", "run": {"name": "r", "dir": tmp_path / "run"}} | sections)
    own = complete_lora(own, read_inputs(own, print).tasks)
    require_loadable(own)
    return own


def policy(own):
    return load_policy(own, fetch_model(own.model.path), torch.device("cpu"), torch.float32)


def train(model, tokens=TOKENS, labels=TOKENS, steps=2, lr=1e-2):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr)
    for _ in range(steps):
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def export(own, model, folder, **options):
    folder.mkdir()
    notes = write_model(own, named_weights(model), folder, name=folder.name, version=1, **options)
    assert not [each for each in notes if each.startswith("warning")]
    return folder


def run_card(folder: Path):
    """The variables that the model card's snippet leaves."""
    snippet = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    with chdir(folder.parent):
        exec(snippet, names := {})
    return names


@torch.no_grad()
def assert_same(model, other, tokens=TOKENS, atol=1e-4):
    torch.testing.assert_close(model(tokens).logits, other(tokens).logits, atol=atol, rtol=0)
