"""What torch finds of this machine's GPUs.

It is asked in a process of its own, so that this one keeps neither torch nor a device's context.
"""

import os
import subprocess
import sys
import warnings
from functools import cache

from pydantic import BaseModel, ValidationError

from rollstream.model import accelerator
from rollstream.schemas.errors import one_line

_SECONDS = 300


class Gpu(BaseModel):
    memory: int = 0
    used: int = 0
    """By all processes, the one that asked included."""
    fault: str | None = None
    """Why it cannot run a kernel."""


class GpuSurvey(BaseModel):
    type: str | None = None
    """Of the accelerator that torch would use."""
    gpus: list[Gpu] = []
    torch: str = ""
    toolkit: str | None = None
    """The version of CUDA that torch was built for."""
    fault: str = ""
    """What torch said as it looked for them."""


def survey() -> GpuSurvey:
    return _survey(tuple(os.environ.get(kind.visible) for kind in accelerator.KINDS))


@cache
def _survey(visible: tuple[str | None, ...]) -> GpuSurvey:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return GpuSurvey(fault=f"no answer within {_SECONDS} s")
    try:
        return GpuSurvey.model_validate_json(result.stdout.strip().rpartition("\n")[2])
    except ValidationError:
        said = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
        return GpuSurvey(fault=one_line(said, 300))


def _look() -> GpuSurvey:
    import torch

    from rollstream.model.device import memory_of

    def try_out(device: torch.device) -> Gpu:
        try:
            (torch.ones(1, device=device) + 1).item()
            info = getattr(torch.get_device_module(device.type), "mem_get_info", None)
            free, total = info(device.index) if info else [memory_of(device)] * 2
        except RuntimeError as error:
            return Gpu(fault=one_line(str(error).strip().partition("\n")[0], 300))
        return Gpu(memory=total, used=total - free)

    found = GpuSurvey(torch=torch.__version__, toolkit=torch.version.cuda)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if first := torch.accelerator.current_accelerator(check_available=True):
            indices = range(torch.accelerator.device_count())
            found.type = first.type
            found.gpus = [try_out(torch.device(first.type, index)) for index in indices]
        elif said:
            found.fault = one_line(str(said[0].message).partition(". ")[0], 300)
    return found


if __name__ == "__main__":
    print(f"\n{_look().model_dump_json()}")
