"""Which engine the evaluator of a run on servers has, and where that fits."""

import pytest

from rollstream.planning.gpus import assign_gpus
from rollstream.planning.memory.roles import beside_scorers
from rollstream.roles import engine_of, holds_a_model, local_roles
from rollstream.runtime.launcher import Launcher
from rollstream.schemas.errors import InputError
from tests.support.records import recipe

URL = "http://gpu-7:30000"


def evaluated(engine="sglang", reward=None, **sections):
    data, reward = {"train": "tasks", "holdout": 8}, reward or {"function": "a:b"}
    return recipe(data=data, reward=reward, rollout={"engine": engine}, **sections)


@pytest.mark.parametrize(
    ("sections", "engine"),
    [
        ({}, "sglang"),
        ({"engine": "vllm"}, "vllm"),
        ({"gpus": {"evaluator": 0}}, "local"),
        ({"sglang": {"servers": 0}}, "local"),
        ({"sglang": {"urls": [URL]}}, "local"),
        ({"sglang": {"urls": [URL]}, "gpus": {"evaluator": 2}}, "sglang"),
    ],
)
def test_the_evaluator_starts_a_server_where_the_run_does(sections, engine):
    assert engine_of("evaluator", evaluated(**sections)) == engine


def test_with_a_running_server_it_takes_no_gpu_and_stays_by_the_files():
    settings = evaluated(sglang={"eval_url": URL}, scheduler={"type": "slurm"})
    assert not holds_a_model("evaluator", settings) and "evaluator" in local_roles(settings)


def test_its_server_gets_the_gpus_of_the_evaluator(sglang_installed):
    args = "--tp-size 8 --context-length 4096 --ep=8 --enable-dp-attention --log-requests"
    cluster = {"scheduler": {"type": "slurm"}, "kafka": {"host": "10.0.0.1"}}
    settings = evaluated(sglang={"args": args}, gpus={"sglang": 8, "evaluator": 4}, **cluster)
    assert Launcher(settings).requests["evaluator"].gpus == 4
    given = assign_gpus(settings, list("abcdefghijkl"), ["sglang", "evaluator"])
    assert given["evaluator", 0].gpus == tuple("ijkl")
    own = settings.for_evaluators_server()
    assert (own.gpus.sglang, own.sglang.args) == (4, "--context-length 4096 --log-requests")
    alike = evaluated(sglang={"args": args}, gpus={"sglang": 8, "evaluator": 8})
    assert alike.for_evaluators_server().sglang.args == args


def test_its_server_leaves_room_for_a_judge(chat_model):
    def own(gpus, **sections):
        settings = evaluated(model={"path": str(chat_model)}, gpus={"evaluator": gpus}, **sections)
        return beside_scorers(settings.for_evaluators_server(), 20e9)

    judge = {"path": str(chat_model), "rubric": "Is it kind?"}
    assert own(0.5).gpus.sglang == 0.5
    assert 0.3 < own(0.5, judge=judge).gpus.sglang < 0.45
    assert own(2, judge=judge).sglang.args.startswith("--mem-fraction-static 0.7")


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"sglang": {"urls": [URL], "eval_url": URL + "/"}}, "eval_url is in urls"),
        ({"engine": "local", "gpus": {"evaluator": 2}}, "only an evaluator that samples on a"),
        ({"gpus": {"evaluator": 1.5}}, "or a whole number"),
        ({"engine": "vllm", "eval": {"temperature": 3}}, "vLLM samples only from"),
    ],
)
def test_what_it_cannot_do_is_refused_in_the_recipe(sections, words):
    with pytest.raises((InputError, ValueError), match=words):
        evaluated(**sections)
