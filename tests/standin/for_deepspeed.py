"""The stand-in as DeepSpeed's accelerator. It takes the code paths of a device with streams."""

import os

import torch

from tests.standin import NAME, device
from tests.standin.collectives import BACKEND
from tests.standin.memory import is_ours, usage


def plug_in(real_accelerator):
    if os.environ.get("DS_ACCELERATOR") != NAME:
        return
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    def answer(value):
        return lambda self, *args, **kwargs: value

    def tensors_of(dtype):
        return lambda self, values: torch.tensor(values, dtype=dtype, device=NAME)

    class Accelerator(CPU_Accelerator):
        Stream = Event = device.Stream
        current_stream = default_stream = answer(device.Stream())
        is_synchronized_device = answer(False)
        is_fp16_supported = use_host_timers = answer(True)
        communication_backend_name = answer(BACKEND)
        current_device_name = answer(f"{NAME}:0")
        current_device = answer(torch.device(NAME, 0))
        device_count = answer(1)
        FloatTensor, ByteTensor = tensors_of(torch.float32), tensors_of(torch.uint8)

        def device_name(self, index=None):
            return NAME if index is None else f"{NAME}:0"

        def on_accelerator(self, tensor):
            return is_ours(tensor)

        def total_memory(self, index=None):
            return usage.total

    real_accelerator.ds_accelerator = Accelerator()
