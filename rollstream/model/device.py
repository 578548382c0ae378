"""Where a model runs."""

import os
import socket

import psutil
import torch

from rollstream.model.accelerator import is_hidden, kind_for, prepare, share_of
from rollstream.schemas.errors import InputError


def pick_device(setting: str, local_rank: int = 0) -> torch.device:
    """Resolves `model.device`. An accelerator named without an index goes by the local rank."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and is_hidden(accelerator.type):
        accelerator = None
    if setting == "auto":
        # Apple's GPU has no distributed backend, so it is used only when asked for.
        setting = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    try:
        device = torch.device(setting)
    except RuntimeError:
        raise InputError(
            f"model.device: {setting!r} is not a device that torch knows; use auto, cpu, cuda or "
            "cuda:1, for example, or install the device's plug-in, such as torch_npu for npu"
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or accelerator.type != device.type:
        raise InputError(f"model.device: torch finds no {device.type} device on this machine")
    index = local_rank if device.index is None else device.index
    if index >= (count := torch.accelerator.device_count()):
        raise InputError(
            f"model.device: {device.type}:{index} is needed, but this machine has {count} "
            f"{device.type} device(s)"
        )
    prepare(device := torch.device(device.type, index))
    return device


def memory_of(device: torch.device) -> int:
    """The device's whole memory in bytes, used or not."""
    describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    # A CPU has no such function, nor has Apple's GPU, which uses the host's memory.
    return int(describe(device).total_memory) if describe else psutil.virtual_memory().total


def allowed_memory(device: torch.device) -> int:
    """The bytes of the device's memory that this process is held to."""
    return int(memory_of(device) * share_of(device))


def give_back(device: torch.device) -> None:
    """Lets other processes have the memory that torch keeps for later tensors."""
    if empty_cache := getattr(torch.get_device_module(device.type), "empty_cache", None):
        empty_cache()


def card_name(device: torch.device) -> str:
    """A name for the card that all processes agree on, however each numbers its devices."""
    describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    if describe and (uuid := getattr(describe(device), "uuid", None)):
        return str(uuid)  # containers on one host have other host names
    listed = os.environ.get(kind_for(device.type).visible)
    return f"{socket.gethostname()}-{listed.split(',')[device.index] if listed else device.index}"
