"""TRL's GRPOTrainer on the quickstart's task, batch and lengths. Writes when each step ended."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness import QUICKSTART
from rollstream.data import load_tasks, prompt_messages
from rollstream.schemas.recipe_file import load_recipe
from rollstream.text.model_files import fetch_model


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.time())


def main(result: Path, overrides: list[str]) -> None:
    recipe = load_recipe(QUICKSTART, overrides)
    score = runpy.run_path(str(QUICKSTART.with_name("addition.py")))["reward"]
    rows = [
        {"prompt": prompt_messages(task, recipe.data), "answer": task.row["answer"]}
        for task in load_tasks(recipe.data)
    ]

    def reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
        return [score({"answer": a}, reply) for reply, a in zip(completions, answer, strict=True)]

    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=str(result.with_suffix("")),
        seed=recipe.run.seed,
        max_steps=recipe.train.steps,
        learning_rate=recipe.train.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=recipe.train.groups_per_step * recipe.rollout.group_size,
        num_generations=recipe.rollout.group_size,
        max_completion_length=recipe.rollout.max_new_tokens,
        # Its fastest settings: no reference model, no recomputation, a fused optimizer.
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        logging_steps=1,
    )
    clock = StepClock()
    model = str(fetch_model(recipe.model.path))
    GRPOTrainer(model, reward, config, Dataset.from_list(rows), callbacks=[clock]).train()
    result.write_text(json.dumps(clock.times))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
