"""examples/loop.py, as its command line runs it."""

import re
import runpy
from pathlib import Path
from statistics import fmean

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/loop.py"


@pytest.mark.integration
def test_the_reward_rises(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, str(tiny_model), "--steps=16", "--lr=3e-3"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    rewards = list(map(float, re.findall(r"reward (\S+)", capsys.readouterr().out)))
    assert len(rewards) == 16
    # Random replies earn about 0.05, and a lucky sum adds 0.03. Digits alone earn 0.2.
    assert fmean(rewards[:2]) < 0.12 and fmean(rewards[-4:]) > 0.18
