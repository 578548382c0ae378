"""Shares that ranks serve from memory."""

import json
import random

import pytest
import torch

from rollstream.runs.tail import as_dict
from rollstream.schemas.records import Offer, ShareSource
from rollstream.store.offers import NotOffered
from rollstream.store.tensors import checksum
from tests.support.records import entry, weights
from tests.support.shares import fetched, serving_ranks, stop
from tests.support.stores import random_bits, weights_of


@pytest.mark.parametrize("seed", range(5))
def test_any_tensors_arrive_bit_for_bit_from_any_number_of_ranks(seed):
    chance, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for number in range(4):
        dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32, torch.int64])
        shape = [chance.randint(1, 40) for _ in range(number)]
        tensors[f"é\n{number}"] = random_bits(dtype, shape, generator).view(dtype).view(shape)
    with serving_ranks(seed + 1) as ranks:
        assert checksum(fetched(ranks.keep(1, tensors))) == checksum(tensors)


def test_a_share_outlasts_the_next_step_and_the_next_version_but_no_more():
    with serving_ranks() as ranks:
        first = ranks.keep(1, tensors := weights_of(1))
        tensors["b"] += 1
        ranks.keep(2, tensors)
        assert torch.equal(fetched(first)["b"], weights_of(1)["b"])
        ranks.keep(3, tensors)
        with pytest.raises(NotOffered, match="Gone"):
            fetched(first)


def test_a_wrong_key_size_or_checksum_and_a_dead_rank_give_nothing():
    with serving_ranks() as ranks:
        fields = ranks.keep(1, weights_of(1))
        offer = fields["offer"]
        smaller = [each.model_copy(update={"size": each.size - 1}) for each in offer.ranks]
        for change, words in [
            ({"key": "another"}, "Unauthorized"),
            ({"ranks": smaller}, "is not as offered"),
            ({"ranks": offer.ranks[:1]}, "do not match their published checksum"),
        ]:
            with pytest.raises(NotOffered, match=words):
                fetched(fields | {"offer": offer.model_copy(update=change)})
        stop(ranks.servers[1])
        with pytest.raises(NotOffered, match=f"{offer.ranks[1].port} gives no share"):
            fetched(fields)


def test_what_is_shown_of_an_event_lacks_the_key():
    offer = Offer(key="the-secret", ranks=[ShareSource(host="gpu-7", port=1, size=2)])
    event = weights(1).model_copy(update={"offer": offer})
    for shown in (repr(event), json.dumps(as_dict(entry(event)))):
        assert "gpu-7" in shown and "the-secret" not in shown


def test_the_same_few_followers_are_admitted_until_one_stays_away():
    with serving_ranks(1, most_followers=1) as ranks:
        fetched(ranks.keep(1, weights_of(1)), "a")
        for version in (2, 3, 4):
            with pytest.raises(NotOffered, match="Too Many"):
                fetched(ranks.keep(version, weights_of(version)), "b")
        fetched(ranks.keep(5, weights_of(5)), "b")
