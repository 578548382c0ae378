import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.producers.rewards.maths import reward


def score(reply, answer):
    return reward({"answer": answer}, [{"role": "assistant", "content": reply}])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("#### 18\n" + "That is how the farmer gets there. " * 12, 18),
        ("#### 18 " + "and so on " * 60 + "\nI checked it 2 times.", "9 * 2 = 18\n#### 18"),
        ("#### 18. She sells 9 eggs.", 18),
        ("#### 1. Count the eggs\nThere are 9.\n#### 2. Sell them\nShe makes $18.", 18),
        ("#### Step 1\nThere are 9, so 18.", 18),
        ("#### Final Answer\n\n18 dollars for 9 eggs", 18),
        (r"So \boxed{18}, after 3 steps.", "18"),
        (r"\boxed{17} is wrong: \boxed{x = 18}. It goes in \boxed{}.", 18),
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"\boxed{-\dfrac12}", "-1/2"),
        (r"\boxed{2\frac{1}{2}}", 2.5),
        (r"\boxed{0.333333}", r"\frac{1}{3}"),
        (r"\boxed{\$1{,}000}", 1000),
        (r"\boxed{1\,000 \text{ cm}^2}", "1,000"),
        (r"\boxed{90^\circ}", 90),
        (r"\boxed{25\%}", 25),
        ("The answer is **$1,234.00**.", 1234),
        ("The answer is 18 eggs, 2 more than before.", 18),
        ("The answer is 9 * 2 = 18 because 9 eggs are left.", 18),
        ("**Answer:** She sells 9 eggs for $18.\nThat took 2 steps.", 18),
        ("The final answer is:\n\\[\n18\n\\]\nin 2 steps", 18),
        ("<answer> 18 </answer> 3", 18),
        ("It is 25%.", 0.25),
        ("It falls to \u22125 degrees.", -5),
        ("She has -$5.", -5),
        ("It weighs 18kg", "18 kg"),
        ("About 1.5 million.", 1_500_000),
        ("That leaves 3/4 of it", 0.75),
        ("It is .5", 0.5),
        ("0.00001", 1e-05),
        ("so...18", 18),
        ("Each correct answer is worth 2, so she gets 18.", 18),
        ("16-3=13", 13),
        ("On day 3, 18 were left.", 18),
        ("9 eggs:\n- 18 dollars", 18),
        (r"<think>\boxed{17}? No.</think>It is 18.", 18),
        ("The answer is Paris.", "paris"),
        (r"\boxed{\text{(B)}}", "B"),
        (r"\boxed{ 2\sqrt{3} }", r"2\sqrt{3}"),
    ],
)
def test_a_right_answer_scores_1(reply, answer):
    assert score(reply, answer) == 1


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("", [0]),
        ("16-3", [16, 3, -3]),
        (r"\boxed{16 - 3}", [16, 3, -3]),
        ("The answer is 16 - 3", [16, 3, -3]),
        ("15 16 17 18", [15, 17, 18]),
        ("16, 17, and 18", [16, 18]),
        ("The answer is 17 or 18.", [17, 18]),
        ("#### 17, 18, 19", [17, 18, 19]),
        (r"\boxed{17, 18}", [17, 18]),
        (r"18, so \boxed{19}", [18]),
        ("#### 180", [18, 80]),
        ("-18", [18]),
        ("1.18", [18, 1]),
        ("1,018", [18, 1]),
        ("10000001", [10_000_000]),
        ("1/0", [0, 1]),
        (r"\boxed{2\sqrt{3}}", [2, 3]),
        (r"\boxed{2\pi}", [2]),
        (r"\boxed{2}", ["2x", r"2\pi"]),
        ("<think>It is 18", [18]),
        ("<think>It is 18</think>I do not know.", [18]),
        ("Not Paris but Rome", ["Paris"]),
    ],
)
def test_a_wrong_or_hedged_answer_scores_0(reply, answers):
    assert [score(reply, answer) for answer in answers] == [0] * len(answers)


@pytest.mark.parametrize("answer", ["", None, [1], "so\n#### "])
def test_a_useless_label_is_an_error_and_not_a_0(answer):
    with pytest.raises(ValueError, match="the row's answer"):
        score("18", answer)


@pytest.mark.parametrize(
    "unit",
    [
        "1",
        "1,",
        ",111",
        "1 ",
        " ",
        "\n",
        "{",
        "\\boxed{",
        "\\frac{1",
        "#### ",
        "answer: ",
        "<answer>",
    ],
)
def test_huge_replies_end(unit):
    # Anything quadratic would run into the test's time-out.
    assert score(f"The answer is 1{unit * (300_000 // len(unit))}", 18) == 0


@given(st.lists(st.sampled_from([*"0123,./-e%{}$= \n", "\\boxed{", "\\frac", "####", "answer is"])))
def test_no_reply_raises(fragments):
    assert score("".join(fragments), 18) == 0


STYLES = [
    "\\boxed{{{:d}}}",
    "The answer is **${:,.2f}**. It took 3 steps.",
    "Final answer: {:,} units",
    "So in the end there are {:d} of them.",
]


@pytest.mark.parametrize("split", ["train", "test"])
def test_all_of_gsm8k(shared, split):
    lines = shared(f"data/gsm8k/{split}.jsonl").read_text().rstrip().split("\n")
    assert len(lines) > 1000
    for index, line in enumerate(lines):
        solution = json.loads(line)["answer"]
        working, _, final = solution.rpartition("####")
        number = int(final.replace(",", ""))
        assert score(solution, solution) == 1, solution
        for style in STYLES:
            assert score(working + style.format(number), solution) == 1, (style, solution)
        wrong = STYLES[index % len(STYLES)].format(number + 1)
        assert score(wrong, solution) == 0, solution
        assert score(f"{working}#### {number + 1}", solution) == 0, solution
