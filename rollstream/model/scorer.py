"""The log-probs of sampled tokens under a model, for the masker and the trainer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.model.architecture import logprobs_agree, probe_seeds, rescaling_length, vision_of
from rollstream.model.cutting import cut
from rollstream.model.layouts import Form
from rollstream.model.logprobs import Beside, ChunkedHead, Targets, read_off
from rollstream.model.tree_model import TreeModel, View
from rollstream.schemas.rollouts import Trajectory


class Scorer(TreeModel):
    """A call gives float32 log-probs after temperature, in the order of `sampled_logprobs`.

    With `beside`, they are the first of two rows.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.head = ChunkedHead(model)
        self._stock_logits = False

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
        if not self._has_head:
            return super().self_check(trains=trains)
        self._choose_form(self._logprobs_agree, trains)
        if self.form == "padded":
            verdicts = (self._logprobs_agree("padded", seed) for seed in probe_seeds(self.dtype))
            self._stock_logits = not any(map(self.agree, verdicts))

        name = type(self.model).__name__
        slower = "scored in plain padded batches, which take more time and memory"
        if length := rescaling_length(self.model):
            return (
                f"{name} encodes all positions of a batch differently once one is beyond {length}, "
                "so log-probs are exact only while every rollout stays within that length."
            )
        if self._stock_logits:
            return f"{name} computes its logits in its own way, so it is {slower}."
        if vision_of(self.model):
            return f"{name} reads images, so it is {slower}."
        if self.form == "padded":
            return f"Prefix trees are wrong for {name}, so it is {slower}."
        if self._window is not None:
            return f"{name} has a window of {self._window} tokens, so longer rollouts are {slower}."
        if self.form == "dense":
            return (
                f"Block-sparse attention does not work for {name} here, so the cost of a pass "
                "grows with the square of train.micro_batch_tokens."
            )
        return None

    def _logprobs_agree(self, form: Form, seed: int) -> bool:
        self._stock_logits = True
        stock = self._probe("padded", seed)
        self._stock_logits = False
        ours = self._probe(form, seed)
        return stock is not None and ours is not None and logprobs_agree(ours, stock, self.dtype)

    def _read(self, view: View, trajectories: Sequence[Trajectory], beside: Beside) -> torch.Tensor:
        targets = Targets.of(view.tree, view.layout, self.device)
        if self._stock_logits:
            logits = self.model(**self._inputs(view)).logits.flatten(0, 1)
            tempered = logits[targets.places].float() / targets.temperatures
            found = read_off(tempered.log_softmax(-1), (targets.rows, targets.tokens), beside)
        else:
            found = self.head(self._hidden(view)[targets.places], targets, beside)
        return self._joined(found, view)[slice(None) if beside else 0].clone()
