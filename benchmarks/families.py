"""The local engine with 32 replies at once and one at a time, on tiny hybrid and vision models."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from benchmarks.harness import judge, machine, ratios, with_roles_allocator
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.architecture import vision_of
from rollstream.model.loading import load_model, quiet_transformers
from tests.support import vision
from tests.support.architectures import write_model

GROUPS, GROUP_SIZE, ROUNDS = 4, 8, 3
TARGET, TOLERANCE = 5, 1e-4
CPU = torch.device("cpu")
FAMILIES: dict[str, Callable[[Path], PreTrainedModel]] = {
    "Qwen3.5": lambda folder: load_model(write_model(folder, "qwen3_5_text"), CPU, torch.float32),
    "gpt-oss": lambda folder: load_model(write_model(folder, "gpt_oss"), CPU, torch.float32),
    "Qwen2-VL": lambda folder: vision.load_vision_model(vision.write_vision_model(folder)),
}

Call = tuple[NDArray[np.int32], Sampling]


def calls_for(model: PreTrainedModel) -> list[Call]:
    """Groups whose prompts differ in length, with replies of 17 to 24 tokens."""
    calls = []
    for group in range(GROUPS):
        images: tuple[bytes, ...] = ()
        prompt = np.random.default_rng(group).integers(6, 40, 20 + 9 * group)
        if vision_of(model):
            images = (vision.png("red", (16, 8 + 8 * group)),)
            prompt = vision.processed(model, "what " * (group + 2), images)["input_ids"][0].numpy()
        for member in range(GROUP_SIZE):
            sampling = Sampling(17 + member, seed=group * GROUP_SIZE + member, images=images)
            calls.append((prompt.astype(np.int32), sampling))
    return calls


async def sample(
    model: PreTrainedModel, calls: list[Call], max_batch: int, clock: Callable[[], float]
) -> tuple[float, NDArray[np.float32]]:
    """The seconds that a new engine takes for the calls, and all their log-probs."""
    engine = LocalEngine(model, end_tokens=frozenset(), context_length=512, max_batch=max_batch)
    start = clock()
    replies = await asyncio.gather(*(engine.generate(*call) for call in calls))
    seconds = clock() - start
    await engine.close()
    return seconds, np.concatenate([s.logprobs for each in replies for s in each.segments])


def compare(name: str, model: PreTrainedModel, clock: Callable[[], float]) -> bool:
    calls, alone, together, gap = calls_for(model), [], [], 0.0
    for _ in range(ROUNDS):
        (slow, plain), (fast, ours) = (
            asyncio.run(sample(model, calls, max_batch, clock)) for max_batch in (1, len(calls))
        )
        alone.append(slow)
        together.append(fast)
        gap = max(gap, float(abs(ours - plain).max()))
    one, many = (len(ours) / statistics.median(each) for each in (alone, together))
    print(f"{name}: {one:,.0f} and {many:,.0f} tokens/s; log-probs differ by at most {gap:.1g}")
    what = f"  {len(calls)} at once, over one at a time"
    return judge(what, ratios(alone, together), TARGET) and gap <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    with_roles_allocator()
    print(f"{machine()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        met = [compare(name, make(Path(scratch, name)), clock) for name, make in FAMILIES.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
