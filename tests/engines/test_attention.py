"""Attention over tiles, against the plain formula in float64."""

from itertools import chain

import numpy as np
import pytest
import torch

from rollstream.engines.local import decode_attention, plan
from rollstream.engines.local.plan import Tiles, upload_together

HEADS, GROUP, WIDTH = 2, 3, 16


def largest_error(device, dtype, window, bias, cut=Tiles.shared):
    random = np.random.default_rng(0)
    pages = random.permutation(np.arange(1, 600))
    own = np.split(pages[70:-20], [1, 2, 12, 13, 40, 41, 44, 50, 58, 66, 200])
    contexts = [np.append(pages[: 70 if n < 10 else 0], each) for n, each in enumerate(own)]
    contexts[:4] = [np.concatenate([each[:70], pages[-20:], each[70:]]) for each in contexts[:4]]
    keys, values = torch.tensor(random.normal(size=(2, 600, HEADS, WIDTH)))
    query = torch.tensor(random.normal(size=(len(contexts) + 1, HEADS * GROUP, WIDTH)))
    query, keys, values = (query + bias).to(dtype), (keys + bias).to(dtype), values.to(dtype)
    query[..., 1:] -= bias  # one feature is large in both, and the scores differ by tens
    sets = [each.padded(each.size + 3, len(query)) for each in cut(Tiles.of(contexts, 8))]
    attention = decode_attention.DecodeAttention(upload_together([*chain(*sets)], device))
    ours = attention(*(each.to(device) for each in (query, keys, values)), 0.25, window).cpu()
    assert not ours[-1].any()  # a spare row
    errors = []
    for row, context in enumerate(contexts):
        seen = context[-(window or 0) :]
        k, v = (each[seen].double().repeat_interleave(GROUP, 1) for each in (keys, values))
        shares = (torch.einsum("hd,khd->hk", query[row].double(), k) / 4).softmax(-1)
        errors.append((ours[row] - torch.einsum("hk,khd->hd", shares, v)).abs().max().item())
    return np.max(errors)


@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize("cut", [Tiles.shared, Tiles.trunks, lambda tiles: [tiles]])
@pytest.mark.parametrize("sparse", [False, True])
def test_tiles_add_up_to_plain_attention(window, size, cut, sparse, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_TRUNK", 1)
    if not sparse:
        monkeypatch.setattr(decode_attention.SparseDecode, "suits", lambda *_: False)
    monkeypatch.setattr(decode_attention, "slice_size", lambda _: size)
    assert largest_error(torch.device("cpu"), torch.float32, window, 0, cut) < 1e-5


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, 30), (torch.float16, 300)])
def test_large_scores_cost_no_more_than_the_results_rounding(dtype, bias):
    assert largest_error(torch.device("cpu"), dtype, None, bias) < 4 * torch.finfo(dtype).eps + 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "bias"), [(torch.float32, 0), (torch.bfloat16, 30), (torch.float16, 300)]
)
def test_tiles_add_up_on_a_gpu(dtype, bias, gpu):
    assert largest_error(gpu, dtype, 21, bias) < 4 * torch.finfo(dtype).eps + 4e-3
