"""The modes of what a run writes, and the keys that it makes."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollstream.engines.servers.keys import find_api_key, store_api_key
from rollstream.images.store import ImageStore
from rollstream.producers.gateway.keys import admin_key
from rollstream.runtime import sglang_role
from rollstream.schemas.errors import InputError
from rollstream.store.client import StoreClient
from rollstream.store.locks import ScratchFolder
from rollstream.store.run_files import RunFiles
from rollstream.store.run_folder import RunFolder
from tests.support.records import recipe


@pytest.fixture(autouse=True)
def nothing_is_closed_by_chance(monkeypatch):
    for name in ("SGLANG_API_KEY", "ROLLSTREAM_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_in(folder, **sections):
    return recipe(run={"name": "r", "dir": folder}, **sections)


def hold(folder):
    with RunFolder(folder).hold():
        pass


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        hold,
        lambda folder: admin_key(run_in(folder)),
        lambda folder: store_api_key(run_in(folder)),
        lambda folder: ImageStore(run_in(folder)).put(b"an image"),
        lambda folder: RunFiles(folder).prepare(),
    ],
)
def test_whatever_writes_first_closes_the_runs_folder(tmp_path, write, stored):
    folder = tmp_path / "runs/mine"
    if stored:
        folder.mkdir(parents=True)
    write(folder)
    assert (mode(folder), mode(folder.parent)) == (0o700, 0o777)


def test_a_folder_such_as_tmp_is_refused_and_left_as_it_is(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match=r"shared folder.*name a new folder inside it"):
        hold(tmp_path)
    assert mode(tmp_path) == 0o1777


def test_a_local_store_closes_each_runs_part_and_stays_open_to_other_runs(tmp_path):
    (old := tmp_path / "store/r/begun").mkdir(parents=True)
    settings = run_in(tmp_path / "run", store={"uri": str(tmp_path / "store")})
    (bucket := StoreClient(settings.store)).write_marker()
    bucket.write(f"{old}/weights/v1/delta", b"weights")
    ImageStore(settings).put(b"an image")
    closed, shared = (old, old.with_name("images")), (old.parent, old.parents[1])
    assert ([*map(mode, closed)], [*map(mode, shared)]) == ([0o700] * 2, [0o777] * 2)


def test_a_cache_is_closed(tmp_path):
    scratch = ScratchFolder(tmp_path)
    assert mode(scratch.path) == 0o700


def test_servers_that_start_together_get_one_key_which_clients_find(tmp_path, monkeypatch):
    settings = run_in(tmp_path)
    assert find_api_key(settings) == ""
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(store_api_key, [settings] * 8))
    assert (len(key), find_api_key(settings)) == (64, key)
    assert [(file.name, mode(file)) for file in tmp_path.iterdir()] == [("sglang.key", 0o600)]
    with monkeypatch.context() as patch:
        patch.setenv("SGLANG_API_KEY", "mine")
        assert store_api_key(settings) == "mine"
    assert find_api_key(settings) == "mine"


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_server_gets_its_key_as_an_argument_that_ps_does_not_show(
    tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setattr(sglang_role, "server_python", lambda _: tmp_path / "bin/python")
    monkeypatch.setenv("SGLANG_API_KEY", "-hush")
    settings = run_in(tmp_path, model={"path": str(tiny_model), "device": "cpu"})
    command, env = sglang_role.server_command(settings, tiny_model, "127.0.0.1", 1, tmp_path)
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/launch_server.py").write_text(
        "import sys; print(sys.argv[1], sys.argv[-1], 'hush' in open('/proc/self/cmdline').read())"
    )
    env["PYTHONPATH"] = str(tmp_path)
    said = subprocess.check_output([sys.executable, *command[1:]], env=env, text=True)
    assert said == "--model-path --api-key=-hush False\n"


def test_an_open_folder_of_other_files_is_refused_and_stays_open(tmp_path):
    (project := tmp_path / "project").mkdir()
    project.chmod(0o775)
    (project / "notes.txt").touch()
    with pytest.raises(InputError, match="holds other files"), RunFolder(project).hold():
        pass
    assert project.stat().st_mode & 0o777 == 0o775


@pytest.mark.parametrize("name", ["lost+found", ".DS_Store", ".gitkeep", "cache", "attempts"])
def test_a_new_volume_or_a_folder_that_looks_empty_is_taken_and_closed(tmp_path, name):
    (folder := tmp_path / "run").mkdir(0o755)
    (folder / name).touch()
    hold(folder)
    assert mode(folder) == 0o700

    (shared := tmp_path / "shared").mkdir(0o755)
    (shared / name).touch()
    (shared / ".bashrc").touch()
    with pytest.raises(InputError, match="holds other files"):
        hold(shared)
