"""Samples a group with an engine of its own, and sends it:  python produce.py RUN_FOLDER"""

import asyncio
import sys
import uuid
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollstream.client import connect

MODEL, SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 8


async def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    question = [{"role": "user", "content": "What is 2 + 3?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    length, group = prompt["input_ids"].shape[1], f"sum-{uuid.uuid4().hex[:8]}"

    async with connect(folder) as run:
        version, files = await run.newest_version()
        for file in Path(files).glob("*.safetensors") if files else []:
            model.load_state_dict(load_file(file), strict=False)  # a tied embedding is stored once
        for number in range(SIZE):
            sampled = model.generate(
                **prompt,
                max_new_tokens=10,
                do_sample=True,
                top_k=0,
                output_logits=True,
                return_dict_in_generate=True,
            )
            reply = sampled.sequences[0, length:]
            logprobs = model.compute_transition_scores(
                sampled.sequences, sampled.logits, normalize_logits=True
            )
            segments = [
                {"tokens": prompt["input_ids"][0]},
                {"tokens": reply, "logprobs": logprobs[0], "version": version},
            ]
            reward = float("5" in tokenizer.decode(reply))
            await run.send_trajectory(
                group, f"{group}-{number}", segments, group_size=SIZE, reward=reward
            )
    print(f"sent {group}")


asyncio.run(main(Path(sys.argv[1])))
