"""The local engine beside transformers' `generate`, on the same model, prompts and cores.

If llama.cpp's programs are on the PATH, it is timed too.
"""

import argparse
import asyncio
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from benchmarks.arguments import add_model
from benchmarks.harness import judge, machine, ratios, with_roles_allocator
from benchmarks.llama_cpp import PROGRAM, time_llama_cpp, write_gguf
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.device import pick_device
from rollstream.model.loading import load_model
from rollstream.model.precision import pick_dtype
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model

SEQUENCES, ROUNDS = 32, 3
# Replies to each prompt, and their tokens. The target is for the first: the quickstart's batch.
CASES = ((8, 10), (1, 10), (8, 64))


def addition_prompts(tokenizer: PreTrainedTokenizerBase, group_size: int) -> list[list[int]]:
    questions = [f"What is {n % 9 + 1} + {n // 9 + 3}?" for n in range(SEQUENCES // group_size)]
    chats = [[{"role": "user", "content": q}] for q in questions for _ in range(group_size)]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def time_transformers(model: PreTrainedModel, prompts: list[list[int]], length: int) -> float:
    tokens = torch.tensor(prompts, device=model.device)  # all of one length
    start = time.perf_counter()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=length,
        eos_token_id=None,
    ).cpu()
    return time.perf_counter() - start


async def time_engine(model: PreTrainedModel, prompts: list[list[int]], length: int) -> float:
    # A new engine each time, so that it starts with an empty cache as it does after a swap.
    engine = LocalEngine(model, end_tokens=frozenset(), context_length=512, max_batch=SEQUENCES)
    start = time.perf_counter()
    await asyncio.gather(
        *(
            engine.generate(np.array(prompt, np.int32), Sampling(length, seed=index))
            for index, prompt in enumerate(prompts)
        )
    )
    seconds = time.perf_counter() - start
    await engine.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    name = parser.parse_args().model
    with_roles_allocator()
    folder, device = fetch_model(name), pick_device("auto")
    model = load_model(
        folder, device, pick_dtype(Recipe(run={"name": "engine"}, model={"path": name}), device)
    )
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=model.dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    print(f"{machine()}, {torch.get_num_threads()} threads; {name} on {device} in {model.dtype}")

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        if device.type == "cpu" and shutil.which(PROGRAM):
            write_gguf(stock, file)
        met = []
        for group_size, length in CASES:
            prompts = addition_prompts(tokenizer, group_size)
            sides = {
                "generate": partial(time_transformers, stock, prompts, length),
                "local engine": lambda p=prompts, n=length: asyncio.run(time_engine(model, p, n)),
            }
            if file.exists():
                sizes = (SEQUENCES, len(prompts[0]), length)
                sides["llama.cpp"] = partial(time_llama_cpp, file, *sizes)
            times = time_in_turn(sides)
            for side, own in times.items():
                print(f"  {side}: {SEQUENCES * length / statistics.median(own):.0f} tokens/s")
            what = f"groups of {group_size}, {length} tokens, over generate"
            met.append(judge(what, ratios(times["generate"], times["local engine"]), 2))
    sys.exit(not all(met))


def time_in_turn(sides: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """After a round that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(ROUNDS + 1):
        for name in reversed(sides) if number % 2 else sides:
            times[name].append(sides[name]())
    return {name: own[1:] for name, own in times.items()}


if __name__ == "__main__":
    main()
