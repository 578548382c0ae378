"""LoRA adapters with random weights, published as a trainer would."""

from pathlib import Path

import torch

from rollstream.model.adapters import load_policy
from rollstream.model.loading import named_weights
from rollstream.store.tensors import write_tensors
from tests.support.models import CPU
from tests.support.records import weights

PROMPT = [2, 20, 21, 1, 3]


def trained(settings, folder, version):
    model = load_policy(settings, Path(settings.model.path), CPU, torch.float32)
    torch.manual_seed(version)
    for weight in named_weights(model).values():
        weight.normal_(std=0.05)
    uri = folder / f"v{version}"
    return model, weights(version, uri=uri, checksum=write_tensors(uri, named_weights(model)))


def logits(model):
    return model(torch.tensor([PROMPT])).logits
