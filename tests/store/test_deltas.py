import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rollstream.model.loading import named_weights
from rollstream.store import layout
from rollstream.store.checksums import content_checksum
from rollstream.store.deltas import apply_delta, delta_of, write_deltas
from rollstream.store.tensors import TensorFile, bytes_of, checksum, read_tensors, write_tensors
from tests.support.stores import random_bits

DTYPES = [getattr(torch, name) for name in layout.TORCH_NAMES.values()]
SHAPES = st.lists(st.integers(0, 7), max_size=3)


def write_delta(base, new, *limit):
    files = {shard.name: TensorFile([shard]) for shard in layout.shards_in(new)}
    data = {name: {n: bytes_of(t) for n, t in file.items()} for name, file in files.items()}
    return write_deltas(base, new, data, *limit)


def apply_deltas(new, folder):
    for shard in layout.shards_in(folder):
        apply_delta(delta_of(new / shard.name), [shard])


def as_tensors(specs, contents):
    return {
        f"t{n}": bits.view(dtype).reshape(shape) if len(bits) else torch.empty(shape, dtype=dtype)
        for n, ((dtype, shape), bits) in enumerate(zip(specs, contents, strict=True))
    }


@pytest.mark.integration
@given(
    specs=st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES), min_size=1, max_size=6),
    share=st.sampled_from([0, 0.01, 0.3, 1]),
    shard_bytes=st.sampled_from([1, 200, 10**6]),
    chunk_bytes=st.sampled_from([6, 64, 2**23]),
    seed=st.integers(0, 2**32),
)
def test_a_chain_of_deltas_gives_the_same_bits(specs, share, shard_bytes, chunk_bytes, seed):
    generator = torch.Generator().manual_seed(seed)

    def changed(bits, spec):
        hit = torch.rand(len(bits), generator=generator) < share
        return torch.where(hit, random_bits(*spec, generator), bits)

    with tempfile.TemporaryDirectory() as name, patch.object(layout, "CHUNK_BYTES", chunk_bytes):
        root, contents = Path(name), [random_bits(*spec, generator) for spec in specs]
        write_tensors(root / "0", as_tensors(specs, contents), shard_bytes)
        follower = shutil.copytree(root / "0", root / "follower")
        for version in (1, 2):
            contents = list(map(changed, contents, specs))
            published = write_tensors(root / str(version), as_tensors(specs, contents), shard_bytes)
            assert write_delta(root / str(version - 1), root / str(version), 1e9)
            apply_deltas(root / str(version), follower)
            assert content_checksum(follower) == published
            read = read_tensors(str(follower), published)
            for n, bits in enumerate(contents):
                assert read[f"t{n}"].reshape(-1).view(torch.uint8).tolist() == bits.tolist()


def test_a_change_that_numbers_would_not_show_is_carried(tmp_path):
    before, after = torch.zeros(1000, dtype=torch.int16), torch.zeros(1000, dtype=torch.int16)
    before[1], after[1], after[2] = 0x7FC0, 0x7FC1, -0x8000  # another NaN, and minus zero
    old = write_tensors(tmp_path / "old", {"w": before.view(torch.bfloat16)})
    new = write_tensors(tmp_path / "new", {"w": after.view(torch.bfloat16)})
    assert write_delta(tmp_path / "old", tmp_path / "new")
    apply_deltas(tmp_path / "new", tmp_path / "old")
    assert old != content_checksum(tmp_path / "old") == new


@pytest.mark.parametrize(
    "other",
    [
        {"w": torch.randn(1000, generator=torch.Generator().manual_seed(0))},
        {"w": torch.zeros(1000, dtype=torch.int32)},
        {"w": torch.zeros(10, 100)},
        {"v": torch.zeros(1000)},
    ],
)
def test_there_is_no_delta_that_is_large_or_to_another_layout(tmp_path, other):
    write_tensors(tmp_path / "old", {"w": torch.zeros(1000)})
    write_tensors(tmp_path / "new", other)
    assert not write_delta(tmp_path / "old", tmp_path / "new")
    assert not list(tmp_path.rglob("*.delta"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: data.replace(b"delta 1", b"delta 2")]
)
def test_a_delta_that_is_cut_short_or_of_a_later_format_is_refused(tmp_path, damage):
    write_tensors(tmp_path / "old", {"w": torch.zeros(1000)})
    write_tensors(tmp_path / "new", {"w": torch.eye(1, 1000)[0]})
    write_delta(tmp_path / "old", tmp_path / "new")
    delta = tmp_path / "new/model.delta"
    delta.write_bytes(damage(delta.read_bytes()))
    with pytest.raises(ValueError):
        apply_deltas(tmp_path / "new", tmp_path / "old")


def test_transformers_loads_shards_with_tied_embeddings(tmp_path, tiny_model):
    weights = {
        k: v + 1 for k, v in named_weights(AutoModelForCausalLM.from_pretrained(tiny_model)).items()
    }
    published = write_tensors(folder := tmp_path / "version", weights, 50_000)
    assert len(layout.shards_in(folder)) > 3
    shutil.copy(tiny_model / "config.json", folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert checksum(named_weights(model)) == published
    assert torch.equal(model.lm_head.weight, weights["model.embed_tokens.weight"])
