"""The tiny model's tokenizer, with other architectures."""

from tests.support.tiny import SETTINGS, write_tiny_model

MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KEYS = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": _WINDOWED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": SETTINGS["vocab_size"],
    "hidden_size_per_layer_input": 8,
}
OWN_SETTINGS = {
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen3_next": MOE | _DELTA_RULE | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": MOE | _DELTA_RULE | {"shared_expert_intermediate_size": 32},
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": _WINDOWED,
    "gemma3n_text": _SHARED_KEYS | {"laurel_rank": 4},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "minimax": {"num_local_experts": 2, "block_size": 8},
    "mistral": {"sliding_window": 12},
}


def write_model(folder, architecture, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = SETTINGS | {"head_dim": 16} | OWN_SETTINGS.get(architecture, {}) | changes
    write_tiny_model(folder)
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
