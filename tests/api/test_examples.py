"""The Python guide's quickstart and examples, as they are written, with the real model."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rollstream
from tests.support.cli import wait_until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/python"
ENDED = re.compile(r"step 14/14|the task is solved")  # a run that learns fast runs out of signal


def first_python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def python(script, cwd):
    done = subprocess.run([sys.executable, script], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def real_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # `make test-slow` has fetched it


def test_the_quickstart_has_at_most_ten_lines():
    quickstart = first_python_block("docs/guides/python.md")
    assert len(quickstart.splitlines()) <= 10


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_quickstart_learns_and_resumes_when_it_is_run_again(tmp_path, real_model):
    (script := tmp_path / "quickstart.py").write_text(first_python_block("docs/guides/python.md"))
    with (output := tmp_path / "first.out").open("w") as file:
        first = subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=file)
    wait_until(lambda: "step  3/14" in output.read_text() or first.poll() is not None, 400)
    first.send_signal(signal.SIGINT)
    assert first.wait() == -signal.SIGINT
    resumed = python(script, tmp_path)
    assert 3 < int(re.search(r"step +(\d+)/14", resumed)[1]) < 8 and ENDED.search(resumed)
    assert "already finished" in python(script, tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    rewards = [row["reward"] for row in rollstream.open_run(folder).metrics() if "reward" in row]
    assert max(rewards[-3:]) > rewards[0] + 0.2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_notebook_goes_to_a_chat_in_a_real_kernel(tmp_path, real_model, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    install, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    (checkout,) = re.findall(r"--editable (\S+)", install.source)
    assert (EXAMPLES / checkout).resolve() == ROOT
    notebook.cells.remove(install)  # it needs the network; tests/manual installs the package
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    nbclient.execute(notebook, cwd=str(tmp_path))
    _, trained, table, chat = (cell.outputs for cell in cells)
    assert ENDED.search("".join(each.text for each in trained if "text" in each))
    assert "eval/reward" in table[-1].data["text/plain"]
    assert "7" in chat[-1].data["text/plain"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_sweep_trains_three_runs_from_one_start(tmp_path, real_model):
    lines = python(EXAMPLES / "sweep.py", tmp_path).splitlines()
    found = [re.fullmatch(r"lr (\S+): .* (\S+) -> (\S+), in (.*)", line) for line in lines]
    rates = [rollstream.open_run(each[4]).recipe.train.lr for each in found]
    assert rates == [float(each[1]) for each in found] == [1e-6, 3e-6, 1e-5]
    assert float(found[-1][3]) > float(found[-1][2])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_online_loop_trains_on_its_ratings(tmp_path, real_model):
    output = python(EXAMPLES / "online.py", tmp_path)
    assert re.findall(r"^version (\d) said", output, re.MULTILINE) == ["0", "1", "2"]
    run = rollstream.open_run(tmp_path / "runs/short-replies")
    assert run.version == 3 and run.ledger()["trained"] == 24
