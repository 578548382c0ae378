"""A stock model that reads prefix trees: what the log-prob scorer and the value scorer share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.algorithms.arrays import to_device
from rollstream.model.architecture import attention_window, vision_of
from rollstream.model.attention_probe import kernel_fault, probe_trajectories
from rollstream.model.experts import routers_in
from rollstream.model.layouts import Form, Layout, forms_for, lay_out, padded_size
from rollstream.model.pixels import with_pixels
from rollstream.model.probes import attempt, find_fault, mean_gap
from rollstream.model.rotary import keep_angles_exact
from rollstream.model.routing import Routing
from rollstream.model.sparse_attention import Attention, as_mask, attention_in
from rollstream.model.tree import PrefixTree, pack, with_filler
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import Trajectory

IN_PADDED_BATCHES = "scored in plain padded batches, which take more time and memory"


class Split(Protocol):
    """Ranks that each compute one stretch of a tree."""

    size: int
    index: int

    def around(self, attention: Attention) -> Attention: ...

    def add_up(self, own: Tensor) -> Tensor: ...


class View(NamedTuple):
    """What this rank computes of a pass."""

    tree: PrefixTree
    layout: Layout
    own: NDArray[np.bool_] | None = None
    """If the tree is split, which of the pass's sampled tokens are left in it."""


class TreeModel(torch.nn.Module):
    """Every batch, even an empty one, calls the same modules in one order, as sharding needs."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        keep_angles_exact(model)
        self.routing = Routing(model) if routers_in(model) else None
        self.split: Split | None = None
        self.agree: Callable[[bool], bool] = bool
        """Whether all the ranks that ran a probe together were content."""
        self._window = attention_window(model)
        self._forms = forms_for(model)
        self.form: Form = self._forms[0]
        self._has_head = True
        self._compute: tuple[torch.device, torch.dtype] | None = None

    @property
    def device(self) -> torch.device:
        return self._compute[0] if self._compute else self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._compute[1] if self._compute else self.model.dtype

    def compute_on(self, device: torch.device, dtype: torch.dtype) -> None:
        """For a model whose weights are kept elsewhere, or in another type."""
        self._compute = device, dtype

    def replay_routes(self, on: bool) -> None:
        if self.routing:
            self.routing.replays = on

    def lose_head(self) -> None:
        """As an earlier stage of a pipeline, it returns the hidden state of every place."""
        self._has_head = False
        for holder, kept in ((self, self.model), (self.model, self.model.base_model)):
            for name, child in list(holder.named_children()):
                if child is not kept:
                    holder.set_submodule(name, torch.nn.Identity())

    def forward(self, trajectories: Sequence[Trajectory], beside: Any = None) -> Any:
        view = self._view(self._tree(trajectories))
        if self._has_head and beside != "states":
            return self._read(view, trajectories, beside)
        hidden = self._joined(self._predicting(view).T, view) if beside else self._hidden(view)
        return hidden.clone()  # sharding hooks a module's output, and objects to a view

    def places_in(self, trajectories: Sequence[Trajectory]) -> int:
        """How many positions this rank computes for them."""
        tree = self._tree(trajectories)
        if self.split:
            return len(tree) // self.split.size
        return padded_size(tree, self.form, self._window)

    @torch.no_grad()
    def self_check(self, *, trains: bool = False) -> str | None:
        """Gives up any shortcut that is wrong for this model, and returns a sentence if so."""
        return self._choose_form(self._gap_of_states, trains)

    def _read(self, view: View, trajectories: Sequence[Trajectory], beside: Any) -> Any:
        raise NotImplementedError

    def _tree(self, trajectories: Sequence[Trajectory]) -> PrefixTree:
        routing = self.routing
        tree = pack(trajectories, routing.shape if routing and routing.replays else None)
        return with_filler(tree, self.split.size if self.split else 1)

    def _view(self, tree: PrefixTree) -> View:
        layout = lay_out(tree, self.form, self._window, self.device, self.dtype)
        if vision := vision_of(self.model):
            layout = with_pixels(self.model, vision, tree, layout)
        if self.split is None or self.form == "padded":
            return View(tree, layout)
        length = len(tree) // self.split.size
        start, inputs = self.split.index * length, layout.inputs
        stretch = slice(start, start + length)
        own = (start <= tree.predictors) & (tree.predictors < stretch.stop)
        mask = as_mask(self.split.around(attention_in(inputs["attention_mask"])))
        inputs = {name: inputs[name][:, stretch] for name in ("input_ids", "position_ids")}
        inputs["attention_mask"] = mask
        return View(
            tree.only(own), Layout(inputs, layout.places - start, layout.nodes[stretch]), own
        )

    def _inputs(self, view: View) -> dict[str, Any]:
        tree, layout, _ = view
        inputs = layout.inputs | {"use_cache": False}
        if self.routing is None:
            return inputs
        counts = np.bincount(layout.places[tree.predictors], minlength=len(layout.nodes))
        weights = to_device(counts, self.device, torch.float32)
        recorded = None
        if tree.routes is not None:
            recorded = to_device(tree.routes[layout.nodes], self.device)
        return inputs | {"routes": self.routing.begin(weights, recorded)}

    def _hidden(self, view: View) -> Tensor:
        hidden: Tensor = self.model.base_model(**self._inputs(view)).last_hidden_state
        return hidden.flatten(0, 1)

    def _predicting(self, view: View) -> Tensor:
        """The hidden state before each sampled token."""
        places = view.layout.places[view.tree.predictors]
        return self._hidden(view)[to_device(places, self.device)]

    def _joined(self, found: Tensor, view: View) -> Tensor:
        """From rows over this rank's sampled tokens, rows over all of them."""
        if view.own is None or self.split is None:
            return found
        columns = to_device(np.flatnonzero(view.own), self.device)
        whole = found.new_zeros(len(found), len(view.own)).index_copy(1, columns, found)
        return self.split.add_up(whole)

    def _choose_form(self, gap: Callable[[Form, int], float], trains: bool) -> str | None:
        """Takes the fastest that is right. Unless that is sparse, returns a sentence on why."""
        fault = "it has its own kind of attention"
        for form in self._forms[:-1]:
            if (found := self._fault_of(form, gap, trains)) is None:
                break
            fault = found
        else:
            self._probe(form := "padded", 0, "states")  # a model that cannot run at all fails here
        self.form, name = form, type(self.model).__name__
        if form == "dense":
            return (
                f"Block-sparse attention does not work for {name} here ({fault}), so the cost of "
                "a pass grows with the square of train.micro_batch_tokens."
            )
        if form == "sparse":
            return None
        if self.split:
            raise InputError(
                f"train.parallel.context splits a prefix tree, and trees are wrong for {name} "
                f"({fault})"
            )
        return f"Prefix trees are wrong for {name} ({fault}), so it is {IN_PADDED_BATCHES}."

    def _fault_of(self, form: Form, gap: Callable[[Form, int], float], trains: bool) -> str | None:
        fault = find_fault(partial(gap, form), self.device, self.dtype, self.agree)
        if fault or form != "sparse":
            return fault
        fault = attempt(partial(kernel_fault, self.model, self.device, self.dtype, trains))
        return None if self.agree(fault is None) else fault or "it fails on another rank"

    def _probe(self, form: Form, seed: int, beside: Any = None) -> Tensor:
        """Four short replies to one prompt. It is called as ever, so that sharding sees it."""
        self.form = form
        vocabulary = self.model.config.get_text_config().vocab_size
        if vision := vision_of(self.model):
            vocabulary = max(min(vision.reserved), 1)
        tokens = np.random.default_rng(seed).integers(vocabulary, size=18)
        tokens[6] = tokens[2]  # two of them begin alike
        found: Tensor = self(probe_trajectories(tokens, 2, [4, 4, 4, 4]), beside)
        return found.float()

    def _gap_of_states(self, form: Form, seed: int) -> float:
        """Compares hidden states, since a new head gives 0 whatever it is shown."""
        plain, ours = self._probe("padded", seed, "states"), self._probe(form, seed, "states")
        return mean_gap(ours / (size := plain.abs().mean()), plain / size, self.dtype)
