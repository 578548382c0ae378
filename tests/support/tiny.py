"""A tiny random chat model with a character tokenizer, built without a download."""

import string

END, PAD = 1, 0
SPECIALS = ["<pad>", "<end>", "<user>", "<assistant>", "<system>", "<unk>"]
ALPHABET = string.digits + string.ascii_lowercase + " +?"
VOCAB_SIZE = len(SPECIALS) + len(ALPHABET)
CONTEXT = 512
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SETTINGS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    # Wide enough that a token's log-prob visibly depends on its context.
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": PAD,
}


def write_tiny_model(folder, seed=0, **config):
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocab = {token: index for index, token in enumerate([*SPECIALS, *ALPHABET])}
    characters = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    characters.add_special_tokens(SPECIALS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="<end>", pad_token="<pad>", unk_token="<unk>"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    settings = SETTINGS | {"tie_word_embeddings": True}
    torch.manual_seed(seed)
    LlamaForCausalLM(LlamaConfig(**settings | config)).save_pretrained(folder)
    return folder
