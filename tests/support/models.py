"""Tiny models of many architectures, and the plain computation that fast paths must match."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollstream.model.loading import load_model
from rollstream.model.sparse_attention import stock_attention
from rollstream.schemas.rollouts import Segment, Trajectory
from rollstream.schemas.token_sets import as_flags, pack_set, set_bits
from tests.support.architectures import OWN_SETTINGS
from tests.support.tiny import VOCAB_SIZE

CPU = torch.device("cpu")
WINDOW = 8

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 16},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_next": _LLAMA | OWN_SETTINGS["qwen3_next"] | {"head_dim": 16},  # linear attention
    "gpt2": _SIZES,
    "phi": _LLAMA,  # a bias in the output layer
    "cohere": _LLAMA | {"logit_scale": 0.5},
    "granite": _LLAMA | {"logits_scaling": 3.0},
    "gemma2": _LLAMA
    | {
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 1.0,
    },
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "bloom": _SIZES,  # positions are biases, built from a 2D mask
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
# Only the tests of long conversations go through these.
OTHER_ATTENTION = {
    "gemma3_text": _LLAMA | _MIXED | {"head_dim": 8, "query_pre_attn_scalar": 8},
    "gpt_oss": _LLAMA | _MIXED | _EXPERTS | {"head_dim": 8, "num_experts_per_tok": 2},  # sinks
    "deepseek_v3": _LLAMA  # values that are narrower than keys
    | {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
}


def build(architecture, folder, device=CPU, dtype=torch.float32):
    config = AutoConfig.for_model(
        architecture,
        vocab_size=VOCAB_SIZE,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=1,
        pad_token_id=0,
        **(ARCHITECTURES | OTHER_ATTENTION)[architecture],
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return load_model(folder, device, dtype)


def fix_logits(model, logits):
    """Makes a model with an output bias give these logits whatever it reads."""
    head = model.get_output_embeddings()
    head.weight.data.zero_()
    head.bias.data.fill_(-1e4)
    head.bias.data[: len(logits)] = torch.tensor(logits)
    return model


def ids(tokens):
    return np.array(tokens, np.int32)


def given(tokens, parent=None):
    return Segment(tokens=ids(tokens), parent=parent)


def packed(tokens):
    return pack_set(np.packbits(np.bincount(tokens) > 0, bitorder="little").tobytes())


def sampled(tokens, parent=None, temperature=1.0, allowed=None):
    return Segment(
        tokens=ids(tokens),
        logprobs=np.zeros(len(tokens), np.float32),
        allowed=allowed and list(map(packed, allowed)),
        version=0,
        temperature=temperature,
        parent=parent,
    )


def trajectory(*segments):
    return Trajectory(group="g", group_size=1, rollout="r", segments=list(segments))


def sampled_in_context(trajectories):
    """Yields each sampled segment with all the tokens that come before it."""
    for t in trajectories:
        paths = {-1: []}
        for index, (segment, parent) in enumerate(zip(t.segments, t.parents(), strict=True)):
            paths[index] = paths[parent] + segment.tokens.tolist()
            if segment.sampled:
                yield paths[parent], segment


def plain_logprobs(model, trajectories):
    """One stock forward pass for each sampled segment."""
    parts = []
    for context, segment in sampled_in_context(trajectories):
        tokens = torch.tensor(context + segment.tokens.tolist(), device=model.device)
        with stock_attention(model):
            logits = model(tokens[None]).logits[0, len(context) - 1 : -1].float()
        if segment.allowed:
            flags = np.stack(
                [as_flags(set_bits(each), logits.shape[1]) for each in segment.allowed]
            )
            logits = logits.where(torch.tensor(flags, device=model.device), -1e9)
        logprobs = (logits / segment.temperature).log_softmax(-1)
        parts.append(logprobs.gather(1, tokens[len(context) :, None])[:, 0])
    return torch.cat(parts)


def count_tokens_fed(model):
    """A list that gains the number of input tokens of each forward pass."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: counts.append(inputs[0].numel())
    )
    return counts
