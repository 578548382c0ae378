import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollstream.model.device import pick_device
from rollstream.model.loading import assign_weights, load_model, named_weights
from rollstream.schemas.errors import InputError, RollstreamError
from tests.support.models import CPU, build

NORM = "model.norm.weight"


def rewrite(file, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "no .safetensors file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "model.safetensors is damaged"),
        (lambda file: rewrite(file, **{NORM: None}), f"lack {NORM}"),
        (lambda file: rewrite(file, **{NORM: torch.ones(3)}), f"do not fit.*{NORM}"),
        (lambda file: file.with_name("config.json").unlink(), "no config.json"),
        (
            lambda file: file.with_name("config.json").write_text("{"),
            r"config\.json:1: not valid JSON",
        ),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(damage, message, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load_model(folder, CPU, torch.float32)


def test_loading_is_silent_and_turns_dropout_off(tmp_path, capfd):
    build("gpt2", tmp_path)
    capfd.readouterr()
    model, tokens = load_model(tmp_path, CPU, torch.float32), torch.tensor([[3, 4, 5]])
    assert torch.equal(model(tokens).logits, model(tokens).logits)
    assert capfd.readouterr() == ("", "")


def test_tied_weights_travel_once_and_are_cast(tiny_model):
    model = load_model(tiny_model, CPU, torch.float32)
    ones = {n: torch.ones_like(w, dtype=torch.bfloat16) for n, w in named_weights(model).items()}
    assert "lm_head.weight" not in ones
    assign_weights(model, ones)
    assert model.lm_head.weight.dtype == torch.float32 and (model.lm_head.weight == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"missing: {NORM}"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown: extra"),
        (lambda tensors: tensors.update({NORM: torch.ones(1)}), f"another shape: {NORM}"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(change, message, tiny_model):
    model = load_model(tiny_model, CPU, torch.float32)
    zeros = {name: torch.zeros_like(weight) for name, weight in named_weights(model).items()}
    change(zeros)
    with pytest.raises(RollstreamError, match=message):
        assign_weights(model, zeros)
    assert all(weight.any() for weight in model.parameters())


@pytest.fixture
def machine_with(monkeypatch):
    def install(kind):
        found = kind and torch.device(kind)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: found)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)

    return install


@pytest.mark.parametrize(
    ("kind", "setting", "expected"),
    [
        (None, "auto", "cpu"),
        ("mps", "auto", "cpu"),
        ("cuda", "auto", "cuda:1"),
        ("xpu", "auto", "xpu:1"),
        ("cuda", "cuda:0", "cuda:0"),
        ("cuda", "cpu", "cpu"),
    ],
)
def test_the_second_rank_picks_its_device(kind, setting, expected, machine_with):
    machine_with(kind)
    device = pick_device(setting, local_rank=1)
    assert str(device) == expected


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [(None, "cuda", "no cuda device"), ("cuda", "cuda:2", "has 2"), (None, "gpu", "not a device")],
)
def test_a_device_that_is_not_there_is_refused(kind, setting, message, machine_with):
    machine_with(kind)
    with pytest.raises(InputError, match=message):
        pick_device(setting)
