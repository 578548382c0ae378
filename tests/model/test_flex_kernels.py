"""FlexAttention's kernels, built by Triton for GPUs that need not be here. None is run."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most that one block may use, by compute capability."""
# Heads, key-value heads and width of SmolLM2-135M and Qwen2.5-1.5B. The other shipped models have
# these widths too, and torch chooses a kernel's tiles by the width alone.
HEADS = ("9:3:64", "12:2:128")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
def test_both_kernels_build_and_fit_shared_memory(capability, tmp_path):
    if not (torch.version.cuda and find_spec("triton")):
        pytest.skip("needs a build of torch for CUDA, with its Triton")
    limit = SHARED_MEMORY[capability]
    dtypes = ["float16", "float32", *["bfloat16"] * (capability >= 80)]
    shapes = [f"{dtype}:{heads}" for dtype in dtypes for heads in HEADS]
    command = [sys.executable, "-m", "tests.support.flex_kernels", str(capability), str(limit)]
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*command, *shapes], cwd=Path(__file__).parents[2], env=env)
    kernels = {(k["shape"], k["way"]): k for k in map(json.loads, output.splitlines())}
    print(*kernels.values(), sep="\n")

    assert list(kernels) == [(shape, way) for shape in shapes for way in ("forward", "backward")]
    assert all(each["target"] == capability and each["binary"] for each in kernels.values())
    assert not {key: k["shared"] for key, k in kernels.items() if not 0 < k["shared"] <= limit}
    # In float32 this shows that TF32 reached the kernel. Triton uses none before sm_80.
    assert capability < 80 or all(each["tensor_cores"] for each in kernels.values())
