import numpy as np
import pytest
import torch

from rollstream.model import block_attention, logprobs
from rollstream.model.scorer import Scorer
from rollstream.model.tree import packed_size
from rollstream.schemas.errors import RollstreamError
from tests.support.models import (
    ARCHITECTURES,
    WINDOW,
    build,
    count_tokens_fed,
    given,
    plain_logprobs,
    sampled,
    trajectory,
)
from tests.support.scoring import BATCH, assert_matches_plain, gradient
from tests.support.tiny import VOCAB_SIZE

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ROWS", 4)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 2 * 4 * VOCAB_SIZE)  # the others are recomputed
    monkeypatch.setattr(block_attention, "BLOCK_NODES", 5)


@pytest.fixture
def llama(tmp_path):
    return build("llama", tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_values_and_gradients_match_plain_passes(architecture, tmp_path):
    scorer = Scorer(build(architecture, tmp_path))
    notice = scorer.self_check()
    slower = {"gemma2", "bloom", "lfm2", "qwen3_next"}
    assert (notice is not None) == (architecture in slower)
    assert notice is None or "its own way" not in notice
    assert_matches_plain(scorer, BATCH)


def test_packing_does_not_shift_logprobs(llama):
    batch = [trajectory(given([n]), sampled(range(10, 9 + n))) for n in (3, 5, 2)]
    scorer = Scorer(llama)
    torch.testing.assert_close(scorer(batch), torch.cat([scorer([alone]) for alone in batch]))


@pytest.mark.parametrize(("depth", "fed"), [(WINDOW, WINDOW + 1), (WINDOW + 1, 2 * WINDOW + 2)])
def test_until_the_check_a_tree_is_used_up_to_the_window_and_no_further(depth, fed, tmp_path):
    scorer = Scorer(build("mistral", tmp_path))
    batch = [trajectory(given(range(2, depth + 1)), sampled([first, 9])) for first in (20, 21)]
    counts = count_tokens_fed(scorer.model)
    assert_matches_plain(scorer, batch)
    assert counts[0] == fed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_self_check_notices_a_model_that_discards_the_mask(dtype, tmp_path):
    scorer = Scorer(build("llama", tmp_path, dtype=dtype))
    assert scorer.self_check() is None
    scorer.model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert "Prefix trees are wrong" in scorer.self_check()
    assert_matches_plain(scorer, BATCH, 1e-4 if dtype == torch.float32 else 0.1)


def test_self_check_notices_an_unknown_change_to_the_logits(llama):
    llama.lm_head.register_forward_hook(lambda _, inputs, logits: logits * 1.1)
    scorer = Scorer(llama)
    assert "its own way" in scorer.self_check()
    assert_matches_plain(scorer, BATCH)


def test_a_model_that_reads_its_mask_gets_a_dense_one(llama):
    llama.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (
            (args, kwargs | {"attention_mask": kwargs["attention_mask"] + 0})
            if kwargs.get("attention_mask") is not None
            else None
        ),
        with_kwargs=True,
    )
    scorer = Scorer(llama)
    assert "Block-sparse attention does not work" in scorer.self_check()
    assert_matches_plain(scorer, BATCH)


def test_only_a_trainer_needs_the_sparse_backward_pass(llama, monkeypatch):
    scorer = Scorer(llama)
    assert scorer.self_check(trains=True) is None
    monkeypatch.setattr(block_attention._Attend, "backward", lambda *_: 1 / 0)
    assert scorer.self_check() is None
    assert "Block-sparse attention does not work" in scorer.self_check(trains=True)
    assert_matches_plain(scorer, BATCH)


def test_self_check_warns_of_positions_that_depend_on_the_batch(llama):
    llama.config.rope_parameters |= {
        "rope_type": "longrope",
        "original_max_position_embeddings": 64,
    }
    assert "beyond 64" in Scorer(llama).self_check()


@pytest.mark.parametrize("budget", [1, 8, 1000])
def test_score_does_not_depend_on_the_budget(llama, budget):
    plain = plain_logprobs(llama, BATCH).detach().numpy()
    np.testing.assert_allclose(Scorer(llama).score(BATCH, budget), plain, atol=1e-4)


def test_no_logits_are_kept_for_the_backward_pass(llama):
    widths = []

    def note(tensor):
        widths.extend(tensor.shape[-1:])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Scorer(llama)(BATCH)
    assert widths and VOCAB_SIZE not in widths


def test_every_batch_calls_the_same_modules(llama):
    scorer, calls = Scorer(llama), []
    for module in scorer.modules():
        module.register_forward_pre_hook(lambda module, _: calls[-1].append(module))
    for batch in (BATCH, BATCH[:1], []):
        calls.append([])
        scorer(batch)
    assert calls[0] == calls[1] == calls[2]


def test_an_empty_batch_gives_every_parameter_a_zero_gradient(llama):
    assert not gradient(llama, Scorer(llama)([])).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.03), (torch.bfloat16, 0.2)]
)
def test_on_a_gpu(dtype, tolerance, tmp_path, gpu):
    scorer = Scorer(build("llama", tmp_path, gpu, dtype))
    assert scorer.self_check() is None
    assert_matches_plain(scorer, BATCH, tolerance)
    assert not gradient(scorer.model, scorer([])).any()


def test_a_pass_that_runs_out_of_memory_is_cut_smaller(llama):
    scorer, counts = Scorer(llama), count_tokens_fed(llama)
    expected = scorer.score(BATCH, 10_000)
    room = max(packed_size([each]) for each in BATCH)
    assert room < counts[0]

    def allocate(*_):
        if counts[-1] > room:
            raise torch.OutOfMemoryError

    llama.base_model.layers[1].register_forward_pre_hook(allocate)
    np.testing.assert_allclose(scorer.score(BATCH, 10_000), expected, atol=1e-5)
    counts.clear()
    scorer.score(BATCH, 10_000)
    assert max(counts) <= room
    room = 0
    with pytest.raises(RollstreamError, match="does not fit in the device's memory"):
        scorer.score(BATCH, 10_000)
