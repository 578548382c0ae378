"""Each attention over a tree against one dense mask."""

import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.shapes import Shape, random_batch
from rollstream.model import block_attention, products
from rollstream.model import flex_attention as flex
from rollstream.model.layouts import dense_mask
from rollstream.model.recomputed_attention import RecomputedAttention
from rollstream.model.tree import pack, with_filler
from tests.support.models import CPU
from tests.support.scoring import batches

pytestmark = pytest.mark.integration

trees = batches.map(pack).map(with_filler)
windows = st.none() | st.integers(1, 6)
# Over two tokens, replies also share their beginnings.
LARGE = [
    pack(random_batch(Shape(300, 20, 30, turns=2, observation=9, groups=groups), vocab_size))
    for groups, vocab_size in ((1, 2), (2, 1000))
]


def inputs(tree, device=CPU, dtype=torch.float32):
    """Laid out by token, as a model's are."""
    torch.manual_seed(0)
    drawn = (torch.randn(1, len(tree), heads, 8, device=device, dtype=dtype) for heads in (4, 2, 2))
    return [each.transpose(1, 2).requires_grad_() for each in drawn]


def visible(tree, window):
    ages = torch.from_numpy(tree.positions[:, None] - tree.positions)
    return (dense_mask(tree, CPU, torch.float32)[0, 0] == 0) & (ages < (window or len(tree)))


def dense(tree, qkv, scale, window):
    mask = visible(tree, window).to(qkv[0].device)
    floats = (each.float() for each in qkv)
    return scaled_dot_product_attention(*floats, mask, scale=scale, enable_gqa=True)


def assert_like_dense(attention, tree, qkv, tolerance=1e-5, *, gradients=True, window=None):
    results = []
    for attend in (attention, partial(dense, tree)):
        with torch.set_grad_enabled(gradients):
            output = attend(qkv if gradients else [*map(torch.detach, qkv)], 0.3, window).float()
        pull = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
        results.append([output, *(torch.autograd.grad(output, qkv, pull) if gradients else ())])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@settings(max_examples=60)
@for_all(trees, st.integers(1, 9), windows)
def test_blocks_give_the_values_and_gradients_of_a_dense_mask(tree, size, window):
    with mock.patch.object(block_attention, "BLOCK_NODES", size):
        attention = block_attention.BlockAttention(tree, torch.float32)
    with mock.patch.object(block_attention, "KEPT_KEYS", 6):
        assert_like_dense(attention, tree, inputs(tree), window=window)
    assert_like_dense(RecomputedAttention(tree), tree, inputs(tree), window=window)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@settings(max_examples=60)
@for_all(trees | st.sampled_from(LARGE), st.sampled_from([1, 2, 7, 128]), st.integers(1, 9))
def test_so_do_blocks_by_plain_products_among_fused_ones(tree, size, fewest_keys):
    size = 128 if len(tree) > 300 else size
    with (
        mock.patch.object(block_attention, "BLOCK_NODES", size),
        mock.patch.object(block_attention, "KEYS_FOR_PRODUCTS", range(fewest_keys, 400)),
        mock.patch.object(products, "onednn_use", lambda: "always"),
    ):
        attention = block_attention.BlockAttention(tree, torch.float32)
        assert_like_dense(attention, tree, inputs(tree), 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_blocks_of_the_real_size(dtype, tolerance):
    tree = LARGE[0]
    attention = block_attention.BlockAttention(tree, dtype)
    assert_like_dense(attention, tree, inputs(tree, dtype=dtype), tolerance)


def test_a_block_sees_no_more_than_a_path_and_itself():
    tree = LARGE[1]
    most = tree.positions.max() + block_attention.BLOCK_NODES
    blocks = block_attention._Blocks(tree, None, block_attention.BLOCK_NODES, torch.float32)
    assert max(block.mask.shape[1] for block in blocks) <= most < len(tree) / 2


@settings(max_examples=60)
@for_all(trees, st.integers(1, 6), windows)
def test_flex_lists_the_tiles_that_are_seen_in_part_or_whole(tree, tile, window):
    with mock.patch.object(flex, "TILE", tile):
        mask = flex.FlexAttention(tree, CPU).mask(window)
    side = mask.shape[-1]
    seen = torch.eye(side, dtype=torch.bool)
    seen[: len(tree), : len(tree)] = visible(tree, window)
    nodes = torch.arange(side)
    assert torch.equal(mask.mask_mod(0, 0, nodes[:, None], nodes), seen)

    by_tile = seen.view(side // tile, tile, -1, tile).sum((1, 3)).numpy()
    below = np.tri(len(by_tile), k=-1, dtype=bool)
    whole = (by_tile == tile * tile) & below

    def listed(counts, indices):
        table = np.zeros_like(whole)
        for row, count, own in zip(table, counts[0, 0], indices[0, 0], strict=True):
            row[own[:count].tolist()] = True
        return table

    partly = listed(mask.kv_num_blocks, mask.kv_indices)
    assert np.array_equal(listed(mask.full_kv_num_blocks, mask.full_kv_indices), whole)
    # A tile's extremes cannot show that a window hides just the ancestors in it.
    spare = partly & (by_tile == 0) & (window is not None)
    assert np.array_equal(partly & ~spare, (by_tile > 0) & ~whole)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_forward_without_its_kernel(monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    tree = LARGE[0]
    assert_like_dense(flex.FlexAttention(tree, CPU), tree, inputs(tree), gradients=False)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch compiles CPU kernels with g++")
def test_flex_forward_as_compiled_for_a_cpu():
    """Only the compiled kernel reads the lists of tiles. It has no backward pass on a CPU."""
    for tree, window in zip(LARGE, (None, 200), strict=True):
        attention = flex.FlexAttention(tree, CPU)
        assert_like_dense(attention, tree, inputs(tree), gradients=False, window=window)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_flex_on_a_gpu(dtype, tolerance, gpu):
    for tree in (*LARGE, with_filler(pack([]))):
        qkv = inputs(tree, gpu, dtype)
        for window in (None, 200):
            assert_like_dense(flex.FlexAttention(tree, gpu), tree, qkv, tolerance, window=window)
