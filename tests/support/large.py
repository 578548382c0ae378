"""The shapes of the models in examples/large."""

from transformers import AutoConfig

from benchmarks.gpu_models import config_of

CONFIGS = {
    "Qwen/Qwen2.5-7B-Instruct": AutoConfig.for_model(
        "qwen2",
        num_hidden_layers=28,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=152064,
    ),
    "Qwen/Qwen3-235B-A22B": AutoConfig.for_model(
        "qwen3_moe",
        num_hidden_layers=94,
        hidden_size=4096,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=1536,
        vocab_size=151936,
    ),
}
SHAPES = CONFIGS | {"Qwen/Qwen2.5-1.5B-Instruct": config_of("Qwen2.5-1.5B")}
