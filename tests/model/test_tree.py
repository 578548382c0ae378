import numpy as np
import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from rollstream.model.tree import cut, pack, packed_size
from tests.support.models import given, sampled, sampled_in_context, trajectory
from tests.support.scoring import batches


def predictions(batch):
    return [
        (context + segment.tokens[:index].tolist(), token, segment.temperature)
        for context, segment in sampled_in_context(batch)
        for index, token in enumerate(segment.tokens)
    ]


def test_replies_share_their_prompt_and_their_common_start():
    tree = pack([trajectory(given([1, 2]), sampled(reply)) for reply in ([7, 8], [7, 9, 6])])
    assert tree.tokens.tolist() == [1, 2, 7, 9]
    assert tree.targets.tolist() == [7, 8, 7, 9, 6]
    assert tree.predictors.tolist() == [1, 2, 1, 2, 3]


@for_all(batches)
def test_each_predictor_sees_exactly_the_context_of_its_token(batch):
    tree = pack(batch)
    assert packed_size(batch) == len(tree)
    nodes = np.arange(len(tree))
    seen = []
    for node, token, temperature in zip(
        tree.predictors, tree.targets, tree.temperatures, strict=True
    ):
        visible = (nodes <= node) & (node < tree.subtree_ends)
        assert tree.positions[visible].tolist() == list(range(visible.sum()))
        seen.append((tree.tokens[visible].tolist(), token, temperature))
    assert seen == predictions(batch)


@pytest.mark.integration
@for_all(batches)
def test_each_needed_prefix_is_held_once_and_nothing_else(batch):
    contexts = [context for context, *_ in predictions(batch)]
    prefixes = {tuple(context[: end + 1]) for context in contexts for end in range(len(context))}
    assert len(pack(batch)) == len(prefixes)


@pytest.mark.integration
@for_all(batches, st.integers(1, 30))
def test_cut_fills_each_piece_up_to_the_budget(batch, budget):
    pieces = cut(batch, budget)
    assert [index for piece in pieces for index in piece] == list(range(len(batch)))
    for piece in pieces:
        start, end = piece[0], piece[-1] + 1
        assert len(piece) == 1 or len(pack(batch[start:end])) <= budget
        assert end == len(batch) or len(pack(batch[start : end + 1])) > budget
