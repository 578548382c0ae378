"""That benchmarks.gpu runs, on models of the true sizes, and judges rightly. Nothing is timed."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import gpu as benchmark
from benchmarks.figures import Figures
from benchmarks.gpu_cases import LONG, Case, measure
from benchmarks.gpu_models import config_of
from benchmarks.shapes import random_batch
from rollstream.model.tree import cut, packed_size


def by_case(file):
    found = defaultdict(dict)
    for record in map(json.loads, file.read_text().splitlines()):
        assert not record.get("notice"), record
        found[record.pop("case")] |= record
    return found


def run_tiny(tmp_path, *cases):
    arguments = ["--tiny", "--rounds=1", f"--figures={tmp_path / 'figures'}", "--cases", *cases]
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return by_case(tmp_path / "figures")


@pytest.mark.parametrize(
    ("name", "published"),
    [("Qwen2.5-1.5B", 1_543_714_304), ("Qwen3-0.6B", 596_049_920), ("Qwen3-4B", 4_022_468_096)],
)
def test_a_model_has_the_published_number_of_parameters(name, published):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config_of(name)).num_parameters() == published


def test_each_long_sequence_is_a_pass_of_its_own():
    batch = random_batch(LONG, 1000)
    assert LONG.length == 16_384 and cut(batch, LONG.length) == [[0], [1]]
    assert 16_380 < packed_size(batch[:1]) <= 16_384


@pytest.mark.parametrize(("tflops", "percent", "missed"), [(500, 50, False), (390, 39, True)])
def test_the_share_of_the_peak_is_judged(tflops, percent, missed, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda _: "unknown", raising=False)
    options = SimpleNamespace(tiny=False, peak_tflops=1000)
    case = Case(torch.device("cpu"), tmp_path, options, Figures("step", tmp_path / "figures"))
    case.judge_flops(tflops * 1e12)
    figures = by_case(tmp_path / "figures")["step"]
    assert (figures["percent_of_peak"], figures["met"]) == (pytest.approx(percent), not missed)
    assert case.missed == missed


def test_the_cases_go_on_after_one_that_fails(tmp_path, monkeypatch):
    codes, started = {"passes": 1, "step": benchmark.MISSED}, []

    def run(command):
        started.append(command[3])
        return SimpleNamespace(returncode=codes.get(command[3], 0))

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["gpu", f"--figures={tmp_path / 'figures'}"])
    with pytest.raises(SystemExit, match="True"):
        benchmark.main()
    assert started == list(benchmark.CASES)
    assert by_case(tmp_path / "figures") == {"passes": {"outcome": "failed", "exit_code": 1}}


@pytest.mark.gpu
def test_passes_and_decoding_take_the_fast_path(gpu, tmp_path):
    arguments = ["--tiny", "--rounds=1", f"--figures={tmp_path / 'figures'}"]
    for case in ("passes", "decode"):
        assert measure(case, tmp_path, benchmark.parser().parse_args(arguments)) == 0
    figures = by_case(tmp_path / "figures")
    assert figures["passes"]["form"] == "sparse" and figures["passes"]["times_padded"] > 0
    assert {"first_round_s", "tokens_a_second", "peak_gb", "planned_gb"} <= set(figures["decode"])


@pytest.mark.gpu
@pytest.mark.slow
def test_the_learners_steps_are_measured_beside_the_plan(gpu, tmp_path):
    cases = ["step", "qwen3-0.6b", "qwen3-4b-lora"]
    figures = run_tiny(tmp_path, *cases)
    for case in cases:
        assert all(figures[case][name] > 0 for name in ("first_round_s", "peak_gb", "planned_gb"))


@pytest.mark.slow
def test_every_case_runs_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    figures = run_tiny(tmp_path, *benchmark.CASES)
    assert all(figures[case]["first_round_s"] > 0 for case in benchmark.CASES)
