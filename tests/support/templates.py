"""The chat templates that the installed TRL ships, each with a tiny tokenizer of its tags."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.chat import Chat

# The others are TRL's own changes to these.
TEMPLATES = {
    path.stem: path
    for folder in getattr(find_spec("trl"), "submodule_search_locations", ())
    for path in sorted(Path(folder, "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_TAG = re.compile(
    rf"<[|{_BAR}][\w\u2581\"]+[|{_BAR}]?>|<\w+\|>|\[/?[A-Z_]{{4,}}\]"
    r"|</?(?:think|tool_call|tool_response|assistant|\w+_of_\w+)>"
)
# Those that a model with such a template stops at, by the first sign that the template has.
_ENDS = {
    "<|observation|>": ["<|user|>", "<|observation|>"],
    "<|return|>": ["<|return|>", "<|call|>"],
    "<turn|>": ["<turn|>", "<|tool_response>"],
    **{
        end: [end]
        for end in (
            *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|END_OF_TURN_TOKEN|>"),
            *("<end_of_turn>", "<end_of_utterance>", "</assistant>"),
            *("<|content_model_end_sampling|>", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>"),
        )
    },
}


def chat_with(source, folder, **settings):
    """As with DeepSeek's models, only the tokens that end a reply are marked as special."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    ends = [*next((ends for sign, ends in _ENDS.items() if sign in source), []), "</s>"]
    tokenizer.add_special_tokens(["<s>", *ends])
    tags = {*_TAG.findall(source), *settings.pop("tags", ())} - {*ends}
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(tags)])

    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            "vocab_size": tokenizer.get_vocab_size(),
            "max_position_embeddings": 32_000,
            "eos_token_id": list(map(tokenizer.token_to_id, ends)),
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
        }
        | settings.pop("tokenizer", {}),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(source)
    return Chat(folder, ModelSettings(path=folder.name, **settings))


def byte_fallback():
    """Like Llama 2's: a word's space is lost when it is decoded alone."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1, content=" "),
        ]
    )
    return tokenizer
