"""Real trainer ranks in subprocesses, which outlive a test because starting one is slow."""

import errno
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed import device_mesh
from torch.multiprocessing.reductions import StorageWeakRef

from rollstream.model.device import memory_of
from rollstream.schemas.addresses import RENDEZVOUS_VARIABLE
from rollstream.schemas.errors import StoreUnreachable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store import tensors
from rollstream.store.run_files import RunFiles, close_received_files
from rollstream.store.tensors import TensorFile, write_tensors
from rollstream.trainer.backends.zero import ZeroBackend
from rollstream.trainer.learner import Learner
from rollstream.trainer.objective import policy
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.saving import Saver
from rollstream.trainer.step import Step, train
from tests import standin
from tests.support import forking
from tests.support.trainer_probes import Allocations, Reductions

REPLY_TIMEOUT = 200
# ZeRO-3 keeps a parameter of under 100,000 numbers gathered, as all of the tiny model's are.
SHARDED = {"vocab_size": 1601, "intermediate_size": 1601}


class RankPool:
    """Calling a method of `Rank` on the pool calls it on every rank, and lists their answers."""

    def __init__(self, folder, size, device="cpu"):
        self.output = folder / f"{size}-{device}.log"
        self.builds = folder / "builds"
        self.pipes, self.processes, self.closed = [], [], False
        env = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_EXTENSIONS_DIR": str(self.builds)}
        if device == standin.NAME:
            env[standin.VISIBLE] = standin.environment(size)[standin.VISIBLE]
        if size > 1:
            rendezvous = Path(tempfile.mkdtemp(dir=folder), "ranks")
            env |= {"WORLD_SIZE": str(size), RENDEZVOUS_VARIABLE: str(rendezvous)}
        for rank in range(size):
            ours, theirs = Pipe()
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if size > 1 else {}
            with theirs:
                self.processes.append(self._start_rank(theirs, device, env | place))
            self.pipes.append(ours)

    def _start_rank(self, pipe, device, env):
        root = Path(__file__).parents[2]
        if device == "cpu" and forking.is_possible():
            streams = [os.devnull, self.output, self.output]
            return forking.Fork(main, pipe, device, cwd=root, env=env, streams=streams)
        command = [sys.executable, "-um", __spec__.name, str(pipe.fileno()), device]
        with self.output.open("a") as output:
            return subprocess.Popen(
                command, cwd=root, env=env, pass_fds=[pipe.fileno()], stdout=output, stderr=output
            )

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *args, **kwargs):
        answers = self.attempt(method, *args, **kwargs)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def attempt(self, method, *args, **kwargs):
        """Like a call, but an exception is an answer."""
        try:
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((method, args, kwargs)))
            if not all(pipe.poll(REPLY_TIMEOUT) for pipe in self.pipes):
                raise TimeoutError
            return [pickle.loads(pipe.recv_bytes()) for pipe in self.pipes]
        except (EOFError, OSError) as error:
            self.close()
            raise AssertionError(f"a rank hung or died:\n{self.output.read_text()}") from error

    def attempt_until_the_last_rank_exits(self, method, *args):
        """It exits once it has answered, as a trainer does on an error. Its answer comes first."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((method, args, {})))

        def answer(pipe):
            assert pipe.poll(REPLY_TIMEOUT), "a rank hung"
            return pickle.loads(pipe.recv_bytes())

        last = answer(self.pipes[-1])
        self.processes[-1].kill()
        return last, list(map(answer, self.pipes[:-1]))

    def lose_rank_zero(self):
        self.processes[0].kill()
        del self.pipes[0]

    def close(self):
        self.closed = True
        for process in self.processes:
            process.kill()
            process.wait()


_started = {}


def close_pools():
    while _started:
        _started.popitem()[1].close()


@contextmanager
def rank_pools(folder):
    """Yields `pool(size, device)`, which starts each layout once, and again if a rank has died."""
    with ExitStack() as stack:
        # The reference is tiny too, and threads that wait for each other crawl on a busy machine.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        stack.callback(close_pools)

        def pool(size, device="cpu"):
            if (size, device) not in _started or _started[size, device].closed:
                _started[size, device] = RankPool(folder, size, device)
            return _started[size, device]

        yield pool


class Rank:
    """One process's learner, with what tests need around it."""

    def __init__(self, device):
        self.ranks = Ranks.join(device)
        self.learner = None

    def __getattr__(self, method):
        return getattr(self.learner, method)

    def start(self, folder, *, dtype="float32", rejection_sampling=None, sections=(), **train):
        recipe = Recipe(
            run={"name": "test"},
            model={"path": str(folder), "dtype": dtype},
            rejection_sampling=rejection_sampling,
            train=train,
            **dict(sections),
        )
        return self.begin(recipe)

    def begin(self, recipe):
        self.learner = Learner(recipe, Path(recipe.model.path), self.ranks)
        self.configure(recipe)
        return self.learner.notice

    def configure(self, recipe):
        """The next steps follow this recipe, in the layout that the learner has."""
        self.recipe = recipe

    def step(self, samples, baseline=None, version=0, **options):
        return train(self.learner, Step(self.recipe, samples, version, baseline, **options))

    def call(self, function, *args):
        return function(self, *args)

    def step_with_half_the_denominator(self, samples):
        def halved(model, part, update):
            return policy(model, part, replace(update, tokens=update.tokens / 2))

        with mock.patch("rollstream.trainer.objective.policy", halved):
            return self.step(samples)

    def step_with_an_infinite_slope_on_the_last_rank(self, samples):
        def steep(model, part, update):
            logprobs = model(part.trajectories)
            loss, metrics = policy(lambda _: logprobs, part, update)
            if self.ranks.rank == self.ranks.size - 1:
                loss = loss + (logprobs - logprobs.detach()).sqrt().sum()
            return loss, metrics

        with mock.patch("rollstream.trainer.objective.policy", steep):
            return self.step(samples)

    def step_reducing_on_the_cpu(self, samples):
        def misplaced(model, part, update):
            torch.distributed.all_reduce(torch.zeros(1))
            return policy(model, part, update)

        with mock.patch("rollstream.trainer.objective.policy", misplaced):
            return self.step(samples)

    def step_running_out(self, samples, failing):
        """These of the last rank's allocations in passes fail. Also returns how many it made."""
        allocations = Allocations(failing if self.ranks.rank == self.ranks.size - 1 else ())
        run = ZeroBackend.run

        def watched(*args):
            with allocations:
                return run(*args)

        for model in self.learner.models:
            model.passes.limit = None
        with mock.patch.object(ZeroBackend, "run", watched):
            return self.step(samples), allocations.count

    def floats_reduced_in_a_step(self, samples):
        with Reductions() as reductions:
            self.step(samples)
        return reductions.count

    def host_syncs_in_a_step(self, samples):
        with standin.host_syncs() as places:
            self.step(samples)
        return places

    def peak_memory_of_a_step(self, samples):
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        self.step(samples)
        return torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()

    def step_within(self, limit, samples):
        with self._last_rank_held_to(limit):
            return self.step(samples)

    def start_within(self, limit, folder):
        with self._last_rank_held_to(limit):
            return self.start(folder)

    @contextmanager
    def _last_rank_held_to(self, limit):
        device = self.ranks.device
        hold = torch.get_device_module(device.type).set_per_process_memory_fraction
        torch.accelerator.empty_cache()
        hold(limit / memory_of(device) if self.ranks.rank == self.ranks.size - 1 else 1.0, device)
        try:
            yield
        finally:
            hold(1.0, device)

    def publish(self, folder):
        weights = self.learner.weights()
        return weights and write_tensors(folder, weights)

    def store(self, files, version, checkpoint=None):
        """Returns any version with its checksum, and the metrics."""
        storing = self.learner.begin_storing(files, version, checkpoint)
        known = {"checksum": storing.written()}
        return version and version.model_copy(update=known), storing.durable()

    def store_with_a_fault_on_the_last_rank(self, fault, files, *what):
        elsewhere = Path(f"{files.place}-elsewhere")

        def flush_and_move(*paths):  # as if the same path were on a disk of its own
            for path in filter(Path.is_file, paths):
                path.rename(elsewhere)

        faults = {
            "full disk": ("shutil.disk_usage", lambda _: SimpleNamespace(free=0)),
            "own disk": ("rollstream.store.run_files.flush", flush_and_move),
            "outage": (
                "rollstream.store.client.StoreClient.put",
                mock.Mock(side_effect=StoreUnreachable("no answer")),
            ),
            "failed write": (
                "rollstream.store.tensors.save_file",
                mock.Mock(side_effect=OSError(errno.EIO, "")),
            ),
        }
        with ExitStack() as stack:
            if self.ranks.rank == self.ranks.size - 1:
                stack.enter_context(mock.patch(*faults[fault]))
            return self.store(files, *what)

    def publish_in_shards(self, folder, shard_bytes):
        (files := RunFiles(folder)).shard_bytes = shard_bytes
        return self.store(files, _version_in(folder))[0].checksum

    def save_checkpoint(self, folder):
        self.store(RunFiles(folder), None, _checkpoint_in(folder))

    def load_stored(self, files, stored):
        is_checkpoint = isinstance(stored, Checkpoint)
        (self.learner.load_checkpoint if is_checkpoint else self.learner.load_version)(
            files, stored
        )

    def load_checkpoint(self, folder):
        self.load_stored(RunFiles(folder), _checkpoint_in(folder))

    def load_version(self, folder, checksum):
        self.load_stored(RunFiles(folder), _version_in(folder, checksum))

    def adopt(self, folder, checksum):
        stored = _version_in(folder, checksum)
        self.learner.load_version(RunFiles(folder), stored, keep_low_bits=True)

    def roll_back(self, folder, checksum):
        self.learner.roll_back(RunFiles(folder), _version_in(folder, checksum))

    def repair(self, files, stored):
        return self.learner.begin_repair(files, stored)()

    def forget_copies(self):
        close_received_files()

    def count_shares(self, folder):
        from benchmarks.shares import count_shares, files_in

        files = files_in(folder, self.recipe, in_store=True)
        return count_shares(self.learner, self.ranks, files, step=lambda: None)

    def most_bytes_of_whole_tensors(self, method, *args, **kwargs):
        """Of those that were read from a file or written to one, and are in memory at one time."""
        seen, most = [], 0
        read, write = TensorFile.__getitem__, tensors.save_file

        def note(tensor):
            nonlocal most
            seen.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
            most = max(most, sum(size for storage, size in seen if not storage.expired()))
            return tensor

        def save(content, *rest):
            write({name: note(tensor) for name, tensor in content.items()}, *rest)

        with (
            mock.patch.object(TensorFile, "__getitem__", lambda *called: note(read(*called))),
            mock.patch.object(tensors, "save_file", save),
        ):
            getattr(self, method)(*args, **kwargs)
        return most

    def numbers_held(self):
        parameters = self.learner.policy._scorer.parameters()
        shares = (p.ds_tensor if hasattr(p, "ds_tensor") else p.to_local() for p in parameters)
        return sum(share.numel() for share in shares)

    def publish_slowly_beside_a_step(self, folder, samples, checkpoint=None, copying=False):
        """Writes only once the step has had its last backward pass, and ample time to update.

        With `copying`, it is the copy from the device that begins so late.
        """
        backend, passed = self.learner.policy.backend, threading.Event()

        def note(update=backend.update):
            passed.set()
            return update()

        delayed = (Saver, "_on_host") if copying else (tensors, "save_file")

        def late(*args, call=getattr(*delayed)):  # noqa: B008
            assert passed.wait(60)
            time.sleep(0.3)
            return call(*args)

        what = _version_in(folder), checkpoint and _checkpoint_in(checkpoint)
        with (
            mock.patch.object(backend, "update", note),
            mock.patch.object(*delayed, late),
        ):
            storing = self.learner.begin_storing(RunFiles(folder), *what)
            self.step(samples)
            storing.durable()
        return storing.written()

    def save_beside_a_step(self, folder, samples, has_room):
        with mock.patch(
            "rollstream.trainer.saving.spare_memory", lambda: 2**60 if has_room else -1
        ):
            storing = self.learner.begin_storing(RunFiles(folder), None, _checkpoint_in(folder))
        self.step(samples)
        storing.durable()

    def set_compiler_stance(self, stance):
        torch.compiler.set_stance(stance)

    def broadcast_own_rank(self):
        return self.ranks.broadcast({"from": self.ranks.rank})


def _version_in(folder, checksum=""):
    return StoredVersion(type="weights", version=1, uri=str(folder), checksum=checksum)


def _checkpoint_in(folder):
    return Checkpoint(version=1, uri=str(folder))


def share_groups_between_layouts():
    """Each of gloo's groups has a thread that polls, and hundreds leave time for little else."""
    groups, new_group = {}, device_mesh.new_group

    def shared(**options):
        key = options["group_desc"], *options["ranks"]
        if key not in groups:
            groups[key] = new_group(**options)
        return groups[key]

    device_mesh.new_group = shared


def serve(pipe, device):
    share_groups_between_layouts()
    rank = Rank(device)
    gc.freeze()  # DeepSpeed collects garbage whenever a learner starts
    modules = len(sys.modules)
    while True:
        # Also what was imported since, unless a learner that is never freed would fill a device.
        if device == "cpu" and len(sys.modules) > modules + 50:
            gc.freeze()
            modules = len(sys.modules)
        try:
            method, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return rank.ranks.leave()
        try:
            answer = getattr(rank, method)(*args, **kwargs)
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = error
        pipe.send_bytes(pickle.dumps(answer))


def main(pipe, device):
    torch.set_num_threads(1)
    # Off the main thread, as in the trainer.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(serve, pipe, device).result()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), sys.argv[2])
