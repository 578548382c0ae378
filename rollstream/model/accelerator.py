"""All that differs between makers of accelerators. Importing it does not import torch.

Everything else goes through `torch.accelerator` and DeepSpeed's accelerator layer.
"""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Kind:
    type: str
    """As torch names it."""
    visible: str
    """The variable that lists the devices which a process may use."""
    tool: str
    """A program that comes with the driver."""
    collectives: str
    """How the variables of its collective library begin."""
    ascending: bool = False
    """Whether `visible` must be in order."""
    graph: str | None = None
    """The class in its torch module that records kernels, where we use one."""

    @property
    def is_present(self) -> bool:
        """Whether this machine seems to have one. It costs nothing, but only torch can tell."""
        return bool(os.environ.get(self.visible) or shutil.which(self.tool))

    def showing(self, devices: Iterable[str]) -> dict[str, str]:
        """The environment of a process that sees only these."""
        if self.ascending:
            devices = sorted(devices, key=lambda name: (len(name), name))
        return {self.visible: ",".join(devices)}


CUDA = Kind("cuda", "CUDA_VISIBLE_DEVICES", "nvidia-smi", "NCCL_", graph="CUDAGraph")
KINDS = (
    CUDA,
    Kind("npu", "ASCEND_RT_VISIBLE_DEVICES", "npu-smi", "HCCL_", ascending=True),
    Kind("xpu", "ZE_AFFINITY_MASK", "xpu-smi", "CCL_"),
    Kind("mlu", "MLU_VISIBLE_DEVICES", "cnmon", "CNCL_"),
)
COLLECTIVE_PREFIXES = ("GLOO_", *(kind.collectives for kind in KINDS))

_AMD_DRIVER = "/dev/kfd"
_FRACTION = "per_process_memory_fraction"
_shares: dict[str, float] = {}
"""By type, the caps that can be set only once torch has the device."""


def kind_for(setting: str) -> Kind:
    """The kind that `model.device` names, or else the one that this machine seems to have."""
    named = (kind for kind in KINDS if kind.type == setting.partition(":")[0])
    return next(named, None) or next((kind for kind in KINDS if kind.is_present), CUDA)


def has_a_driver() -> bool:
    return any(shutil.which(kind.tool) for kind in KINDS) or os.path.exists(_AMD_DRIVER)


def is_hidden(device_type: str) -> bool:
    """Whether its list of visible devices is empty, which some drivers take to mean all."""
    return any(kind.type == device_type and os.environ.get(kind.visible) == "" for kind in KINDS)


def hold_to_share(kind: Kind, share: float) -> None:
    """Limits this process to a share of a device's memory. Call it before torch is imported."""
    if kind is not CUDA:
        _shares[kind.type] = share
        return
    name = _allocator_variable()
    if _FRACTION not in (settings := os.environ.get(name, "")):
        os.environ[name] = f"{settings},{_FRACTION}:{share:g}".lstrip(",")


def share_of(device: "torch.device") -> float:
    """The part of a device's memory that this process is held to."""
    if device.type != CUDA.type:
        return _shares.get(device.type, 1.0)
    stated = re.search(rf"{_FRACTION}: *([\d.e-]+)", os.environ.get(_allocator_variable(), ""))
    return float(stated[1]) if stated else 1.0


def _allocator_variable() -> str:
    return "PYTORCH_ALLOC_CONF" if "PYTORCH_ALLOC_CONF" in os.environ else "PYTORCH_CUDA_ALLOC_CONF"


def prepare(device: "torch.device") -> None:
    """Sets this process up for an accelerator that it is going to use."""
    import torch

    if device.type in _shares:
        module = torch.get_device_module(device.type)
        if cap := getattr(module, "set_per_process_memory_fraction", None):
            cap(_shares[device.type], device.index)
    # cuDNN, which an H100 prefers, makes a plan for each new shape, and most shapes are new.
    torch.backends.cuda.enable_cudnn_sdp(False)


def allow_tf32() -> None:
    """Lets this process's float32 products on a GPU round their factors to ten bits."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True


def uses_tf32(device: "torch.device", dtype: "torch.dtype") -> bool:
    import torch

    return device.type != "cpu" and dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32


def has_bfloat16(device: "torch.device") -> bool:
    """Whether it computes in bfloat16, as NVIDIA's cards do from compute capability 8 on."""
    import torch

    return device.type != CUDA.type or torch.cuda.get_device_capability(device)[0] >= 8


def talk_over(interface: str, device_type: str) -> None:
    """Keeps the ranks' sockets on one network interface."""
    own = (kind.collectives for kind in KINDS if kind is CUDA or kind.type == device_type)
    for prefix in ("GLOO_", *own):
        os.environ[f"{prefix}SOCKET_IFNAME"] = interface
