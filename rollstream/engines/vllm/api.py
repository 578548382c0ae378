"""The part of vLLM's HTTP API that a run uses, with the methods of our extension."""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.servers.api import Api, ServerRequest
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import (
    ANSWER_SECONDS,
    Json,
    ServerDown,
    ServerRefused,
    ServerStateError,
)
from rollstream.engines.servers.images import ECHO, PromptImages, require_same_tokens
from rollstream.engines.servers.labels import UNSOUND, is_adapter
from rollstream.engines.servers.reply import ServerReply
from rollstream.engines.vllm.extension.rollstream_guard import READY
from rollstream.engines.vllm.images import image_flags, image_settings
from rollstream.engines.vllm.reply import VllmReply, number_in
from rollstream.engines.vllm.requirements import (
    GRAMMAR_FLAGS,
    HOW_TO_START,
    MOST_LOGPROBS,
    capabilities_of,
)
from rollstream.schemas.errors import InputError, RollstreamError, one_line
from rollstream.schemas.recipe.hosts import VLLM_TEMPERATURES, VllmSettings
from rollstream.text.model_folder import read_json, read_tokenizer

if TYPE_CHECKING:
    from rollstream.engines.servers.collective import Collective
    from rollstream.model.adapter_files import AdapterLayout
    from rollstream.store.offers import Tensors


class VllmApi(Api):
    kind, reply = VllmSettings, VllmReply
    generate_path, adapter_field = "/inference/v1/generate", "model"
    grammar_flags = f"{' '.join(GRAMMAR_FLAGS)} and no --reasoning-parser"
    image_flags = staticmethod(image_flags)
    bans_after_logprobs = streams_echo = True

    async def require_ready(self) -> None:
        async with self._request(READY, None, ANSWER_SECONDS):
            pass

    async def label(self) -> str:
        return str((await self.get("/weight_info")).get("weight_version"))

    def body_of(self, request: ServerRequest) -> Json:
        sampling, (least, most) = request.sampling, VLLM_TEMPERATURES
        if sampling.temperature and not least <= sampling.temperature <= most:
            raise InputError(
                f"vLLM takes temperatures from {least:g} to {most:g}, not {sampling.temperature:g}"
            )
        parameters: Json = {
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop_token_ids": sorted(request.end_tokens),
            # All servers start with one seed. A reply that goes on must not repeat its own noise.
            "seed": (sampling.seed + len(request.context) * 0x9E3779B97F4A7C15) % 2**63,
            # The sampled token takes one of the places.
            "logprobs": sampling.top_logprobs + 1 if sampling.top_logprobs else 0,
            "detokenize": False,
            "routed_experts_prompt_start": request.routes_from or 0,
        }
        if sampling.grammar:
            parameters["structured_outputs"] = {"grammar": sampling.grammar}
        return _prompt(request.context, request.images) | {
            "sampling_params": parameters | request.logit_bias,
            "stream": request.stream,
        }

    async def cut_short(self, reply: ServerReply) -> None:
        async with self._request("/abort_requests", {"request_ids": [reply.id]}, ANSWER_SECONDS):
            pass

    @classmethod
    def grammar_ends(cls, model: Path, end_tokens: frozenset[int]) -> frozenset[int]:
        """Only the tokenizer's own end token, even if the model has others."""
        config = model / "tokenizer_config.json"
        word = read_json(config).get("eos_token") if config.exists() else None
        word = word.get("content") if isinstance(word, dict) else word
        token = read_tokenizer(model).token_to_id(word) if isinstance(word, str) else None
        return end_tokens if token is None else frozenset({token})

    async def score(
        self, tokens: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> tuple[NDArray[np.float32], str]:
        answer = await self._prefill(tokens, {"prompt_logprobs": 0}, images)
        (choice,) = answer["choices"]
        if not choice["weight_versions"]:
            raise ServerDown(f"{self} aborted a request")
        pairs = list(zip(answer["prompt_logprobs"], tokens.tolist(), strict=True))[start + 1 :]
        logprobs = np.array([number_in(entry[str(token)]) for entry, token in pairs], np.float32)
        return logprobs, choice["weight_versions"][0]["version"]

    async def routes_of(
        self, context: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> object:
        answer = await self._prefill(context, {"routed_experts_prompt_start": start}, images)
        return (answer.get("choices") or [{}])[0].get("routed_experts")

    async def check_prompt(self, tokens: NDArray[np.int32], images: PromptImages) -> None:
        await self._prefill(tokens, {}, images)

    async def image_settings(self, model: Path) -> tuple[str, Json]:
        return image_settings(await self._describe())

    async def examine(self, model: Path, *, routes: bool = False) -> Capabilities:
        capabilities = await capabilities_of(self, await self._describe(), model, routes)
        fault = await self._call("rollstream_temper_logprobs")
        if await self.label() == UNSOUND:  # no reply may go on under half an update
            await self.admin("/abort_requests", {})
        await self.resume()  # a follower may have died
        if fault := fault or await self._logprob_fault():
            raise InputError(
                f"{self} does not take log-probs after the temperature and before top-p: {fault}. "
                "Use the release that `rollstream install vllm` installs"
            )
        return capabilities

    async def takes_adapters(self, layout: "AdapterLayout") -> bool:
        from rollstream.engines.vllm.lora import takes_adapters  # and with it torch

        return takes_adapters(self, await self._describe(), layout)

    async def update(self, folder: Path, label: str, seconds: float) -> float:
        began = time.monotonic()
        if adapters := await self._adapters():
            # A reload drops them, and vLLM would look for their files again, which are gone.
            await self.unload_adapters((), seconds)
        # Running requests keep their tokens, and are prefilled again under the new weights.
        await self.admin(f"/pause?mode={'abort' if adapters else 'keep'}&clear_cache=true", {})
        await self._relabel(UNSOUND)
        if fault := await self._call("rollstream_load", seconds, folder=str(folder)):
            await self.admin("/abort_requests", {})  # they go on elsewhere, and it stays paused
            raise ServerStateError(f"{self} has not taken {label} from {folder}: {fault}")
        await self._relabel("base" if is_adapter(label) else label)
        await self.resume()
        return time.monotonic() - began

    async def receiving_ranks(self) -> int | None:
        return (await self._describe()).get("local_ranks")

    async def receive(
        self, group: "Collective", tensors: "Tensors", label: str, seconds: float
    ) -> float:
        from rollstream.store.offers import index_of  # and with it torch

        async def call(method: str, **kwargs: str) -> None:
            if fault := await self._call(method, seconds, **kwargs):
                raise ServerRefused(f"{self} has not taken {label} by a broadcast: {fault}")

        place = {"name": group.name, "port": str(group.port), "size": str(group.size)}
        await group.join(call("rollstream_join", **place))
        began = time.monotonic()
        await self.admin("/pause?mode=keep&clear_cache=true", {})
        await self._relabel(UNSOUND)
        try:
            index = json.dumps(index_of(tensors))
            await group.send(tensors.values(), call("rollstream_receive", index=index), seconds)
        except RollstreamError:
            await self.admin("/abort_requests", {})  # they go on elsewhere, and it stays paused
            raise
        await self._relabel(label)
        await self.resume()
        return time.monotonic() - began

    async def resume(self) -> None:
        await self.admin("/resume", {})

    async def load_adapter(self, folder: Path, label: str, seconds: float) -> None:
        body = {"lora_name": label, "lora_path": str(folder)}
        await self.admin("/v1/load_lora_adapter", body, seconds)
        if fault := await self._call("rollstream_check_adapter"):
            await self.admin("/v1/unload_lora_adapter", {"lora_name": label}, seconds)
            raise ServerRefused(f"{self} has not taken the adapter {label}: {fault}")
        await self._relabel(label)

    async def unload_adapters(self, kept: Collection[str], seconds: float) -> None:
        for name in await self._adapters():
            if name not in kept:
                await self.admin("/v1/unload_lora_adapter", {"lora_name": name}, seconds)

    async def _adapters(self) -> list[str]:
        cards = (await self._ask_as_admin("/v1/models", None, ANSWER_SECONDS)).get("data") or []
        return [card["id"] for card in cards if card.get("parent") and is_adapter(card.get("id"))]

    async def _relabel(self, label: str) -> None:
        await self.admin("/update_weight_version", {"new_version": label})

    async def _prefill(
        self, tokens: NDArray[np.int32], parameters: Json, images: PromptImages | None = None
    ) -> Json:
        parameters = {"max_tokens": 1, "temperature": 0, "detokenize": False} | parameters
        answer = await self.complete(_prompt(tokens, images) | {"sampling_params": parameters})
        if images:
            require_same_tokens(self, tokens, answer.get(ECHO))
        return answer

    async def _logprob_fault(self) -> str | None:
        """At temperature 2, the gaps between log-probs must be halved, whatever top-k cuts off."""
        gaps = []
        for settings in ({"temperature": 1.0}, {"temperature": 2.0, "top_k": 1}):
            answer = await self._prefill(
                np.zeros(1, np.int32), settings | {"logprobs": MOST_LOGPROBS}
            )
            (entry,) = answer["choices"][0]["logprobs"]["content"]
            best = np.sort([number_in(each) for each in entry["top_logprobs"]])[::-1][:-1]
            gaps.append(float(best[0] - best[-1]))
        if abs(gaps[0] - 2 * gaps[1]) <= 0.2 * gaps[0] + 1e-4:
            return None
        return f"a gap of {gaps[0]:.3g} at temperature 1 is {gaps[1]:.3g} at 2 with top-k 1"

    async def _describe(self) -> Json:
        try:
            return (await self._results("rollstream_describe", ANSWER_SECONDS))[0]
        except ServerDown as error:
            if "rollstream_describe" in str(error):
                raise self._wrongly_started("our worker extension") from None
            raise

    async def _call(
        self, method: str, seconds: float = ANSWER_SECONDS, **kwargs: str
    ) -> str | None:
        """Runs a method of the extension in every worker, and returns the first fault."""
        results = await self._results(method, seconds, **kwargs)
        return next((one_line(each["fault"], 500) for each in results if each["fault"]), None)

    async def _results(self, method: str, seconds: float, **kwargs: str) -> list[Json]:
        body = {"method": method, "kwargs": kwargs}
        results = (await self._ask_as_admin("/collective_rpc", body, seconds)).get("results")
        if not (
            isinstance(results, list) and results and all(isinstance(r, dict) for r in results)
        ):
            raise ServerDown(f"{self} sent an answer that cannot be read")
        return results

    async def _ask_as_admin(self, path: str, body: Json | None, seconds: float) -> Json:
        async with self._request(path, body, seconds, admin=True) as response:
            return self._parse(await self._read(response))

    def _failure(self, path: str, status: int, body: bytes, admin: bool) -> RollstreamError:
        # An adapter that it does not have is a 404 too, with a cause of vLLM's.
        if (status == 404 and b"NotFoundError" not in body) or b"--enable-scale-out" in body:
            return self._wrongly_started(path.partition("?")[0])
        failure = super()._failure(path, status, body, admin)
        if path == "/v1/load_lora_adapter" and status in (404, 500):  # it cannot read the files
            return ServerRefused(str(failure))
        return failure

    def _wrongly_started(self, lacking: str) -> ServerRefused:
        return ServerRefused(
            f"{self.url} lacks {lacking}: name a vLLM server itself, without /v1, that was started "
            f"as `{HOW_TO_START}`, and for LoRA with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        )


def _prompt(tokens: NDArray[np.int32], images: PromptImages | None) -> Json:
    if not images:
        return {"token_ids": tokens.tolist()}
    return {
        "token_ids": images.collapse(tokens),
        "content_parts": [{"type": "image_url", "url": each} for each in images.urls],
        "return_token_ids": True,
    }
