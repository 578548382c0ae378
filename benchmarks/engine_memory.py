"""The local engine on a GPU: its memory beside its live tokens, and how many steps are graphs.

Nothing is timed, so the tests' stand-in device serves as well as a real one.
"""

import argparse
import asyncio
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.arguments import at_least
from benchmarks.gpu_models import config_of
from benchmarks.harness import judge
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.engines.local import attention as line_attention
from rollstream.engines.local.graphs import StepGraphs
from rollstream.engines.local.kv_cache import KVCache
from rollstream.engines.local.paged_batch import ForwardPasses
from rollstream.model.device import pick_device

MODEL = "Qwen2.5-1.5B"
SHORT, PROMPT, REPLY = 64, 40, 8
"""How many short replies there are, and the tokens of each one's prompt and of every reply."""


def start(model: PreTrainedModel, context_length: int, max_batch: int) -> LocalEngine:
    engine = LocalEngine(
        model, end_tokens=frozenset(), context_length=context_length, max_batch=max_batch
    )
    if engine.notice:
        sys.exit(engine.notice)
    return engine


async def peak_over_live(model: PreTrainedModel, long: int, top_p: float) -> float:
    """The most that is allocated beside the weights, over the most live tokens' keys and values.

    The long prompt comes first, so the pages grow again when the others join, which is the worse
    order. No two prompts share a prefix.
    """
    random, live = np.random.default_rng(0), [0]
    lengths = [long - REPLY, *[PROMPT] * SHORT]
    prompts = [random.integers(model.config.vocab_size, size=n, dtype=np.int32) for n in lengths]
    for number, prompt in enumerate(prompts):
        prompt[0] = number
    gc.collect()  # an earlier engine
    weights = torch.accelerator.memory_allocated()
    engine = start(model, long, len(prompts))
    torch.accelerator.reset_peak_memory_stats()
    with before(
        ForwardPasses, "run", lambda pieces, *_: live.append(sum(len(p.context) for p in pieces))
    ):
        await asyncio.gather(
            *(
                engine.generate(prompt, Sampling(REPLY, top_p=top_p, seed=seed))
                for seed, prompt in enumerate(prompts)
            )
        )
    peak = torch.accelerator.max_memory_allocated() - weights
    kept = torch.accelerator.memory_allocated() - weights
    await engine.close()
    needed = max(live) * KVCache(model).numbers_per_token * model.dtype.itemsize
    print(
        f"{max(live):,} live tokens need {needed / 1e6:.0f} MB. The engine holds "
        f"{kept / 1e6:.0f} MB between steps, and {peak / 1e6:.0f} MB at its peak."
    )
    return peak / needed


async def share_in_graphs(model: PreTrainedModel, groups: int) -> float:
    """Groups of 8 with prompts and replies of uneven length, of which 64 replies run at once."""
    random, engine = np.random.default_rng(0), start(model, 1024, 64)
    steps: list[Counter[str]] = []

    def note_step(pieces: list[Any], decoding: int, _: object) -> None:
        steps.append(Counter(decoding=decoding, joining=len(pieces) - decoding))

    with (
        before(ForwardPasses, "run", note_step),
        before(
            ForwardPasses, "_run_directly", lambda pieces, _: steps[-1].update(eager=len(pieces))
        ),
        before(StepGraphs, "_record", lambda _: steps[-1].update(recorded=1)),
    ):
        calls = []
        for _ in range(groups):
            prompt = random.integers(256, size=random.integers(60, 300), dtype=np.int32)
            for seed in range(8):
                sampling = Sampling(int(random.integers(20, 300)), seed=len(calls) + seed)
                calls.append(engine.generate(prompt, sampling))
        await asyncio.gather(*calls)
    await engine.close()
    steps = [step for step in steps if step["decoding"]]
    replayed = [s for s in steps if s["eager"] <= s["joining"] and not s["recorded"]]
    print(
        f"Of {len(steps)} decode steps, a prompt joined in {sum(s['joining'] > 0 for s in steps)}, "
        f"{sum(s['eager'] > 0 for s in steps)} had a pass outside the graph, and "
        f"{sum(s['recorded'] > 0 for s in steps)} recorded a graph."
    )
    return len(replayed) / len(steps)


@contextmanager
def before(kind: type, name: str, note: Any) -> Iterator[None]:
    """Shows `note` the arguments of each call of a method."""
    method = getattr(kind, name)
    with patch.object(kind, name, lambda self, *args: note(*args) or method(self, *args)):
        yield


@contextmanager
def without_products() -> Iterator[None]:
    """Linear layers and a prompt's attention return zeros, in tensors of their results' size."""

    def linear(rows: torch.Tensor, weight: torch.Tensor, _: object = None) -> torch.Tensor:
        return rows.new_zeros(*rows.shape[:-1], len(weight))

    def attention(query: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.zeros_like(query)

    with (
        patch.object(torch.nn.functional, "linear", linear),
        patch.object(line_attention, "scaled_dot_product_attention", attention),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=at_least(100), default=32_000, help="the long one's tokens")
    parser.add_argument("--groups", type=at_least(1), default=32, help="for the share of graphs")
    parser.add_argument(
        "--no-products",
        action="store_true",
        help="allocate the large products' results without computing them, which a CPU cannot do "
        "in reasonable time",
    )
    options = parser.parse_args()
    if (device := pick_device("auto")).type == "cpu":
        sys.exit("torch finds no GPU, and no stand-in for one")

    def build(tiny: bool) -> PreTrainedModel:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(config_of(MODEL, tiny), dtype=torch.bfloat16)

    share = asyncio.run(share_in_graphs(build(tiny=True).eval(), options.groups))
    met = [judge("decode steps whose running replies replay a graph", [share], 0.9)]
    print(f"{MODEL} with random weights, on {device} in bfloat16")
    model = build(tiny=False).eval()
    with without_products() if options.no_products else nullcontext():
        for top_p in (1.0, 0.9):
            ratio = asyncio.run(peak_over_live(model, options.long, top_p))
            met.append(judge(f"top-p {top_p:g}, peak over live", [ratio], 1.5, at_most=True))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
