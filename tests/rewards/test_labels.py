import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.producers.rewards.labels import Labels


def labels(names):
    return Labels({name: [] for name in names.split("|")})


@pytest.mark.parametrize(
    ("names", "reply", "named"),
    [
        ("spam|ham", "**Spam**.", "spam"),
        ("spam|ham", "<answer>ham</answer>", "ham"),
        ("spam|ham", "It is spam. Do not open it.", "spam"),
        ("spam|ham", "spam, ham", None),
        ("spam|ham", "spam\nham", None),
        ("spam|ham", "not spam", None),
        ("spam|ham", "non-spam", None),
        ("spam|ham", "I don't think that it is spam", None),
        ("spam|ham", "spam or not", None),
        ("spam|ham", "a shame", None),
        ("spam|ham", "", None),
        ("spam|ham", "spam " * 1000, None),
        ("spam|not_spam", "It is not spam.", "not_spam"),
        ("spam|not_spam", "It isn't spam.", "not_spam"),
        ("spam|not_spam", "spam / not spam", None),
        ("positive|very positive", "Label: very positive", "very positive"),
        ("yes|no", "No, it is not.", "no"),
        ("yes|no", "Yes or no", None),
        ("spam|ham", "It is not, I think, spam", None),
        ("spam|ham", "Spam is not what it is", None),
        ("yes|no", "No. It is not.", "no"),
        ("-1|0|1", "The label is -1.", "-1"),
        ("-1|0|1", "1.0", "1"),
        ("-1|0|1", "0.1", None),
        ("1|2|12", "1 2", None),
        ("C|C++|C#", "It is C++.", "C++"),
        ("A|A-|B", "It is a B", "B"),
        ("A|A-|B", "A-", "A-"),
        ("<=50K|>50K", ">50k", ">50K"),
        ("+|-", "-", "-"),
        ("正面|负面", "这是正面的", "正面"),
        ("正面|负面", "不是正面", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_names_exactly_one_label(names, reply, named):
    assert labels(names).named_in(reply) == named


def test_only_the_answer_after_the_reasoning_is_scored():
    replies = ["<think>spam or ham?</think>spam", "<think>spam", "ham", None]
    transcripts = [[{"role": "assistant", "content": each}] for each in replies]
    assert [labels("spam|ham").score("SPAM ", each) for each in transcripts] == [1, 0, 0, 0]


def test_an_unknown_or_doubly_spelt_label_is_an_error():
    with pytest.raises(ValueError, match="'eggs' is none of the labels"):
        labels("spam|ham").score("eggs", [])
    with pytest.raises(ValueError, match="spells both"):
        labels("spam|Spam")


@settings(derandomize=True, max_examples=50)
@given(
    st.permutations(["red", "dark red", "blue", "7"]), st.sampled_from([", ", " or ", "\n", "/"])
)
def test_no_list_of_labels_names_one(order, separator):
    assert labels("red|dark red|blue|7").named_in(separator.join(order[:2])) is None
