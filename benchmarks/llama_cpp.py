"""llama.cpp's own batched benchmark, on a Llama model's float32 weights."""

import json
import subprocess
from pathlib import Path

import torch
from transformers import PreTrainedModel

PROGRAM = "llama-batched-bench"


def write_gguf(model: PreTrainedModel, file: Path) -> None:
    """For timing only: it has no tokenizer, and its rotary features keep transformers' order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(file: Path, sequences: int, prompt: int, new_tokens: int) -> float:
    """It samples nothing. In its favour too, all sequences share one prompt, computed once."""
    sizes = {"-npp": prompt, "-ntg": new_tokens - 1, "-npl": sequences}
    sizes |= {"-c": sequences * 256, "-t": torch.get_num_threads()}
    flags = [str(word) for pair in sizes.items() for word in pair]
    command = [PROGRAM, "-m", str(file), *flags, "-pps", "--output-format", "jsonl"]
    output = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = (output.stdout + output.stderr).splitlines()
    return float(json.loads(next(line for line in lines if line.startswith("{")))["t"])
