"""Bringing float32 master weights into line with a version that was published in 16 bits.

Updates that are too small to change a published weight add up in its master's low bits.
"""

import torch
from torch import Tensor

_CHUNK = 2**22


def reconciled(master: Tensor, published: Tensor) -> Tensor:
    """The float32 numbers nearest to `master` that round to `published`, bit for bit.

    A master that is beyond even the next 16-bit number says nothing, and is given up.
    """
    result = published.to(master.device, torch.float32, copy=True).contiguous()
    if published.dtype.itemsize == 2 and result.numel():
        chunks = (each.detach().reshape(-1).split(_CHUNK) for each in (result, master, published))
        for target, own, wanted in zip(*chunks, strict=True):
            target.copy_(_nearest(own, wanted.to(own.device)))
    return result


def _nearest(master: Tensor, published: Tensor) -> Tensor:
    def rounds_right(values: Tensor) -> Tensor:
        return values.to(published.dtype).view(torch.int16) == published.view(torch.int16)

    exact = published.float()
    direction = torch.where(master > exact, torch.inf, -torch.inf).to(published.dtype)
    spacing = published.nextafter(direction).float() - exact
    halfway = exact + spacing / 2
    edge = torch.where(rounds_right(halfway), halfway, halfway.nextafter(exact))
    is_near = (master - exact).abs() <= 1.5 * spacing.abs()
    moved = torch.where(is_near & rounds_right(edge), edge, exact)
    return torch.where(rounds_right(master), master, moved)
