"""The Triton kernels of decode attention: interpreted on a CPU, built for GPUs, and run on one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from rollstream.engines.local import decode_attention, decode_kernel
from rollstream.engines.local.kv_cache import KVCache
from tests.support import decode_kernels
from tests.support.decode_kernels import CASES, largest_error, shared_memory
from tests.support.engines import assert_conversations_are_right
from tests.support.models import build


@pytest.mark.integration
def test_interpreted_they_give_plain_attention():
    command = [sys.executable, "-m", decode_kernels.__name__]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env)
    errors = list(map(float, output.split()))
    assert len(errors) == len(CASES) and all(each < 2e-5 for each in errors)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kilobytes"), [(75, 64), (80, 163), (86, 99), (90, 227)])
def test_they_build_and_fit_shared_memory(capability, kilobytes):
    for dtype in (torch.float16, torch.float32):
        for shape in ((9, 3, 64), (64, 8, 128), (8, 4, 256)):
            assert 0 < max(shared_memory(capability, dtype, *shape)) <= 1024 * kilobytes


@pytest.mark.gpu
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_on_a_gpu_they_give_plain_attention(dtype, gpu):
    for case in CASES:
        assert largest_error(gpu, dtype, *case) < 4 * torch.finfo(dtype).eps + 2e-5, case


@pytest.mark.gpu
@pytest.mark.kernels
async def test_the_engine_takes_them_and_is_right_without_them(
    start, tmp_path, gpu, monkeypatch, caplog, request
):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    model = build("llama", tmp_path, gpu)
    assert decode_attention.kernel_for(KVCache(model)) is decode_kernel.KernelDecode
    monkeypatch.setattr(decode_kernel.KernelDecode, "__call__", fail)
    decode_attention._tried_kernel.cache_clear()
    request.addfinalizer(decode_attention._tried_kernel.cache_clear)
    engine = start(model)
    assert engine.notice is None and "Failed to find C compiler" in caplog.text
    await assert_conversations_are_right(engine, model, 24, 1e-3)
