"""The labels of a classification task: what the prompt, the reward and the report say of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from rollstream.config.starter.spellings import Label
from rollstream.producers.rewards.labels import label_key
from rollstream.schemas.user_input import one_line

_REWARD = '''\
"""1 if the reply names the row's label and no other."""

from rollstream.producers.rewards.labels import Labels

# Each label with its other spellings. Case, spaces and punctuation need no entry.
# The prompt lists the labels too: see data.suffix in the recipe.
LABELS = Labels(
    {{
{entries}
    }}
)


def reward(task: dict, transcript: list[dict]) -> float:
    return LABELS.score(task["label"], transcript)
'''


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    """The commonest first."""
    request: str
    """What the prompt asks for, if the rows do not ask it themselves."""

    def suffix(self) -> str:
        names = sorted((each.name for each in self.labels), key=_in_order)
        listed = "\n" + "\n".join(names) if "," in "".join(names) else " " + ", ".join(names)
        return f"\n\n{self.request}Answer with exactly one of these labels:{listed}"

    def reward_file(self) -> str:
        entries = (f"        {each.name!r}: {_other_spellings(each)!r}," for each in self.labels)
        return _REWARD.format(entries="\n".join(entries))

    def report(self) -> Iterator[str]:
        counts = ", ".join(f"{each.name!r} ({each.rows:,})" for each in self.labels)
        yield f"Labels, which data.suffix lists in the prompt: {one_line(counts, 500)}."
        for label in self.labels:
            others = [(text, n) for text, n in label.spellings.most_common() if text != label.name]
            if others and len(label.spellings) > 1:
                merged = ", ".join(f"{text!r} ({count:,})" for text, count in others)
                yield f"Read as {label.name!r}: {one_line(merged, 300)}."
        if all(each.name.lstrip("-").isdigit() for each in self.labels):
            yield "The labels are bare numbers: say in data.suffix what each means."
        top, rows = self.labels[0], sum(each.rows for each in self.labels)
        yield (
            f"Always guessing the commonest, {top.name!r}, scores {top.rows / rows:.1%} "
            f"({top.rows:,} of {rows:,} labelled rows): a model must beat that."
        )

    def held_out_baseline(self, answers: list[object]) -> str:
        top = self.labels[0]
        keys = set(map(label_key, top.spellings))
        right = sum(label_key(each) in keys for each in answers)
        return (
            f"On the held-out rows, always guessing {top.name!r} scores "
            f"{right / len(answers):.1%} ({right:,} of {len(answers):,})."
        )


def _other_spellings(label: Label) -> list[str]:
    by_key = {label_key(each): each.strip() for each in label.spellings}
    return [text for key, text in by_key.items() if key != label_key(label.name)]


def _in_order(name: str) -> tuple[int, str]:
    return (len(name) if name.isdigit() else 0), name.casefold()
