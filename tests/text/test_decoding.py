import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollstream.text.decoding import Decoder
from tests.support.templates import byte_fallback


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def codec(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = request.param()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return (lambda text: tokenizer.encode(text).ids), Decoder(folder)


def test_a_character_goes_to_the_token_that_completes_it(codec):
    encode, decoder = codec
    pieces = decoder.pieces(np.array(encode("a é日🙂 a<end>"), dtype=np.int32))
    assert pieces[-14:] == ["a", " ", "", "é", "", "", "日", "", "", "", "🙂", " ", "a", "<end>"]


def test_ids_outside_the_vocabulary_are_shown(codec):
    encode, decoder = codec
    assert decoder.decode([*encode("a"), 5000, -1, 2**40]) == f"a<id:5000><id:-1><id:{2**40}>"


@given(ids=st.lists(st.integers(-2, 262), max_size=80))
def test_the_pieces_of_any_ids_join_to_their_text(codec, ids):
    _, decoder = codec
    assert len(decoder.pieces(ids)) == len(ids)
    assert "".join(decoder.pieces(ids)) == decoder.decode(ids)
