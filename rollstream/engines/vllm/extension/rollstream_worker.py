"""What a follower calls in each of a vLLM server's workers, through `/collective_rpc`.

The methods return their faults: one that raised on some ranks would leave the others' answers
in vLLM's queues.
"""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

_COLUMNS = 64
_LOOPBACK = "127.0.0.1"
_SILENT_SECONDS = 120
_GREEDY_BELOW = 1e-5


def _reporting(method: Callable[..., str | None]) -> Callable[..., dict[str, Any]]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return {"fault": method(*args, **kwargs)}
        except Exception as error:
            logging.getLogger("vllm").exception("%s failed", method.__name__)
            return {"fault": f"{type(error).__name__}: {error}"}

    return call


class WorkerExtension:
    """vLLM adds these methods to its worker, which is `self`."""

    def rollstream_describe(self: Any) -> dict[str, Any]:
        config = self.vllm_config
        model, lora, parallel = config.model_config, config.lora_config, config.parallel_config
        return {
            "model": model.model,
            "tokenizer": model.tokenizer,
            "overrides": model.hf_overrides if isinstance(model.hf_overrides, dict) else {},
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "max_model_len": model.max_model_len,
            "logprobs_mode": model.logprobs_mode,
            "grammar_backend": config.structured_outputs_config.backend,
            "reasoning_parser": config.structured_outputs_config.reasoning_parser,
            "speculative": config.speculative_config is not None,
            "data_parallel": parallel.data_parallel_size,
            "local_ranks": parallel.world_size if parallel.nnodes == 1 else None,
            "routes": config.aux_output_config.enable_return_routed_experts,
            "max_lora_rank": lora.max_lora_rank if lora else 0,
            "image_settings": getattr(model.multimodal_config, "mm_processor_kwargs", None) or {},
            "normalizes_itself": getattr(model.multimodal_config, "mm_device_do_normalize", False),
        }

    @_reporting
    def rollstream_temper_logprobs(self: Any) -> None:
        """Has log-probs taken after the temperature, and before penalties, top-k and top-p."""
        sampler = getattr(self.model_runner, "sampler", None)  # only a pipeline's end has one
        if sampler is not None and not hasattr(sampler, "rollstream_tempered"):
            (_temper_v2 if hasattr(sampler, "sampling_states") else _temper_v1)(sampler)
            sampler.rollstream_tempered = True

    @_reporting
    def rollstream_load(self: Any, folder: str) -> str | None:
        """Loads whole weights, and makes sure of it. vLLM only logs what it has left out."""
        return _reload(self, weights_path=folder) or _stale_by_files(self.get_model(), folder)

    @_reporting
    def rollstream_join(self: Any, name: str, port: str, size: str) -> None:
        """Joins the follower's group for one update, as in engines/servers/collective.py."""
        limit = timedelta(seconds=_SILENT_SECONDS)
        store: Any = TCPStore(_LOOPBACK, int(port), timeout=limit)
        for prefix in (name, f"{name}/", "cpu/"):
            store = PrefixStore(prefix, store)
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=_LOOPBACK)], limit
        self.rollstream_group = gloo(store, self.rank + 1, int(size), options)

    @_reporting
    def rollstream_receive(self: Any, index: str) -> str | None:
        """Like `rollstream_load`, from a broadcast. `index` has each tensor's type and shape."""
        model, kept = self.get_model(), []
        vocabularies = [[e.org_vocab_size, e.embedding_dim] for _, e in _vocabulary_layers(model)]

        def received() -> Iterator[tuple[str, torch.Tensor]]:
            for name, (dtype, shape) in json.loads(index).items():
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                self.rollstream_group.broadcast(tensor.reshape(-1).view(torch.uint8), 0).wait()
                if shape in vocabularies:
                    kept.append(tensor)
                yield name, tensor

        try:
            fault = _reload(self, weights_iterator=(tensors := received()))
            deque(tensors, 0)  # the other ranks would wait for one that has all it needs
        finally:
            self.rollstream_group = None  # which closes its sockets, so that no rank waits
        return fault or _stale_vocabulary_layer(
            model, lambda shape: (each for each in kept if list(each.shape) == shape), "it was sent"
        )

    @_reporting
    def rollstream_compare(self: Any, folder: str) -> str | None:
        """Compares the embeddings and the output head, as they compute, with a folder's."""
        return _stale_by_files(self.get_model(), folder)

    @_reporting
    def rollstream_check_adapter(self: Any) -> str | None:
        """Whether the newest adapter is applied whole. vLLM passes over a layer that it lacks."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(max(manager.list_adapters()))
        unused = set(adapter.loras) - set(manager.modules)
        if self.vllm_config.parallel_config.pipeline_parallel_size > 1:
            unused = set() if len(unused) < len(adapter.loras) else unused  # other stages' layers
        return f"it has no adapter for {min(unused)}" if unused else None


def _reload(worker: Any, **source: object) -> str | None:
    """Has vLLM reload its weights, and returns what it has left out."""
    model, config = worker.get_model(), worker.vllm_config.model_config
    load_weights, started_from = model.load_weights, config.model
    loaded: list[set[str] | None] = []

    def recording(weights: object) -> object:
        loaded.append(load_weights(weights))
        return loaded[-1]

    model.load_weights = recording
    try:
        worker.reload_weights(**source)
    finally:
        del model.load_weights
        config.model = started_from
    if not loaded:
        return "it read no weights"
    if None not in loaded and not config.quantization:
        names = {name.replace(".base_layer.", ".") for each in loaded for name in each or ()}
        for name, _ in model.named_parameters():
            if name.endswith("weight") and name.replace(".base_layer.", ".") not in names:
                return f"it left out {name}"
    _repack_tied_heads(model)
    return None


def _tempered(logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    return logits.float() / torch.where(temperature < _GREEDY_BELOW, 1.0, temperature)[:, None]


def _temper_v1(sampler: Any) -> None:
    """For vLLM's first model runner, whose sampler takes raw log-probs before all else."""
    forward = sampler.forward

    def tempering(logits: torch.Tensor, sampling_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if (temperature := sampling_metadata.temperature) is None:  # all are greedy
            return forward(logits, sampling_metadata, *args, **kwargs)
        sampler.compute_logprobs = lambda raw: _tempered(raw, temperature).log_softmax(-1)
        try:
            return forward(logits, sampling_metadata, *args, **kwargs)
        finally:
            del sampler.compute_logprobs  # prompts' log-probs use it too

    sampler.forward = tempering


def _temper_v2(sampler: Any) -> None:
    """For the second, which can take them from the logits that `sample` returns."""
    sample = sampler.sample

    def tempering(logits: torch.Tensor, requests: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        temperatures = sampler.sampling_states.temperature
        tempered = _tempered(logits, getattr(temperatures, "gpu", temperatures)[requests])
        # Or it would give up its fused kernel, to return logits that nobody reads.
        sampled, _ = sample(logits, requests, *args, **kwargs | {"return_logprobs": False})
        return sampled, tempered

    sampler.sample, sampler.logprobs_mode = tempering, "processed_logprobs"


def _vocabulary_layers(model: Any) -> Iterator[tuple[str, Any]]:
    return ((n, each) for n, each in model.named_modules() if hasattr(each, "shard_indices"))


def _repack_tied_heads(model: Any) -> None:
    """A reload passes over a tied head, whose kernel may have a packed copy of the old weights."""
    seen = set()
    for _, layer in _vocabulary_layers(model):
        if (address := layer.weight.data_ptr()) in seen:
            layer.quant_method.process_weights_after_loading(layer)
        seen.add(address)


def _stale_by_files(model: Any, folder: str) -> str | None:
    return _stale_vocabulary_layer(model, partial(_tensors_of_shape, Path(folder)), f"in {folder}")


@torch.no_grad()
def _stale_vocabulary_layer(
    model: Any, of_shape: Callable[[list[int]], Iterator[torch.Tensor]], source: str
) -> str | None:
    """Reads columns out through each layer's kernel: a product with one-hot rows is exact."""
    for name, layer in _vocabulary_layers(model):
        weight, shard = layer.weight, layer.shard_indices
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            continue
        width, rows = (
            layer.embedding_dim,
            slice(shard.org_vocab_start_index, shard.org_vocab_end_index),
        )
        columns = torch.arange(0, width, max(width // _COLUMNS, 1))
        one_hot = torch.nn.functional.one_hot(columns, width).to(weight)
        found = layer.quant_method.apply(layer, one_hot).T[: rows.stop - rows.start].cpu()
        # A bfloat16 kernel may flush what is next to zero.
        if not any(
            torch.allclose(found, each[rows, columns].to(found.dtype), rtol=0, atol=1e-30)
            for each in of_shape([layer.org_vocab_size, width])
        ):
            return f"its {name} computes with other weights than those {source}"
    return None


def _tensors_of_shape(folder: Path, shape: list[int]) -> Iterator[torch.Tensor]:
    """By shape, since vLLM's names for layers are not the checkpoint's."""
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if file.get_slice(name).get_shape() == shape:
                    yield file.get_tensor(name)
