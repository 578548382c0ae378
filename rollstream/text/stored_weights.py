"""Which checkpoints that are quantised already can be trained."""

from pathlib import Path
from typing import Literal

from rollstream.schemas.errors import InputError
from rollstream.text.model_folder import CONFIG, read_json, text_settings

Stored = Literal["4-bit", "dequantised"]
"""bitsandbytes' 4 bits stay as they are. FP8 and MXFP4 are widened as they are read."""


def stored_quantization(folder: Path) -> Stored | None:
    """None for plain weights. Refuses a format that cannot be trained."""
    config = read_json(folder / CONFIG)
    settings = config.get("quantization_config") or text_settings(config).get("quantization_config")
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else {}
    method = settings.get("quant_method") or "an unnamed method"
    if settings.get("load_in_4bit"):
        return "4-bit"
    if method in ("fp8", "mxfp4"):
        return "dequantised"
    cause = "whose packed weights cannot be trained here or merged with an adapter"
    if settings.get("load_in_8bit"):
        method = "bitsandbytes in 8 bits"
        cause = "whose results depend on the batch, so sampler and trainer would disagree"
    raise InputError(
        f"the model in {folder} is quantised with {method}, {cause}: use its original, "
        "with lora.quantize=true to hold that in 4 bits"
    )
