"""The commands that a recipe's placement would start, without starting them."""

from pathlib import Path
from types import SimpleNamespace

from rollstream.runtime.launcher import Launcher
from rollstream.store.run_folder import RunFolder

TASKS = {"data": {"train": "tasks"}, "reward": {"function": "a:b"}}


def started(settings, role, index=None):
    calls = []
    children = SimpleNamespace(start=lambda _, command, **kw: calls.append((command, kw)))
    Launcher(settings).start(role, index, children, RunFolder(Path("/run")), "kafka:9092")
    return calls


def pretend_sglang_is_installed(tmp_path, monkeypatch):
    (tmp_path / "lib/python3.11/site-packages/sglang-1.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    for name in ("python", "srun"):
        (tmp_path / "bin" / name).touch(0o755)
    monkeypatch.setenv("ROLLSTREAM_SGLANG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
