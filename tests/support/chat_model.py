"""A tiny chat model with a byte-level tokenizer, and templates in three styles."""

from tests.support.tiny import write_tiny_model

END, OTHER_END = "<|im_end|>", "<|endoftext|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# So `hello` is one token, and `he`, `llo` is another way to sample it.
MERGES = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo"), ("Ċ", "Ċ"), ("a", "b"), ("Ġ", "a")]
CONTEXT = 4096

_TOOLS = r"""
{%- if tools %}{{ '<|im_start|>system\nTools:' }}
{%- for tool in tools %}{{ '\n' + tool.function | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}"""
_CALLS = r"""
{%- for call in m.tool_calls or [] %}
{{- ('\n' if m.content or not loop.first else '') + '<tool_call>\n' + call.function | tojson }}
{{- '\n</tool_call>' }}{% endfor %}"""
_THOUGHT = r"""{{ '<think>\n' + m.reasoning_content | trim + '\n</think>\n\n' }}"""

TEMPLATES = {
    # Knows nothing of tools or reasoning, as SmolLM2's.
    "plain": r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' }}""",
    # Keeps all reasoning, and trims every message.
    "keeping": _TOOLS
    + r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}"""
    + _THOUGHT
    + "{% endif %}{{ m.content | trim }}"
    + _CALLS
    + r"""{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' }}""",
    # Keeps reasoning only since the user last spoke, and can switch it off, as Qwen3's.
    "stripping": _TOOLS
    + r"""
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content and loop.index0 > last.user %}"""
    + _THOUGHT
    + "{% endif %}{{ m.content }}"
    + _CALLS
    + r"""{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}""",
}


def write_chat_model(folder, context=CONTEXT):
    """Its config names a second end token, which its tokenizer does not."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    pairs = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, MERGES))
    pairs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pairs.decoder = decoders.ByteLevel()
    pairs.add_special_tokens([END, OTHER_END, "<|im_start|>"])
    pairs.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    ends = [pairs.token_to_id(OTHER_END), pairs.token_to_id(END)]
    size = pairs.get_vocab_size()
    write_tiny_model(folder, vocab_size=size, eos_token_id=ends, max_position_embeddings=context)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token=END)
    tokenizer.chat_template = TEMPLATES["keeping"]
    tokenizer.save_pretrained(folder)
    for name, template in TEMPLATES.items():
        (folder / f"{name}.jinja").write_text(template)
    return folder
