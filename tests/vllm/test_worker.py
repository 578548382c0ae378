"""The code inside vLLM's workers, on stand-ins with the shape of its sampler and its layers."""

from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from rollstream.engines.vllm.extension.rollstream_worker import WorkerExtension


def test_the_second_runners_sampler_returns_tempered_logits_with_nothing_cut_off():
    def sample(logits, requests, *, return_logprobs):
        return logits.argmax(-1), logits.fill_(-torch.inf)

    states = SimpleNamespace(temperature=SimpleNamespace(gpu=torch.tensor([0.5, 9.0, 0.0])))
    sampler = SimpleNamespace(sample=sample, sampling_states=states)
    worker = SimpleNamespace(model_runner=SimpleNamespace(sampler=sampler))
    for _ in range(2):  # as by a follower that restarts
        assert WorkerExtension.rollstream_temper_logprobs(worker) == {"fault": None}
    logits = torch.tensor([[1.0, 3.0], [2.0, 1.0]], dtype=torch.bfloat16)
    sampled, tempered = sampler.sample(logits, torch.tensor([2, 0]), return_logprobs=True)
    assert (sampled.tolist(), tempered.tolist()) == ([1, 0], [[1, 3], [4, 2]])
    assert (tempered.dtype, sampler.logprobs_mode) == (torch.float32, "processed_logprobs")


class PackedLayer(torch.nn.Module):
    """The second half of a vocabulary of 8, which computes with a copy of its weight."""

    org_vocab_size, embedding_dim = 8, 4
    shard_indices = SimpleNamespace(org_vocab_start_index=4, org_vocab_end_index=8)
    quant_method = SimpleNamespace(
        apply=lambda layer, x: x @ layer.packed.T,
        process_weights_after_loading=lambda layer: setattr(layer, "packed", layer.weight.clone()),
    )

    def __init__(self, weight):
        super().__init__()
        self.weight, self.packed = weight, weight.clone()


class TiedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weight = torch.nn.Parameter(torch.zeros(4, 4), requires_grad=False)
        self.embed, self.head = PackedLayer(weight), PackedLayer(weight)

    def load_weights(self, weights):
        self.embed.packed = self.embed.weight.copy_(weights["embed.weight"][4:]).clone()
        return set(weights)


def test_a_stale_head_is_caught_and_mended_and_a_reload_that_does_nothing_is_caught(tmp_path):
    save_file({"embed.weight": torch.randn(8, 4)}, file := tmp_path / "model.safetensors")
    model, worker = TiedModel(), WorkerExtension()
    worker.get_model = lambda: model
    worker.vllm_config = SimpleNamespace(model_config=SimpleNamespace(model="", quantization=None))
    worker.reload_weights = lambda weights_path: None
    assert worker.rollstream_load(str(tmp_path)) == {"fault": "it read no weights"}

    worker.reload_weights = lambda weights_path: model.load_weights(load_file(file))
    worker.reload_weights(tmp_path)
    assert "its head computes with other" in worker.rollstream_compare(str(tmp_path))["fault"]
    assert worker.rollstream_load(str(tmp_path)) == {"fault": None}
