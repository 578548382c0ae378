"""TRL's DPO or packed SFT, for one epoch over a file. Writes how long the training took."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.time())


def main(algorithm: str, model: str, data: Path, result: Path, steps: int, size: int) -> None:
    """`size` is the pairs in one pass, or the tokens of one pack."""
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    on_gpu = torch.cuda.is_available()
    # Its fastest settings: no recomputation, a fused optimizer, and nothing saved.
    common = {
        "output_dir": str(result.with_suffix("")),
        "num_train_epochs": 1,
        "learning_rate": 1e-5,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "model_init_kwargs": {"dtype": "float32"},
        "save_strategy": "no",
        "report_to": "none",
    }
    if algorithm == "dpo":
        passes = len(rows) // steps // size
        config = DPOConfig(
            per_device_train_batch_size=size, gradient_accumulation_steps=passes, **common
        )
        trainer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(rows))
    else:
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
        chats = [row["prompt"] + row["completion"] for row in rows]
        tokens = sum(
            map(len, AutoTokenizer.from_pretrained(model).apply_chat_template(chats).input_ids)
        )
        config = SFTConfig(
            packing=True,
            max_length=size,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=math.ceil(tokens / size / steps),
            **common,
        )
        trainer = SFTTrainer(model, args=config, train_dataset=Dataset.from_list(rows))
    trainer.add_callback(clock := StepClock())
    began = time.time()
    trainer.train()
    result.write_text(json.dumps(clock.times[-1] - began))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(Path, sys.argv[3:5]), *map(int, sys.argv[5:]))
