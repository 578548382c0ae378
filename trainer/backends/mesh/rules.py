"""Why a model cannot take a layout. Both `check` and the trainer ask, and a skeleton will do."""

from collections.abc import Iterator

from transformers import PreTrainedModel

from rollstream.model.architecture import (
    ROUTED_TYPES,
    attention_window,
    experts_in,
    head_shape,
    mixes_by_attention_alone,
    routers_in,
)
from rollstream.model.sparse_attention import stock_name
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.training import ParallelSettings
from rollstream.trainer.backends.mesh.splits import STYLES, splits_of


def layout_faults(model: PreTrainedModel, parallel: ParallelSettings) -> Iterator[str]:
    rules = {"tensor": _tensor, "context": _context, "expert": _expert, "pipeline": _pipeline}
    for kind, degree in parallel.in_use.items():
        for cause in rules[kind](model, parallel):
            yield f"train.parallel.{kind}={degree} cannot work for {type(model).__name__}: {cause}"


def routing_faults(model: PreTrainedModel, recipe: Recipe) -> Iterator[str]:
    for key, value in recipe.moe:
        if value and not routers_in(model):
            kinds = ", ".join(ROUTED_TYPES)
            yield f"moe.{key} needs a mixture of experts ({kinds}), not {model.config.model_type}"


def _tensor(model: PreTrainedModel, parallel: ParallelSettings) -> Iterator[str]:
    if not (splits := splits_of(model)):
        yield "transformers has no tensor-parallel plan for it"
        return
    for name, style in splits.items():
        if style not in STYLES:
            yield f"its plan splits {name} as {style}, for which PyTorch has no style"
    heads, key_heads, _ = head_shape(model)
    if heads % parallel.tensor or key_heads % parallel.tensor:
        yield f"it must divide the {heads} attention heads and the {key_heads} key-value heads"
    for name, weight in model.base_model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")) and weight.ndim > 1:
            yield f"its plan does not split {name}, which has a row for each head"
    for name, style in splits.items():
        side = {"col": "out_features", "row": "in_features"}.get(style[:3], "")
        if (width := getattr(model.base_model.get_submodule(name), side, 0)) % parallel.tensor:
            yield f"it must divide the {width} features of {name}"


def _context(model: PreTrainedModel, parallel: ParallelSettings) -> Iterator[str]:
    if hasattr(model.config, "vision_config"):
        yield "a vision-language model needs padded rows, and only a tree is split"
    if not mixes_by_attention_alone(model):
        yield "it has recurrent, convolutional or hand-written layers, which need a whole sequence"
        return
    if window := attention_window(model):
        yield f"it has a sliding window of {window} tokens, and only full attention is split"
    if stock_name(model) == "eager":
        yield "its attention cannot be replaced"
    heads, ways = head_shape(model)[0], parallel.tensor * parallel.context
    if heads % ways:
        yield f"tensor x context ({ways}) must divide the {heads} attention heads"


def _expert(model: PreTrainedModel, parallel: ParallelSettings) -> Iterator[str]:
    counts = {len(next(each.parameters())) for each in experts_in(model)}
    if not counts:
        yield "it has no experts"
    for count in counts:
        if count % parallel.expert:
            yield f"it must divide the {count} experts of a layer"


def _pipeline(model: PreTrainedModel, parallel: ParallelSettings) -> Iterator[str]:
    plan = model.config.base_model_pp_plan or {}
    holders = {name.partition(".")[0] for name, _ in model.base_model.named_parameters()}
    if "layers" not in plan or holders - plan.keys():
        yield "transformers has no pipeline plan for it that covers all its weights"
    elif (layers := model.config.num_hidden_layers) < parallel.pipeline:
        yield f"it has only {layers} layers"
