"""FlexAttention on the stand-in. Like the kernel, it goes by the block mask's lists of tiles."""

import weakref

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.standin.memory import is_ours, on_device, on_host

_rows_of = weakref.WeakKeyDictionary()


def plug_in(flex_attention):
    compiled = flex_attention._kernel

    def kernel(query, *args, **kwargs):
        return (attend if is_ours(query) else compiled())(query, *args, **kwargs)

    flex_attention._kernel = lambda: kernel


def attend(query, key, value, block_mask, scale, enable_gqa=False, kernel_options=None):
    if not all(map(is_ours, (key, value, block_mask.kv_indices))):
        raise RuntimeError("Expected all tensors to be on the same device: flex_attention")
    if block_mask not in _rows_of:
        _rows_of[block_mask] = list(_rows(block_mask))
    return _Attention.apply(query, key, value, _rows_of[block_mask], scale)


def _rows(block_mask):
    """For each tile of queries: its span, the keys of its listed tiles, and which it sees."""
    tile, device = block_mask.BLOCK_SIZE[0], block_mask.kv_indices.device
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    for number, row in enumerate(zip(*(on_host(each)[0, 0] for each in lists), strict=True)):
        partly, wholly = (
            (tiles[:count, None] * tile + torch.arange(tile)).flatten()
            for count, tiles in (row[:2], row[2:])
        )
        queries = torch.arange(number * tile, (number + 1) * tile, device=device)[:, None]
        seen = on_host(block_mask.mask_mod(0, 0, queries, on_device(partly.clone())))
        seen = torch.cat([seen, seen.new_ones(tile, len(wholly))], 1)
        yield slice(number * tile, (number + 1) * tile), torch.cat([partly, wholly]), seen


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, rows, scale):
        ctx.save_for_backward(query, key, value)
        ctx.settings = rows, scale
        qkv = [on_host(each).float() for each in (query, key, value)]
        parts = [_of_row(_operands(qkv, span, keys), seen, scale) for span, keys, seen in rows]
        return on_device(torch.cat(parts, 2).to(query.dtype))

    @staticmethod
    def backward(ctx, upstream):
        rows, scale = ctx.settings
        qkv = [on_host(each).float() for each in ctx.saved_tensors]
        sums = [torch.zeros_like(each) for each in qkv]
        for span, keys, seen in rows:
            operands = [each.detach().requires_grad_() for each in _operands(qkv, span, keys)]
            with torch.enable_grad():
                output = _of_row(operands, seen, scale)
            parts = torch.autograd.grad(output, operands, on_host(upstream)[:, :, span].float())
            sums[0][:, :, span] = parts[0]
            for total, part in zip(sums[1:], parts[1:], strict=True):
                total.index_add_(2, keys, part)
        return *(on_device(each.to(upstream.dtype)) for each in sums), None, None


def _operands(qkv, span, keys):
    return [qkv[0][:, :, span], qkv[1][:, :, keys], qkv[2][:, :, keys]]


def _of_row(operands, seen, scale):
    return scaled_dot_product_attention(*operands, seen, scale=scale, enable_gqa=True)
