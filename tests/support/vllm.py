"""What the tests of vLLM share, with a real server and with its recorded replies."""

from contextlib import asynccontextmanager
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rollstream.engines import Sampling
from rollstream.engines.servers.api import ServerRequest
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.vllm.api import VllmApi
from rollstream.schemas.token_sets import as_flags, set_bits
from rollstream.text.model_files import ModelFacts
from tests.support.chat_model import CONTEXT, write_chat_model
from tests.support.records import recipe
from tests.support.sglang import RUN, ids, until

RECORDED = Path(__file__).with_name("recorded_vllm.json")
FACTS = ModelFacts(270, CONTEXT, frozenset({263, 264}))
PROMPT = ids(265, 84, 82, 68, 81, 198)
CASES = {
    "sampled": (Sampling(5, temperature=0.7, top_p=0.9, top_k=20), False),
    "streamed": (Sampling(4, temperature=1.5, top_logprobs=2), True),
    "bad grammar": (Sampling(4, grammar="start: ("), False),
    "bad grammar, streamed": (Sampling(4, grammar="start: ("), True),
}


def body_for(api, sampling, stream):
    limit = sampling.max_new_tokens
    return api.body_of(ServerRequest(PROMPT, sampling, limit, FACTS.end_tokens, stream, True, None))


@asynccontextmanager
async def engine_at(url, capabilities, model="model", facts=FACTS):
    """An engine that knows the server, which has a version of the run."""
    settings = recipe(run={"name": RUN}, model={"path": str(model)}, rollout={"engine": "vllm"})
    engine = ServerEngine(VllmApi, settings, facts)
    try:
        engine.router.hear(capabilities.announce(url, 0, "vllm"))
        await until(lambda: engine.router.versions)
        yield engine
    finally:
        await engine.close()


def write_tied_model(folder, seed=0):
    """The chat model, with heads as wide as vLLM's kernels need."""
    write_chat_model(folder)
    config = LlamaConfig.from_pretrained(folder, head_dim=32)
    assert config.tie_word_embeddings
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@torch.no_grad()
def gap(reply, model_of, temperature=1.0):
    """The furthest that a sampled token's log-prob is from transformers'."""
    tokens, gaps = PROMPT.tolist(), []
    for segment in reply.segments:
        tokens += (own := segment.tokens.tolist())
        if segment.sampled:
            rows = model_of(segment.version)(torch.tensor([tokens])).logits[0, -len(own) - 1 : -1]
            for row, allowed in zip(rows, segment.allowed or (), strict=False):
                row[~torch.tensor(as_flags(set_bits(allowed), FACTS.vocab_size))] = -torch.inf
            expected = (rows / temperature).log_softmax(-1)[range(len(own)), own]
            gaps.append(float((expected - torch.tensor(segment.logprobs)).abs().max()))
    return max(gaps)
