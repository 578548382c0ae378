"""Turning a model's folder into a quantised checkpoint, or into the base of a saved adapter."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollstream.text.model_files import fetch_model
from tests.support.exports import edit

load = AutoModelForCausalLM.from_pretrained


def in_4_bits(folder):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    load(folder, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return folder


def in_fp8(folder):
    tensors = load_file(file := folder / "model.safetensors")
    torch.manual_seed(0)
    for name in [each for each in tensors if each.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand([n // 8 for n in tensors[name].shape]) / 32
    save_file(tensors, file, {"format": "pt"})
    config = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
    edit(folder / "config.json", quantization_config=config)
    return folder


def in_mxfp4(folder):
    tensors = load_file(file := folder / "model.safetensors")
    torch.manual_seed(0)
    for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 123, shape, dtype=torch.uint8)
    save_file(tensors, file, {"format": "pt"})
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def under_an_adapter(folder):
    config = LoraConfig(r=2, use_dora=True, init_lora_weights=False, modules_to_save=["norm"])
    get_peft_model(load(folder), config).save_pretrained(adapter := folder.with_name("adapter"))
    return fetch_model(str(adapter))


FORMS = {"4-bit": in_4_bits, "fp8": in_fp8, "mxfp4": in_mxfp4, "adapter": under_an_adapter}
