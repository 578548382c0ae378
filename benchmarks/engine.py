"""The local engine beside transformers' `generate`, on the same model, prompts and cores.

python -m benchmarks.engine [MODEL]
"""

import argparse
import asyncio
import statistics
import time

import numpy as np
import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.harness import machine
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.device import pick_device, pick_dtype
from rollstream.model.loading import load_model
from rollstream.text.model_files import fetch_model

SEQUENCES, NEW_TOKENS, ROUNDS = 32, 10, 3
GROUP_SIZES = (8, 1)


def addition_prompts(tokenizer: PreTrainedTokenizerBase, group_size: int) -> list[list[int]]:
    questions = [f"What is {n % 9 + 1} + {n // 9 + 3}?" for n in range(SEQUENCES // group_size)]
    chats = [[{"role": "user", "content": q}] for q in questions for _ in range(group_size)]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def time_transformers(model: PreTrainedModel, prompts: list[list[int]]) -> float:
    tokens = torch.tensor(prompts, device=model.device)  # all of one length
    start = time.perf_counter()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
    ).cpu()
    return time.perf_counter() - start


async def time_engine(model: PreTrainedModel, prompts: list[list[int]], seed: int) -> float:
    # A new engine each time, so that it starts with an empty cache as it does after a swap.
    engine = LocalEngine(model, end_tokens=frozenset(), context_length=512, max_batch=SEQUENCES)
    start = time.perf_counter()
    await asyncio.gather(
        *(
            engine.generate(np.array(prompt, np.int32), Sampling(NEW_TOKENS, seed=seed + index))
            for index, prompt in enumerate(prompts)
        )
    )
    seconds = time.perf_counter() - start
    await engine.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    folder = fetch_model(name)
    device = pick_device("auto")
    model = load_model(folder, device, pick_dtype("auto", device))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    print(f"{machine()}, {torch.get_num_threads()} threads; {name} on {device} in {model.dtype}")
    print(f"{SEQUENCES} replies of {NEW_TOKENS} tokens, median of {ROUNDS} rounds after a warm-up")
    for group_size in GROUP_SIZES:
        prompts = addition_prompts(tokenizer, group_size)
        rounds = [
            (time_transformers(model, prompts), asyncio.run(time_engine(model, prompts, seed)))
            for seed in range(0, (ROUNDS + 1) * SEQUENCES, SEQUENCES)
        ]
        theirs, ours = (statistics.median(side) for side in zip(*rounds[1:], strict=True))
        tokens = SEQUENCES * NEW_TOKENS
        print(
            f"groups of {group_size}: generate {tokens / theirs:.0f} tokens/s, "
            f"local engine {tokens / ours:.0f} tokens/s, ratio {theirs / ours:.2f}"
        )


if __name__ == "__main__":
    main()
