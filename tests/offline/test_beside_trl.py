"""The trainer's losses beside TRL's, on one batch. `pytest -rP` shows the figures."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rollstream.consumers.masker.scoring import FrozenModels
from rollstream.data import preference, training_tasks
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Sample
from rollstream.text.model_files import fetch_model
from tests.support.records import recipe

ROWS = [
    {"prompt": "Now?", "chosen": "Yes", "rejected": "Yes, later"},
    {"prompt": "Name a colour, please.", "chosen": "Blue.", "rejected": "No."},
    {"prompt": "2 + 2", "chosen": "That makes 4.", "rejected": "That makes 22, I think."},
]


@pytest.fixture
def rank(pool):
    return pool(1)


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def setting(request, chat_model, shared):
    if request.param == "tiny":
        return chat_model, [Task(row=row, source="row") for row in ROWS]
    file = shared("data/hh-rlhf/harmless-base-test.jsonl.gz")
    tasks = training_tasks(recipe(algorithm="dpo", data={"train": str(file)}))
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tasks[:6]


def changed(kind, base, folder, **options):
    """A policy that is not its reference, or a head that is not 0, so that the loss says more."""
    torch.manual_seed(0)
    model = kind.from_pretrained(base, dtype=torch.float32, **options)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    return model, tokenizer


async def our_loss(rank, algorithm, folder, tasks, **sections):
    settings = recipe(algorithm=algorithm, model={"path": str(folder), "device": "cpu"}, **sections)
    examples, frozen, samples = Examples(settings), FrozenModels(settings), []
    for task in tasks:
        group = examples.group(task)
        keep = [True] * sum(t.sampled_count for t in group)
        sample = Sample(group="row", trajectories=group, advantages=[0.0] * len(group), keep=keep)
        samples.append(await frozen.add_logprobs(sample))
    rank.begin(settings)
    return rank.step(samples)[0]["loss"]


def their_loss(name, model, tokenizer, rows, folder, **more):
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{name}Config")(
        str(folder), use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **more,
    )
    with torch.no_grad():
        batch = trainer.data_collator(list(trainer.train_dataset))
        return trainer.compute_loss(trainer.model, batch).item()


def dialogues(tasks):
    return [[side.messages for side in preference(task, recipe().data)] for task in tasks]


def as_text(tokenizer, chosen, rejected):
    """Given messages, TRL would also train on the line break that follows the end token."""
    prompt = tokenizer.apply_chat_template(chosen[:-1], add_generation_prompt=True, tokenize=False)
    return {"prompt": prompt, "chosen": chosen[-1]["content"], "rejected": rejected[-1]["content"]}


def assert_agree(ours, theirs):
    print(f"ours {ours:.7f}, TRL's {theirs:.7f}: {abs(ours - theirs):.1e} apart")
    assert abs(theirs - math.log(2)) > 0.005, "any model would give this loss"
    assert ours == pytest.approx(theirs, abs=1e-4)


async def test_sft(rank, setting, tmp_path):
    base, tasks = setting
    model, tokenizer = changed(AutoModelForCausalLM, base, tmp_path)
    texts = (as_text(tokenizer, *pair) for pair in dialogues(tasks))
    rows = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in texts]
    ours = await our_loss(rank, "sft", tmp_path, tasks)
    assert_agree(ours, their_loss("SFT", model, tokenizer, rows, tmp_path / "out"))


async def test_reward_model(rank, setting, tmp_path):
    base, tasks = setting
    model, tokenizer = changed(AutoModelForSequenceClassification, base, tmp_path, num_labels=1)
    rows = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in dialogues(tasks)]
    ours = await our_loss(rank, "reward_model", tmp_path, tasks)
    assert_agree(ours, their_loss("Reward", model, tokenizer, rows, tmp_path / "out"))


async def test_dpo(rank, setting, tmp_path):
    base, tasks = setting
    model, tokenizer = changed(AutoModelForCausalLM, base, tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    rows = [as_text(tokenizer, *pair) for pair in dialogues(tasks)]
    ours = await our_loss(rank, "dpo", tmp_path, tasks, reference={"path": str(base)})
    theirs = their_loss("DPO", model, tokenizer, rows, tmp_path / "out", ref_model=reference)
    assert_agree(ours, theirs)


async def test_dpo_begins_at_ln_2(rank, setting):
    loss = await our_loss(rank, "dpo", *setting)
    print(f"{loss:.7f}")
    assert loss == pytest.approx(math.log(2), abs=1e-5)
