"""The GPU path, with random weights of Qwen2.5-1.5B's architecture: no broker and no download.

With --tiny it runs a small model on any device, which shows that it works and measures nothing.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen2Config

from benchmarks.arguments import at_least
from benchmarks.harness import judge, ratios
from benchmarks.shapes import Shape, random_batch, training_flops
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine, self_check
from rollstream.model.cutting import cut
from rollstream.model.device import pick_device
from rollstream.model.scorer import Scorer
from rollstream.schemas.rollouts import Trajectory

LARGE = {"vocab_size": 151_936, "hidden_size": 1536, "intermediate_size": 8960}
LARGE |= {"num_hidden_layers": 28, "num_attention_heads": 12}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4}
AGENT = Shape(system=1000, question=14, reply=16, turns=4, observation=18)
BUDGET, PADDED_ROWS, NEW_TOKENS = 8192, 8, 64
# Dense bfloat16, by the end of the device's name.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "A100-SXM4-80GB": 312, "A100-SXM4-40GB": 312}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def tree_step(scorer: Scorer, batch: list[Trajectory]) -> None:
    scorer.zero_grad()
    for piece in cut(batch, BUDGET):
        scorer([batch[index] for index in piece]).sum().backward()


def padded_step(model: PreTrainedModel, batch: list[Trajectory]) -> None:
    """A row for each rollout, with logits after the prompt only."""
    model.zero_grad()
    rows = np.stack([np.concatenate([s.tokens for s in t.segments]) for t in batch])
    after_prompt = rows.shape[1] - len(batch[0].segments[0].tokens)
    for tokens in torch.tensor(rows, dtype=torch.long, device=model.device).split(PADDED_ROWS):
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=after_prompt).logits
        logits.float().log_softmax(-1).gather(2, tokens[:, -after_prompt:, None]).sum().backward()


async def decode_rate(model: PreTrainedModel, batch: list[Trajectory]) -> float:
    engine = LocalEngine(model, end_tokens=frozenset(), context_length=2048, max_batch=len(batch))
    if engine.notice:
        print(engine.notice)
    for _ in range(2):  # the first round records the graphs, and fills the prefix cache
        start = time.perf_counter()
        prompts = enumerate(t.segments[0].tokens for t in batch)
        await asyncio.gather(
            *(engine.generate(p, Sampling(NEW_TOKENS, seed=n)) for n, p in prompts)
        )
    rate = len(batch) * NEW_TOKENS / (time.perf_counter() - start)
    await engine.close()
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=at_least(1), default=5)
    parser.add_argument("--peak-tflops", type=float, help="the GPU's, dense and in bfloat16")
    options = parser.parse_args()
    device = pick_device("auto")
    if device.type != "cuda" and not options.tiny:
        sys.exit("torch finds no CUDA device: only --tiny runs without one")
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    known = (peak for end, peak in PEAK_TFLOPS.items() if name.endswith(end))
    if not (peak := options.peak_tflops or next(known, None)) and not options.tiny:
        sys.exit(f"the peak of {name} is not known here: give it with --peak-tflops")

    sizes = TINY if options.tiny else LARGE
    config = Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16
        ).eval()
    scorer = Scorer(model)
    print(f"{name}, {model.dtype}; {scorer.self_check() or 'block-sparse trees'}")
    batch = random_batch(AGENT._replace(groups=1) if options.tiny else AGENT, config.vocab_size)

    steps = partial(tree_step, scorer, batch), partial(padded_step, model, batch)
    rounds = [[seconds(step, device) for step in steps] for _ in range(options.rounds + 1)]
    tree, padded = zip(*rounds[1:], strict=True)
    print(f"passes: {statistics.median(tree):.3f} s, padded {statistics.median(padded):.3f} s")
    model.zero_grad()
    with patch.object(self_check, "recorder_for", lambda _: None):
        plain = asyncio.run(decode_rate(model, batch))
    graphed = asyncio.run(decode_rate(model, batch))
    print(f"decoding: {graphed:.0f} tokens/s, and {plain:.0f} without CUDA graphs")
    if not options.tiny:
        shares = [100 * training_flops(model, batch) / each / (peak * 1e12) for each in tree]
        met = judge("model FLOP utilisation, in %", shares, 40)
        sys.exit(not (judge("over plain padded batches", ratios(padded, tree), 5) and met))


if __name__ == "__main__":
    main()
