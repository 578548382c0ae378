"""A model with a scalar head, over prefix trees: the critic, and the reward model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from rollstream.model.architecture import attention_window, logprobs_agree
from rollstream.model.layouts import Form, first_right, forms_for, lay_out
from rollstream.model.scorer import probe_trajectories
from rollstream.model.tree import pack, with_filler
from rollstream.schemas.rollouts import Segment, Trajectory

_BEYOND = Segment(tokens=np.zeros(1, np.int32), logprobs=np.zeros(1, np.float32), version=0)


def with_end(trajectory: Trajectory) -> Trajectory:
    """A tree holds only tokens that predict another, so one more brings the last one in."""
    return trajectory.model_copy(update={"segments": [*trajectory.segments, _BEYOND]})


class Values(NamedTuple):
    before: torch.Tensor
    """Of the state before each sampled token, in the order of `sampled_logprobs`."""
    final: torch.Tensor
    """At each trajectory's last token."""


class ValueScorer(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._window = attention_window(model)
        self._forms = forms_for(model)
        self._form = self._forms[0]

    def forward(self, trajectories: Sequence[Trajectory]) -> Values:
        longer = list(map(with_end, trajectories))
        hidden = self._hidden(longer, self._form)
        values = self.model.get_submodule("score")(hidden)[:, 0].float()
        is_final = torch.zeros(len(values), dtype=torch.bool, device=values.device)
        is_final[(np.cumsum([t.sampled_count for t in longer], dtype=int) - 1).tolist()] = True
        return Values(values[~is_final], values[is_final])

    @torch.no_grad()
    def self_check(self, *, trains: bool = False) -> str | None:
        trees = self._forms[:-1]
        self._form = first_right(trees, self.model, self._passes_probe, trains) or "padded"
        if self._form != "padded":
            return None
        return f"Prefix trees are wrong for {type(self.model).__name__}, so it is padded."

    def _passes_probe(self, form: Form, seed: int) -> bool:
        """Compares hidden states, since a new head gives 0 whatever it is shown."""
        probe = probe_trajectories(self.model.config.get_text_config().vocab_size, seed)
        plain = self._hidden(probe, "padded").float()
        size = plain.abs().mean()
        try:
            return logprobs_agree(self._hidden(probe, form) / size, plain / size, self.model.dtype)
        except Exception:  # each architecture refuses a 4D mask in its own way
            return False

    def _hidden(self, trajectories: Sequence[Trajectory], form: Form) -> torch.Tensor:
        model, tree = self.model, with_filler(pack(trajectories))
        layout = lay_out(tree, form, self._window, model.device, model.dtype)
        hidden = model.base_model(**layout.inputs, use_cache=False).last_hidden_state
        places = torch.tensor(layout.places[tree.predictors], device=model.device)
        chosen: torch.Tensor = hidden.flatten(0, 1)[places]
        return chosen
