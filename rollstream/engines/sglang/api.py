"""The part of SGLang's HTTP API that a run uses."""

import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Sampling
from rollstream.engines.servers.api import Api, ServerRequest
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import (
    ANSWER_SECONDS,
    Json,
    ServerDown,
    ServerRefused,
    ServerStateError,
    see_through,
)
from rollstream.engines.servers.images import ECHO, PromptImages, require_same_tokens
from rollstream.engines.servers.labels import UNSOUND, UNUSED, is_adapter
from rollstream.engines.sglang.identity import examine
from rollstream.engines.sglang.images import image_flags, image_settings
from rollstream.engines.sglang.reply import SGLangReply
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe.hosts import SGLangSettings

if TYPE_CHECKING:
    from rollstream.engines.servers.collective import Collective
    from rollstream.model.adapter_files import AdapterLayout
    from rollstream.store.offers import Tensors

BUCKET_BYTES = 2**28
"""What a server receives at a time, on its device. A larger tensor comes alone."""


class SGLangApi(Api):
    kind, reply = SGLangSettings, SGLangReply
    generate_path, adapter_field = "/generate", "lora_path"
    grammar_flags = "--grammar-backend llguidance"
    image_flags = staticmethod(image_flags)
    bans_after_logprobs = False
    streams_echo = False  # it would repeat the whole prompt with every token
    _pins_adapters = False
    _from_files: str | None = None
    """The label of the last folder that it loaded, to which it goes back if an update fails."""
    _is_mixed = False

    async def require_ready(self) -> None:
        async with self._request("/ready", None, ANSWER_SECONDS):
            pass

    async def label(self) -> str:
        return str((await self.get("/model_info")).get("weight_version"))

    def body_of(self, request: ServerRequest) -> Json:
        sampling = request.sampling
        parameters: Json = {
            "max_new_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop_token_ids": sorted(request.end_tokens),
        }
        # A seed slows sampling, but a deterministic server would give all requests the same one.
        parameters |= {"sampling_seed": sampling.seed % 2**63} if request.seeded else {}
        parameters |= {"ebnf": sampling.grammar} if sampling.grammar else {}
        body = _prompt(request.context, request.images, echo=not request.stream) | {
            "sampling_params": parameters | request.logit_bias,
            "return_logprob": True,
            "stream": request.stream,
        }
        body |= {} if request.routes_from is None else _routes_from(request.routes_from)
        return body | ({"top_logprobs_num": sampling.top_logprobs} if sampling.top_logprobs else {})

    @classmethod
    def gives_logprobs(cls, sampling: Sampling) -> bool:
        # It takes them after penalties, and at top-k 1 with or without the temperature.
        return not sampling.is_penalised and (sampling.top_k != 1 or sampling.temperature == 1)

    async def generate(self, body: Json) -> AsyncGenerator[Json]:
        """An event that an update overtakes has its label, and so waits for the next event.

        Whether any token is of half an update shows in the spans, at the end.
        """
        overtaken: list[Json] = []
        async with aclosing(super().generate(body)) as events:
            async for event in events:
                meta = event.get("meta_info")
                label = meta.get("weight_version") if isinstance(meta, dict) else None
                if label == UNSOUND and meta and not meta.get("finish_reason"):
                    overtaken.append(event)
                    continue
                while overtaken:
                    overtaken[0]["meta_info"]["weight_version"] = label
                    yield overtaken.pop(0)
                yield event

    async def score(
        self, tokens: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> tuple[NDArray[np.float32], str]:
        asked = {"return_logprob": True, "logprob_start_len": start}
        meta = await self._prefill(tokens, images, asked)
        entries = meta["input_token_logprobs"]
        # It scores the vocabulary's last token rightly, but echoes it as 0.
        echoes = zip(entries, tokens[start:].tolist(), strict=True)
        if any(entry[1] not in (token, 0) for entry, token in echoes):
            raise ValueError("it scored other tokens")
        # The first entry has no number.
        return np.array([entry[0] for entry in entries[1:]], np.float32), meta["weight_version"]

    async def routes_of(
        self, context: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> object:
        meta = await self._prefill(context, images, _routes_from(start), new_tokens=1)
        return meta.get("routed_experts")

    async def check_prompt(self, tokens: NDArray[np.int32], images: PromptImages) -> None:
        await self._prefill(tokens, images, {}, new_tokens=1)

    async def image_settings(self, model: Path) -> tuple[str, Json]:
        return image_settings(await self.get("/server_info"), model)

    async def examine(self, model: Path, *, routes: bool = False) -> Capabilities:
        self._is_mixed = await self.label() == UNSOUND  # a follower may have died
        return await examine(self, model, routes=routes)

    async def takes_adapters(self, layout: "AdapterLayout") -> bool:
        from rollstream.engines.sglang.lora import takes_adapters  # and with it torch

        info = await self.get("/server_info")
        # Under data-parallel attention, adapters must keep their slots.
        self._pins_adapters = bool(info.get("enable_dp_attention"))
        return takes_adapters(self, info, layout)

    async def update(self, folder: Path, label: str, seconds: float) -> float:
        began = time.monotonic()
        try:
            # Running requests keep their tokens, and are prefilled again under the new weights.
            await self.admin("/pause_generation", {"mode": "retract"})
            body = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
            await see_through(self.admin("/update_weights_from_disk", body, seconds))
            self._from_files, self._is_mixed = label, False
        except ServerRefused as error:
            if await self._has_lost_its_version(str(error).lower()):
                await self._mark_mixed()
                await self._abort_requests()
                raise ServerStateError(str(error)) from None
            raise
        finally:
            if not self._is_mixed:
                await self.resume()
        return time.monotonic() - began

    async def _has_lost_its_version(self, refusal: str) -> bool:
        """Whether a failed update could not put old weights back, or has put back older ones."""
        if "rolled back" in refusal:
            return await self.label() not in (self._from_files, UNUSED)
        return "rollback" in refusal

    async def receiving_ranks(self) -> int | None:
        info = await self.get("/server_info")
        # It numbers a group's ranks by their place in tensor parallelism alone.
        others = (info.get(name) or 1 for name in ("dp_size", "pp_size", "nnodes"))
        return int(info.get("tp_size") or 1) if set(others) == {1} else None

    async def receive(
        self, group: "Collective", tensors: "Tensors", label: str, seconds: float
    ) -> float:
        named = {"group_name": group.name}
        place = {"master_address": group.host, "master_port": group.port, "backend": "gloo"}
        place |= {"rank_offset": 1, "world_size": group.size}
        await group.join(see_through(self.admin("/init_weights_update_group", named | place)))
        try:
            began = time.monotonic()
            await self.admin("/pause_generation", {"mode": "retract"})
            await self._mark_mixed()
            try:
                await self._receive_in_buckets(group, tensors, seconds)
            except RollstreamError:
                await self._abort_requests()
                raise
            await self._relabel(label)
            self._is_mixed = False
            await self.resume()
            return time.monotonic() - began
        finally:
            with suppress(RollstreamError):
                await see_through(self.admin("/destroy_weights_update_group", named))

    async def _receive_in_buckets(
        self, group: "Collective", tensors: "Tensors", seconds: float
    ) -> None:
        from rollstream.store.offers import index_of  # and with them torch
        from rollstream.store.tensors import in_batches

        async def ask(path: str, body: Json) -> None:
            await see_through(self.admin(path, body, seconds))

        try:
            await ask("/begin_weight_update", {})
        except ServerRefused:  # a follower may have died in its session
            await ask("/end_weight_update", {})
            await ask("/begin_weight_update", {})
        for bucket in (buckets := in_batches(tensors, BUCKET_BYTES)):
            dtypes, shapes = zip(*index_of(bucket).values(), strict=True)
            body: Json = {"names": list(bucket), "dtypes": dtypes, "shapes": shapes}
            body |= {"group_name": group.name, "flush_cache": bucket is buckets[-1]}
            await group.send(
                bucket.values(), ask("/update_weights_from_distributed", body), seconds
            )
        await ask("/end_weight_update", {})

    async def _mark_mixed(self) -> None:
        self._is_mixed = True
        await self._relabel(UNSOUND)

    async def _abort_requests(self) -> None:
        """They go on elsewhere, while it stays paused."""
        await self.admin("/abort_request", {"abort_all": True})

    async def _relabel(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        await see_through(self.admin("/update_weight_version", body))

    async def resume(self) -> None:
        await self.admin("/continue_generation", {})

    async def load_adapter(self, folder: Path, label: str, seconds: float) -> None:
        body = {"lora_name": label, "lora_path": str(folder), "pinned": self._pins_adapters}
        await see_through(self.admin("/load_lora_adapter", body, seconds))
        await self._relabel(label)

    async def unload_adapters(self, kept: Collection[str], seconds: float) -> None:
        for card in (await self.get("/v1/models")).get("data") or []:
            if card.get("parent") and is_adapter(name := card.get("id")) and name not in kept:
                await see_through(self.admin("/unload_lora_adapter", {"lora_name": name}, seconds))

    async def _prefill(
        self,
        tokens: NDArray[np.int32],
        images: PromptImages | None,
        asked: Json,
        new_tokens: int = 0,
    ) -> Json:
        """Returns the answer's `meta_info`."""
        parameters = {"sampling_params": {"max_new_tokens": new_tokens, "temperature": 0}}
        answer = await self.complete(_prompt(tokens, images) | parameters | asked)
        if not isinstance(meta := answer.get("meta_info"), dict):
            raise ServerDown(f"{self} sent an answer that cannot be read")
        if isinstance(reason := meta.get("finish_reason"), dict) and reason.get("type") == "abort":
            kind = ServerRefused if reason.get("status_code") == 400 else ServerDown
            raise kind(f"{self} aborted a request: {reason.get('message')}")
        if images:
            require_same_tokens(self, tokens, answer.get(ECHO))
        return meta

    def _failure(self, path: str, status: int, body: bytes, admin: bool) -> RollstreamError:
        if status == 404:
            return ServerRefused(
                f"{self.url} has no {path}: name an SGLang server itself, without /v1"
            )
        return super()._failure(path, status, body, admin)


def _prompt(tokens: NDArray[np.int32], images: PromptImages | None, echo: bool = True) -> Json:
    if not images:
        return {"input_ids": tokens.tolist()}
    return {
        "input_ids": images.collapse(tokens),
        "image_data": images.urls,
        "return_prompt_token_ids": echo,
    }


def _routes_from(start: int) -> Json:
    return {"return_routed_experts": True, "routed_experts_start_len": start}
