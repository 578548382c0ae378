"""The bundle for a host with no network: choosing wheels, parts, installing, and time limits."""

import json
import os
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from benchmarks.bundle import ROOT, BundleError, stages
from benchmarks.bundle import __main__ as command
from benchmarks.bundle.build import USUAL_PACKAGES, build, needs_by_archive
from benchmarks.bundle.host import unmet
from benchmarks.bundle.install import Installation
from benchmarks.bundle.parts import PIECE_BYTES, put_aside, unpack, whole_archive, write_parts
from benchmarks.bundle.wheels import Host, lacking, read_packages
from tests.support.cli import alive, wait_until

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_wheel(folder, name, version, *needs):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"version = {version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def host_with(tmp_path, *lines):
    (tmp_path / "freeze").write_text("\n".join(lines))
    return Host("3.12", 35, "x86_64", read_packages(tmp_path / "freeze"))


def three_parts(folder, seed=0, archive="core"):
    (file := folder.parent / "content").write_bytes(random.Random(seed).randbytes(25_000))
    return write_parts(folder, archive, {"a/content": file}, 11_000)


def test_only_what_the_host_lacks_or_has_too_old_is_fetched(tmp_path):
    needs = ["old>=2", "Has_It", "any>=9", "win; os_name == 'nt'", "py; python_version < '3.12'"]
    needs += ["zip; extra == 'zip'", "other; extra == 'other'"]
    index = {
        "top": write_wheel(tmp_path, "top", "1", *needs),
        "old": write_wheel(tmp_path, "old", "2", "deep", "top"),
        "deep": write_wheel(tmp_path, "deep", "1"),
        "zip": write_wheel(tmp_path, "zip", "1"),
    }
    host = host_with(tmp_path, "# mine", "old==1.9", "has.it @ file:///x", "-e git+x#egg=y", "any")
    wheels, left = lacking([Requirement("top[zip]")], host, lambda need: index[need.name])
    assert (wheels, left) == (sorted(index.values()), ["any>=9", "has-it"])


def test_a_wheel_that_another_cannot_use_is_refused(tmp_path):
    index = {"a": write_wheel(tmp_path, "a", "1", "b<2"), "b": write_wheel(tmp_path, "b", "2")}
    with pytest.raises(BundleError, match=r"b<2 is needed, but b-2-py3"):
        lacking(map(Requirement, "ab"), host_with(tmp_path), lambda need: index[need.name])


@pytest.mark.parametrize("line", ["torch 2.11.0", "torch>=2", "torch==new"])
def test_a_list_that_is_not_pip_freezes_is_refused(tmp_path, line):
    with pytest.raises(BundleError, match="line 2: expected NAME==VERSION"):
        host_with(tmp_path, "numpy==2.1", line)


@pytest.mark.parametrize(
    ("line", "cause"), [("numpy", "has no torch"), ("torch==2.4.0+cu121", r"but needs torch>=")]
)
def test_a_host_without_a_torch_that_will_do_is_refused(tmp_path, line, cause):
    with pytest.raises(BundleError, match=cause):
        build(host_with(tmp_path, line), False, tmp_path)


def test_the_usual_host_has_a_torch_that_will_do():
    host = Host("3.12", 35, "x86_64", read_packages(USUAL_PACKAGES))
    assert "torch" in {need.name for need in needs_by_archive()["core"] if host.has(need)}


def test_the_host_says_which_needs_it_does_not_meet():
    found = unmet(["pytest>=1", "pytest<1", "no-such-package"])
    assert found == [
        f"pytest<1 (the host has {pytest.__version__})",
        "no-such-package (the host has none)",
    ]


@settings(max_examples=20)
@given(content=st.binary(max_size=300), piece=st.integers(1000, 11_000), order=st.randoms())
def test_parts_that_arrive_singly_in_any_order_give_the_files(
    tmp_path_factory, content, piece, order
):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "file").write_bytes(b"\n" + content)
    paths = write_parts(folder / "made", "core", {"a/file": folder / "file"}, piece)
    assert all(path.stat().st_size - piece + PIECE_BYTES < 60e6 for path in paths)
    order.shuffle(paths)
    (folder / "in").mkdir()
    for path in paths:
        path.rename(folder / "in/renamed.part")
        put_aside(folder / "in", folder / "kept")
    unpack(whole_archive(folder / "kept", "core"), folder / "out")
    assert (folder / "out/a/file").read_bytes() == b"\n" + content


def test_missing_parts_are_named(tmp_path):
    first, _, last = three_parts(tmp_path / "parts")
    first.unlink()
    last.unlink()
    with pytest.raises(BundleError, match=r"has 3 parts, and lacks core-1.part, core-3.part"):
        whole_archive(tmp_path / "parts", "core")


@pytest.mark.parametrize("place", [0, 70, 5000, None], ids=["sum", "label", "piece", "cut"])
def test_a_damaged_part_is_named_and_replaces_nothing(tmp_path, place):
    _, path, _ = three_parts(tmp_path / "in")
    put_aside(tmp_path / "in", tmp_path / "kept")
    content = bytearray(path.read_bytes())
    if place is None:
        del content[-1]
    else:
        content[place] ^= 1
    path.write_bytes(content)
    with pytest.raises(BundleError, match=r"in/core-2.part is damaged"):
        put_aside(tmp_path / "in", tmp_path / "kept")
    assert len(whole_archive(tmp_path / "kept", "core")) == 3


def test_parts_of_two_bundles_are_not_joined(tmp_path):
    three_parts(tmp_path / "kept")
    shutil.copy(three_parts(tmp_path / "new", seed=1)[2], tmp_path / "kept")
    with pytest.raises(BundleError, match=r"core-1.part and core-3.part are from different runs"):
        whole_archive(tmp_path / "kept", "core")


def small_bundle(folder, python=PYTHON):
    """With the pip that comes with Python, and another version of a package that we have."""
    import ensurepip

    if not (pips := list(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"))):
        pytest.skip("this Python comes without pip's wheel")
    (folder / "core.json").write_text(json.dumps({"python": python, "left_to_the_host": ["x>1"]}))
    wheels = {f"wheels/{each.name}": each for each in (pips[0], write_wheel(folder, "psutil", "0"))}
    write_parts(folder / "parts", "core", wheels | {"core.json": folder / "core.json"})
    return [whole_archive(folder / "parts", "core")]


@pytest.mark.slow
def test_the_installation_sees_the_hosts_packages_behind_its_own(tmp_path):
    installation = Installation(tmp_path / "installed")
    installation.install(small_bundle(tmp_path))
    code = "import psutil, pytest, benchmarks as b; "
    code += "print(psutil.version, pytest.__file__, *b.__path__)"
    said = subprocess.check_output([installation.python, "-I", "-c", code], text=True).split()
    assert said == ["0", pytest.__file__, str(ROOT / "benchmarks")]
    assert Path(psutil.__file__).exists() and installation.left_to_the_host() == ["x>1"]


def test_a_bundle_for_another_python_is_refused(tmp_path):
    with pytest.raises(BundleError, match=f'is for Python 3.99, .* ARGS="--python {PYTHON}"'):
        Installation(tmp_path / "installed").install(small_bundle(tmp_path, "3.99"))


@pytest.mark.integration
def test_the_host_needs_only_the_standard_library_to_hear_of_a_missing_part(tmp_path):
    three_parts(tmp_path / "in")[1].unlink()
    places = [f"--parts={tmp_path / 'in'}", f"--work={tmp_path}"]
    bare = [sys.executable, "-S", "-m", "benchmarks.bundle"]
    for words, code in ((["keep"], 0), (["run", tmp_path / "out"], 1)):
        result = subprocess.run([*bare, *words, *places], cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == code
        assert (result.stdout + result.stderr).endswith("has 3 parts, and lacks core-2.part\n")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("said", "code", "counted"),
    [
        (
            "[gw0] [ 50%] PASSED a\n[gw1] [100%] FAILED b\nFAILED b",
            1,
            {"outcome": "failed", "passed": 1, "failed": 1},
        ),
        ("[gw0] [100%] SKIPPED a", 0, {"outcome": "no test ran", "skipped": 1}),
    ],
)
def test_stages_go_on_after_one_that_hangs_or_fails(tmp_path, monkeypatch, said, code, counted):
    (tmp_path / "stage.py").write_text(
        f"import sys\nif sys.argv[1] == 'tests':\n    print({said!r})\n    sys.exit({code})"
    )
    installed = type("Installed", (), {"python": sys.executable, "environment": {}})
    limited = stages.run_limited

    def run_limited(words, env, log, limit):
        if log.stem == "loop":
            return limited([sys.executable, "-c", "import time; time.sleep(600)"], env, log, 0.2)
        return limited([sys.executable, "-S", tmp_path / "stage.py", log.stem], env, log, limit)

    monkeypatch.setattr(command, "install", lambda options: installed)
    monkeypatch.setattr(command, "arguments_of", lambda *_: [])
    monkeypatch.setattr(command, "run_limited", run_limited)
    monkeypatch.setattr(sys, "argv", ["bundle", "run", str(tmp_path / "out")])
    assert not command.run(command.parse())
    records = list(map(json.loads, (tmp_path / "out/figures.jsonl").read_text().splitlines()))
    assert {each["case"]: each["outcome"] for each in records[1:]} == {
        "host": "passed",
        "loop": "out of time",
        "tests": counted["outcome"],
        "benchmark": "passed",
    }
    assert counted.items() <= records[3].items()


@pytest.mark.integration
def test_a_stage_leaves_no_process_behind(tmp_path):
    script = "trap '' INT; sleep 600 & echo $!"
    assert stages.run_limited(["sh", "-c", script], os.environ, tmp_path / "log", 60) == "passed"
    pid = int((tmp_path / "log").read_text())
    wait_until(lambda: not alive(each for each in psutil.process_iter() if each.pid == pid), 30)


def test_the_limits_add_up_to_the_time_and_one_stage_has_it_all():
    left, order = 570, list(stages.SHARES)
    for number in range(len(order)):
        limit = stages.limit_of(order[number:], left)
        assert limit > 60
        left -= limit
    assert left == pytest.approx(0) and stages.limit_of(["tests"], 570) == 570


@pytest.mark.slow
def test_every_gpu_test_is_collected_without_the_packages_that_a_host_lacks(tmp_path):
    def collected(*files, env=os.environ):
        words = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
        result = subprocess.run([*words, *files], cwd=ROOT, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:]
        return {line for line in result.stdout.splitlines() if "::" in line}

    absent = ["agents", "anthropic", "cryptography", "datasets", "jsonschema", "langgraph", "mcp"]
    absent += ["langchain_openai", "openai", "playwright", "ray", "s3fs", "trl", "wandb"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    bare = collected(*stages.files_with_gpu_tests(), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert bare and bare == collected()
