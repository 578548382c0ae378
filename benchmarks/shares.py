"""The bytes that each rank handles for a version and a checkpoint, and a step's wait for them."""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks.arguments import add_model, at_least
from benchmarks.harness import judge, machine
from benchmarks.memory import end, recipe_for, samples
from rollstream.config.loading import override_recipe
from rollstream.planning.placement import place
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store import checkpoints, checksums
from rollstream.store.client import StoreClient
from rollstream.store.manifest import StoredFile
from rollstream.store.peers import ALONE
from rollstream.store.run_files import RunFiles, StoreFiles
from rollstream.store.shares import checksum_of_shares
from rollstream.store.versions import ShardPlan, write_shares
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step, train

KINDS = ("read", "hashed", "sent", "uploaded", "downloaded")
"""`read` is the system's count for the process, less the files that it uploads or downloads."""
MOST, MOST_WAIT = 1.3, 5


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Counts the bytes that this process handles, by `KINDS`."""
    counts, lock = Counter(dict.fromkeys(KINDS, 0)), threading.Lock()

    def add(kind: str, size: int) -> None:
        with lock:
            counts[kind] += size

    def watch(owner: Any, name: str, kind: str, size: Callable[..., int]) -> Any:
        original = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            add(kind, size(*arguments))
            return original(*arguments)

        return mock.patch.object(owner, name, call)

    def counted(chunks: Any) -> Iterator[memoryview]:
        for chunk in chunks:
            add("hashed", len(chunk))
            yield chunk

    def hashed(tensors: Any, original: Any = checksums._hashed) -> Any:
        return original((*label, counted(chunks)) for *label, chunks in tensors)

    def sent(_: Ranks, sends: Any, __: Any) -> int:
        return sum(tensor.nbytes for own in sends.values() for tensor in own)

    with (
        mock.patch.object(checksums, "_hashed", hashed),
        watch(StoredFile, "of", "hashed", lambda *called: called[-1].stat().st_size),
        watch(Ranks, "exchange", "sent", sent),
        watch(StoreClient, "put", "uploaded", lambda _, file, __: file.stat().st_size),
        watch(StoreClient, "get", "downloaded", lambda *called: called[-1]),
    ):
        before = _bytes_read()
        yield counts
        moved = counts["uploaded"] + counts["downloaded"]
        counts["read"] = max(0, _bytes_read() - before - moved)


def _bytes_read() -> int:
    return int(psutil.Process().io_counters().read_chars)


def files_in(folder: Path, recipe: Recipe, in_store: bool) -> RunFiles:
    """In a store that is a folder, every second version is a snapshot as well as a delta."""
    if not in_store:
        return RunFiles(folder / "run")
    (folder / "store").mkdir(parents=True, exist_ok=True)
    places = [f"run.dir={folder / 'run'}", f"store.uri={folder / 'store'}"]
    return StoreFiles(override_recipe(recipe, [*places, "store.snapshot_every=2"]), "shares")


def _draft(files: RunFiles, ranks: Ranks, version: int) -> StoredVersion:
    uri = ranks.broadcast(files.weights.new_uri(version))
    return StoredVersion(type="weights", version=version, uri=uri, checksum="")


def count_shares(
    learner: Learner, ranks: Ranks, files: RunFiles, step: Callable[[], object]
) -> dict[str, dict[str, float]]:
    """By job and kind, this rank's bytes as a multiple of an even share of the whole."""
    weights = sum(each.nbytes for each in learner.policy.published.values())
    state = 12 * sum(learner.policy.published[name].numel() for name in learner.policy.optimized)
    found = {}

    def count(job: str, whole: int, work: Callable[[], object]) -> None:
        with counting() as counts:
            work()
        found[job] = {kind: counts[kind] * ranks.size / whole for kind in KINDS}

    def store(*what: Any) -> None:
        learner.begin_storing(files, *what).durable()

    if ranks.rank == 0:
        files.prepare()
    jobs = ["version", "version as a delta", "version as both"][: 3 if files.in_store else 1]
    for version, job in enumerate(jobs, 1):
        step()
        count(job, weights, lambda v=version: store(_draft(files, ranks, v)))  # type: ignore[misc]
    checkpoint = Checkpoint(version=1, uri=ranks.broadcast(files.checkpoints.new_uri(1)))
    count("checkpoint", state, lambda: store(None, checkpoint))
    count("restore", state, lambda: learner.load_checkpoint(files, checkpoint))
    if ranks.rank == 0:
        files.checkpoints.delete(checkpoint.uri)
    return found


def waits(learner: Learner, ranks: Ranks, files: RunFiles, step: Callable[[], object]) -> float:
    """The percentage of two steps that this rank waits for publishing, as in the trainer."""
    waited, may_change = 0.0, learner.policy.backend.may_change

    def timed(work: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal waited
        began = time.perf_counter()
        try:
            return work(*arguments)
        finally:
            waited += time.perf_counter() - began

    drafts = [_draft(files, ranks, version) for version in (4, 5)]
    began = time.perf_counter()
    for draft in drafts:
        storing = timed(learner.begin_storing, files, draft)
        with mock.patch.object(may_change, "wait", lambda wait=may_change.wait: timed(wait)):
            step()
        timed(storing.durable)
    return 100 * waited / (time.perf_counter() - began)


def costs(megabytes: int = 64) -> dict[str, float]:
    """CPU seconds for each GB of a rank's share. Only `copy` must end before the next update.

    `commit_per_tensor` is what every rank spends on each tensor of the whole model.
    """
    tensors = {f"w{n}": torch.randn(2**21).bfloat16() for n in range(megabytes // 4)}
    size, found = sum(each.nbytes for each in tensors.values()) / 1e9, {}
    recipe = Recipe(run={"name": "costs"}, model={"path": "none"})

    def measure(job: str, work: Callable[[], Any], units: float = size) -> Any:
        began = time.process_time()
        result = work()
        found[job] = (time.process_time() - began) / units
        return result

    def publish(files: RunFiles, version: int) -> Any:
        uri, plan = files.weights.new_uri(version), ShardPlan.of([tensors], files.shard_bytes)
        shares = write_shares(files, uri, plan, tensors)
        draft = StoredVersion(type="weights", version=version, uri=uri, checksum="")
        files.send_version(draft, shares)
        return shares

    with tempfile.TemporaryDirectory() as folder:
        local, store = (files_in(Path(folder), recipe, each) for each in (False, True))
        measure("copy", lambda: [each.clone() for each in tensors.values()])
        (share,) = measure("version", lambda: publish(local, 1))
        store.prepare()
        publish(store, 1)
        for tensor in tensors.values():
            tensor.view(torch.int16)[::50] += 1  # about what a step changes in bfloat16
        measure("version_in_store", lambda: publish(store, 2))
        blocks = {checkpoints.Block(name, "weight"): each for name, each in tensors.items()}
        own = checkpoints.CheckpointShare(blocks, dict.fromkeys(tensors, 0), {})
        saved = Checkpoint(version=1, uri=local.checkpoints.new_uri(1))
        write = checkpoints.write_checkpoint
        measure(
            "checkpoint",
            lambda: local.send_checkpoint(saved, write(local, saved.uri, own, None, ALONE)),
        )
        manifest = checkpoints.read_manifest(local, saved, tensors, ALONE)
        measure("restore", lambda: checkpoints.read_part(local, saved, manifest, 0))
        many = share._replace(digests={f"layers.{n}.weight": "0" * 32 for n in range(50_000)})
        measure("commit_per_tensor", lambda: checksum_of_shares([many]), len(many.digests))
        store.close()
    return found


def be_a_rank(recipe: Recipe, folder: Path, passes: int) -> None:
    ranks, model = Ranks.join("cpu"), fetch_model(recipe.model.path)
    learner = Learner(recipe, model, ranks)
    batch = samples(recipe, read_facts(model).vocab_size, 0)[: recipe.train.data_ranks]
    files = files_in(folder, recipe, in_store=True)
    shares = count_shares(learner, ranks, files, lambda: train(learner, Step(recipe, batch)))
    waited = waits(learner, ranks, files, lambda: train(learner, Step(recipe, batch * passes)))
    (folder / f"{ranks.rank}.json").write_text(json.dumps([shares, waited]))
    ranks.wait_for_all()


def measure(recipe: Recipe, passes: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.shares", "--rank", folder, str(passes)]
        Path(folder, "recipe").write_text(recipe.model_dump_json())
        ranks = [psutil.Popen(command, env=each.env) for each in place("trainer", recipe)]
        stack.callback(end, ranks)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        if any(codes):
            sys.exit(f"a rank of {recipe.train.layout} failed")
        return [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]


def main() -> None:
    if sys.argv[1:2] == ["--rank"]:
        folder = Path(sys.argv[2])
        recipe = Recipe.model_validate_json((folder / "recipe").read_text())
        with ThreadPoolExecutor(1) as thread:  # off the main thread, as in the trainer
            return thread.submit(be_a_rank, recipe, folder, int(sys.argv[3])).result()
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--layout", default="3:4", metavar="STAGE:RANKS")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="recipe keys")
    parser.add_argument("--passes", type=at_least(1), default=2, help="of a rank in a timed step")
    options = parser.parse_args()
    try:
        recipe = recipe_for(options.model, options.layout, ["model.dtype=bfloat16", *options.set])
    except InputError as error:
        parser.error(str(error))
    print(f"{machine()}; {options.model}; {recipe.train.layout}; a folder as the store")
    shares, waited = zip(*measure(recipe, options.passes), strict=True)
    most = {job: [max(own[job][kind] for own in shares) for kind in KINDS] for job in shares[0]}
    print(f"{'most bytes of any rank, in even shares':40}", *(f"{kind:>10}" for kind in KINDS))
    for job, figures in most.items():
        print(f"{job:40}", *(f"{figure:10.2f}" for figure in figures))
    met = judge("the largest", [max(map(max, most.values()))], MOST, at_most=True)
    met &= judge("a step's wait for publishing, in %", [max(waited)], MOST_WAIT, at_most=True)
    sys.exit(not met)


if __name__ == "__main__":
    main()
