"""Builds FlexAttention's kernels for a GPU that is not here, and prints what they need, as JSON.

    python -m tests.support.flex_kernels 86 101376 float16:12:2:128 ...

takes a compute capability, its bytes of shared memory, and then number type, heads, key-value heads
and head width. The product's own call is traced without data. Inductor then generates its Triton
kernels while torch describes the absent GPU, and Triton compiles them. This changes torch for good,
and leans on its private functions, so it has a process of its own.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention as torchs
from triton.backends.compiler import GPUTarget

from benchmarks.shapes import Shape, random_batch
from rollstream.model.flex_attention import FlexAttention, _kernel
from rollstream.model.tree import pack

GPU = torch.device("cuda", 0)


def traced(dtype, heads, key_heads, width):
    """The forward graph and the backward one."""
    graphs, real_compile = [], torch.compile

    def note(graph, _):
        graphs.append(graph)
        outputs = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        return make_boxed_func(lambda *_: [e if e is None else _like(e, "meta") for e in outputs])

    def compile_(function, **options):
        return real_compile(function, **options | {"backend": aot_autograd(fw_compiler=note)})

    tree = pack(random_batch(Shape(system=200, question=50, reply=90, groups=1), 100))
    kind = {"dtype": dtype, "device": "meta", "requires_grad": True}
    inputs = [torch.empty(1, n, len(tree), width, **kind) for n in (heads, key_heads, key_heads)]
    with patch.object(torch, "compile", compile_), patch.object(torchs, "_validate_device"):
        _kernel.cache_clear()
        FlexAttention(tree, torch.device("meta"))(inputs, None, None).sum().backward()
    return graphs


def describe_a_gpu(capability, shared):
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=f"sm_{capability}",
        gcnArchName="",
        major=major,
        minor=minor,
        total_memory=2**34,
        L2_cache_size=2**22,
        multi_processor_count=100,
        warp_size=32,
        regs_per_multiprocessor=2**16,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=1024,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared,
    )
    for holder in (torch.cuda, CudaInterface, CudaInterface.Worker):
        holder.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_compute_capability = lambda *_: capability
    target = GPUTarget("cuda", capability, properties.warp_size)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    scheduler.has_triton = torch.utils._triton.has_triton = lambda: True
    config.compile_threads, config.use_static_cuda_launcher = 1, False


def built(graph, is_backward):
    """The graph's attention kernel. The pointwise ones around it need next to no shared memory."""
    for part in graph.modules():
        for node in part.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", GPU)
        part.recompile()
    kernels = []

    def compile_without_loading(tuner, *_, **__):
        if tuner.fn.__name__.startswith("triton_tem_"):
            kernels.extend(tuner._precompile_config(each).kernel for each in tuner.configs)

    fake = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with fake, torch.no_grad():
        inputs = [_like(n.meta["val"], GPU) for n in graph.graph.find_nodes(op="placeholder")]
        on_gpu = make_fx(graph, select_decomp_table())(*inputs)
    with V.set_fake_mode(fake), DebugContext(), torch.no_grad():
        lowering = GraphLowering(on_gpu, inputs, fake.shape_env, is_backward=is_backward)
        with (
            V.set_graph_handler(lowering),
            V.set_extern_kernel_nodes([]),
            patch.object(CachingAutotuner, "precompile", compile_without_loading),
        ):
            lowering.run(*inputs)
            lowering.compile_to_module()
    (kernel,) = kernels
    return kernel


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def main():
    capability, shared, *shapes = sys.argv[1:]
    torch.backends.cuda.matmul.allow_tf32 = True  # as the product sets a GPU up
    cases = {}
    for shape in shapes:
        dtype, *sizes = shape.split(":")
        cases[shape] = traced(getattr(torch, dtype), *map(int, sizes))
    describe_a_gpu(int(capability), int(shared))
    for shape, graphs in cases.items():
        for way, graph in zip(("forward", "backward"), graphs, strict=True):
            kernel = built(graph, way == "backward")
            facts = {"shape": shape, "way": way, "target": kernel.metadata.target.arch}
            facts |= {"shared": kernel.metadata.shared, "binary": len(kernel.asm["cubin"])}
            facts["tensor_cores"] = "mma" in kernel.asm["ptx"]
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
