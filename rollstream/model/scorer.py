"""The log-probs of sampled tokens under a model, for the masker and the trainer."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.model.architecture import (
    attention_window,
    logprobs_agree,
    rescaling_length,
)
from rollstream.model.cutting import cut
from rollstream.model.layouts import Form, first_right, forms_for, lay_out
from rollstream.model.logprobs import Beside, ChunkedHead, Targets, read_off
from rollstream.model.tree import PrefixTree, pack, with_filler
from rollstream.schemas.rollouts import Segment, Trajectory

# `stock` is padded, and gives up the chunked head too.
_Method = Form | Literal["stock"]


class Scorer(torch.nn.Module):
    """Every batch, even an empty one, calls the same modules in the same order, as ZeRO-3 needs."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.head = ChunkedHead(model)
        self._window = attention_window(model)
        self._forms = forms_for(model)
        self._method: _Method = self._forms[0]

    def forward(self, trajectories: Sequence[Trajectory], beside: Beside = None) -> torch.Tensor:
        """Float32 log-probs after temperature, in the order of `sampled_logprobs`.

        With `beside`, they are the first of two rows.
        """
        return self._logprobs(with_filler(pack(trajectories)), self._method, beside)

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], budget: int) -> NDArray[np.float32]:
        """The same without gradients, at most `budget` packed tokens at a time."""
        pieces = [
            self([trajectories[index] for index in piece]).cpu().numpy()
            for piece in cut(trajectories, budget)
        ]
        return np.concatenate([np.empty(0, np.float32), *pieces])

    @torch.no_grad()
    def self_check(self, *, trains: bool = False) -> str | None:
        """Gives up any shortcut that is wrong for this model, and returns a sentence if so."""
        self._method = first_right(self._forms, self.model, self._passes_probe, trains) or "stock"

        name = type(self.model).__name__
        slower = "scored in plain padded batches, which take more time and memory"
        if length := rescaling_length(self.model):
            return (
                f"{name} encodes all positions of a batch differently once one is beyond {length}, "
                "so log-probs are exact only while every rollout stays within that length."
            )
        if self._method == "stock":
            return f"{name} computes its logits in its own way, so it is {slower}."
        if self._method == "padded":
            return f"Prefix trees are wrong for {name}, so it is {slower}."
        if self._window is not None:
            return f"{name} has a window of {self._window} tokens, so longer rollouts are {slower}."
        if self._method == "dense":
            return (
                f"Block-sparse attention does not work for {name} here, so the cost of a pass "
                "grows with the square of train.micro_batch_tokens."
            )
        return None

    def _passes_probe(self, form: Form, seed: int) -> bool:
        probe = pack(probe_trajectories(self.model.config.get_text_config().vocab_size, seed))
        stock = self._logprobs(probe, "stock")
        try:
            ours = self._logprobs(probe, form)
        except Exception:  # each architecture refuses a 4D mask in its own way
            return False
        return logprobs_agree(ours, stock, self.model.dtype)

    def _logprobs(self, tree: PrefixTree, method: _Method, beside: Beside = None) -> torch.Tensor:
        device = self.model.device
        form = "padded" if method == "stock" else method
        layout = lay_out(tree, form, self._window, device, self.model.dtype)
        targets = Targets.of(tree, layout, device)
        if method == "stock":
            logits = self.model(**layout.inputs, use_cache=False).logits.flatten(0, 1)
            tempered = logits[targets.places].float() / targets.temperatures
            found = read_off(tempered.log_softmax(-1), (targets.rows, targets.tokens), beside)
        else:
            hidden = self.model.base_model(**layout.inputs, use_cache=False).last_hidden_state
            found = self.head(hidden.flatten(0, 1)[targets.places], targets, beside)
        return found if beside else found[0]


def probe_trajectories(vocab_size: int, seed: int) -> list[Trajectory]:
    """Three replies to one prompt, of which two begin alike."""
    tokens = np.random.default_rng(seed).integers(vocab_size, size=15, dtype=np.int32)
    prompt = Segment(tokens=tokens[:3])
    replies = [tokens[3:8], np.concatenate([tokens[3:5], tokens[8:11]]), tokens[11:]]
    return [
        Trajectory(
            group="probe",
            group_size=len(replies),
            rollout=str(index),
            segments=[
                prompt,
                Segment(tokens=reply, logprobs=np.zeros(len(reply), np.float32), version=0),
            ],
        )
        for index, reply in enumerate(replies)
    ]
