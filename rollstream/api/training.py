"""Starting a run, or one of its roles, from Python."""

import atexit
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from os import fspath
from pathlib import Path
from typing import Self

from rollstream.api.calls import StrPath, as_words, checked, in_own_process, log_notice
from rollstream.api.inputs import RecipeSource, lasting_recipe
from rollstream.api.run import Run
from rollstream.config.loading import Overrides
from rollstream.events import Event, Listener
from rollstream.processes.exits import INTERRUPTED
from rollstream.processes.exposure import close_output
from rollstream.runtime import server_install
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.terminal import show_event


def train(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    on_event: Listener | None = show_event,
) -> Run:
    """Trains until the run ends, and returns it. The same call resumes.

    `recipe` is a YAML file, or a nested dict with its keys, in which a function or a list of rows
    stands wherever the file would name one. `overrides` is `{"train.lr": 1e-5}` or
    `["train.lr=1e-5"]`. `fresh` sets the old run aside and starts over. `on_event` gets each
    `Event` in place of the terminal, and `None` prints nothing.

    Bad input raises `InputError`, and a run that fails raises `RollstreamError`.
    """
    with start(recipe, overrides, fresh=fresh, on_event=on_event) as run:
        return run.wait()


def start(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    on_event: Listener | None = show_event,
) -> "StartedRun":
    """Like `train`, but returns as soon as the run's roles are starting.

    The run stops when its `with` block is left, at `stop()`, or with this Python.
    """
    if sys.platform == "win32":
        raise InputError("Rollstream does not run on native Windows: use WSL2")
    if on_event is show_event:
        close_output()  # it gets the dashboard's token
    return StartedRun(lasting_recipe(recipe, overrides), fresh, on_event)


@checked
def run_role(role: str, recipe: StrPath, overrides: Overrides = ()) -> None:
    """Runs a single role on this host until the run ends, as `rollstream run` does.

    `recipe` is a YAML file, or the folder of a run that is up.
    """
    in_own_process("run", role, fspath(recipe), *as_words(overrides))


@checked
def install_sglang(folder: StrPath | None = None) -> Path:
    """Installs SGLang in an environment of its own, by default in the cache, and returns that."""
    return _install("sglang", folder)


@checked
def install_vllm(folder: StrPath | None = None) -> Path:
    """Installs vLLM in an environment of its own, by default in the cache, and returns that."""
    return _install("vllm", folder)


def _install(engine: str, folder: StrPath | None) -> Path:
    target = None if folder is None else Path(folder)
    return server_install.install_server(engine, target, log_notice)


class StartedRun(Run):
    """A run that this Python has started, and can wait for or stop."""

    def __init__(self, recipe: Recipe, fresh: bool, on_event: Listener | None) -> None:
        super().__init__(recipe.run.folder)
        self._error: BaseException | None = None
        self._is_stopping = False
        self._started, self._ended = threading.Event(), threading.Event()
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rollstream.runtime.up_process", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only us, and we pass it on
            )
        self._follower = threading.Thread(target=self._follow, args=(ours, on_event), daemon=True)
        atexit.register(self.stop)
        self._follower.start()
        try:
            with suppress(OSError):  # its exit code says why
                ours.send((recipe, fresh))
            self._started.wait()
        except KeyboardInterrupt:
            self.stop()
            raise
        self._raise_error()

    def wait(self, timeout: float | None = None) -> Self:
        """Waits for the run's end, and raises its cause if it has failed."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the run in {self.folder} is still up after {timeout:g} s")
        self._raise_error()
        return self

    def stop(self) -> None:
        """Stops the run, which saves a checkpoint first. Starting it again goes on from here."""
        self._is_stopping = True
        self._process.terminate()
        try:
            self._process.wait()
        except KeyboardInterrupt:  # it skips the checkpoint
            self._process.terminate()
            self._process.wait()
            raise
        if threading.current_thread() is not self._follower:
            self._ended.wait()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if raised is None:
            self._raise_error()

    def _follow(self, child: Connection, on_event: Listener | None) -> None:
        with child, suppress(EOFError, OSError):
            while True:
                self._hear(child.recv(), on_event)
        if (code := self._process.wait()) and not self._error:
            if code not in (INTERRUPTED, -signal.SIGTERM, -signal.SIGINT):
                self._error = RollstreamError(f"the supervisor exited with {code}")
            elif not self._is_stopping:
                self._error = RollstreamError("a signal has stopped the run: the same call resumes")
        assert self._process.stdin is not None
        self._process.stdin.close()
        atexit.unregister(self.stop)
        self._ended.set()
        self._started.set()

    def _hear(self, heard: Event | RollstreamError, on_event: Listener | None) -> None:
        if isinstance(heard, RollstreamError):
            self._error = self._error or heard
            return
        try:
            if on_event and not self._error:
                on_event(heard)
        except BaseException as error:  # the caller's to see, once the run has stopped
            self._error = error
            self._process.terminate()
        if heard.kind == "started" and not self._error:
            self._started.set()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error
