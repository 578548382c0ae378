"""The tiny model's tokenizer, with other architectures."""

from tests.support.tiny import SETTINGS, write_tiny_model

MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
OWN_SETTINGS = {
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen3_next": MOE
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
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
