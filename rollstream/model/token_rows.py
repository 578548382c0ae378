"""Telling from a model's weights which of its tokens it was never trained to write."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import safe_open

from rollstream.model.loading import check_files

_OUTPUT_LAYERS = ("lm_head.weight", "embed_out.weight")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embeddings.weight")
_SAMPLED_ROWS = 2048
_CLOSE = 0.1
"""As a share of a typical row's distance from the mean row."""


def untrained_tokens(folder: Path, tokens: Collection[int], added: Collection[int]) -> set[int]:
    """Those whose row of the output layer is close to zero, the mean, or another added token's.

    Resizing begins a row at the mean, and training moves all rows that are never a target alike.
    """
    check_files(folder)
    files = [safe_open(file, "pt") for file in sorted(folder.glob("model*.safetensors"))]
    tables = (
        file.get_slice(name)
        for ends in (_OUTPUT_LAYERS, _EMBEDDINGS)
        for file in files
        for name in file.keys()  # noqa: SIM118
        if name.endswith(ends)
    )
    if (table := next(tables, None)) is None:
        return set()
    size = table.get_shape()[0]
    sample = table[:: max(size // _SAMPLED_ROWS, 1)].float()
    mean = sample.mean(0)
    close = _CLOSE * (sample - mean).norm(dim=1).median()
    rows = {token: table[token : token + 1][0].float() for token in added if token < size}

    def is_untrained(token: int) -> bool:
        others = [torch.zeros_like(mean), mean, *(row for t, row in rows.items() if t != token)]
        return bool((torch.stack(others) - rows[token]).norm(dim=1).min() < close)

    return {token for token in tokens if token in rows and is_untrained(token)}
