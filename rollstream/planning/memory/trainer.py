"""The fullest trainer rank. It follows zero.py and mesh/spread.py in trainer/backends."""

import math
from collections.abc import Sequence

from rollstream.planning.memory.need import Need
from rollstream.planning.memory.sizes import Sizes, activations, in_a_layer, logits, scores
from rollstream.schemas.recipe.training import TrainSettings
from rollstream.trainer.backends.zero import REDUCE_BUCKET

# DeepSpeed's default sizes, in numbers.
_PREFETCH = 5e7
_SUB_GROUP = 1e9
_ALLREDUCE_BUCKET = 5e8


def rank_need(
    trained: Sequence[Sizes],
    frozen: Sequence[Sizes],
    train: TrainSettings,
    *,
    width: int,
    tokens: int,
    on_cpu: bool,
    memory: float | None = None,
    group_size: int = 1,
) -> Need:
    """What the fullest rank holds.

    `trained` is the policy and any critic, and `tokens` the size of the largest pass.
    `memory` is what the rank may use of its GPU.
    """
    own, need, passes = tokens / train.parallel.context, Need(), []
    for model in trained:
        always, passing = (_on_mesh if train.parallel.in_use else _under_zero)(model, train, width)
        work = {
            "activations": activations(model, width, tokens, train, group_size),
            "logits": logits(model, own, True, memory),
        }
        need += always
        passes.append(passing + Need(work))
    for model in frozen:
        weights = {"frozen models": width * _of_a_stage(model, train) / _ranks_of_a_stage(train)}
        work = {
            "gathered weights": width * (3 * _layer(model, train) + _rest(model, train)),
            "activations": own * in_a_layer(model, width, train.parallel.tensor)
            + scores(model, tokens),
            "logits": logits(model, own, False, memory),
        }
        need += Need(host=weights) if train.offload == "all" else Need(weights)
        passes.append(Need(work))
    # Models take turns, so only the largest pass counts.
    need += max(passes, key=lambda each: each.on_device).in_its_turn
    if not on_cpu:
        # Unless a model is sharded, it is loaded whole, by way of the host. A sharded one's share
        # of a version is there twice: in this rank's pieces, and as the tensors that it writes.
        streams = train.zero_stage == 3 or train.parallel.in_use
        share = 2 * width * (trained[0].adapters or trained[0].parameters) / train.ranks
        passing_through = (
            max(12 * m.largest, share) if streams else width * m.parameters for m in trained
        )
        need += Need(host={"files": max(passing_through)})
    return need.as_process(on_cpu)


def _under_zero(model: Sizes, train: TrainSettings, width: int) -> tuple[Need, Need]:
    """What a rank always holds of a trained model, and what a pass adds."""
    stage, ranks = max(train.zero_stage, width != 4), train.ranks
    whole, trained = model.parameters + model.adapters, model.adapters or model.parameters
    share = trained / ranks
    held = model.weight_bytes(width) + width * model.adapters
    weights = {"weights": held / (ranks if stage == 3 else 1)}
    gradients = {"gradients": 4 * (share if stage > 1 else trained)}
    if stage == 0:
        optimizer = {"optimizer": 8.0 * trained}
        buffers = 4 * min(trained, _ALLREDUCE_BUCKET) * (ranks > 1)
    else:
        # Master weights, even of float32 ones, and two moments. The update copies the gradients
        # into one piece, which the holes that a pass leaves cannot hold.
        piece = min(share, _SUB_GROUP) if stage == 3 and train.offload == "none" else share
        optimizer = {"optimizer": 12 * share, "update": 4 * piece}
        buffers = 4 * min(trained, REDUCE_BUCKET)
    always = Need(host=weights) if train.offload == "all" else Need(weights)
    always += Need(host=gradients) if train.offload != "none" and stage > 1 else Need(gradients)
    always += Need(optimizer) if train.offload == "none" else Need(host=optimizer)
    always += Need(given_back=always.device.get("update", 0))

    # A parameter's gradient is whole until it is reduced. The output layer's is summed in float32.
    passing = {"buffers": buffers + (0 if model.adapters else (4 + width) * model.largest)}
    if stage == 3 and (ranks > 1 or train.offload == "all"):
        gathered = _PREFETCH + max(model.largest, model.experts / model.layers)
        passing["gathered weights"] = width * min(whole, gathered)
    return always, Need(passing)


def _on_mesh(model: Sizes, train: TrainSettings, width: int) -> tuple[Need, Need]:
    parallel, rest, layer = train.parallel, _rest(model, train), _layer(model, train)
    layers = math.ceil(model.layers / parallel.pipeline)
    unsharded = layers * layer + rest
    own = _of_a_stage(model, train) / _ranks_of_a_stage(train) if train.zero_stage else unsharded
    trained = own * model.adapters / model.parameters if model.adapters else own
    state = {
        "weights": 4 * trained + width * own * bool(model.adapters),
        # Stage 1 adds up whole gradients, and reduces them once for an update.
        "gradients": 4 * trained * (1 + (unsharded / own if train.zero_stage == 1 else 0)),
        "optimizer": 8 * trained,
    }
    passing = {
        # At stage 3: the layer at work, the next one, and the buffer in which that arrives.
        "gathered weights": width * (3 * layer + rest if train.zero_stage == 3 else unsharded),
        # Whole gradients, and the float32 copy of them that is reduced.
        "buffers": 0 if model.adapters else (width + 4) * (layer + rest),
    }
    if train.zero_stage == 0:  # which adds up its gradients apart, until the last pass
        passing["buffers"] += 4 * trained
    return (Need(host=state) if train.offload == "all" else Need(state)), Need(passing)


def _layer(model: Sizes, train: TrainSettings) -> float:
    """What a rank computes with, of one layer."""
    parallel = train.parallel
    return (model.dense / parallel.tensor + model.experts / parallel.expert) / model.layers


def _rest(model: Sizes, train: TrainSettings) -> int:
    """A pipeline has the embedding at one end, and the output layer at the other."""
    return model.embedding if train.parallel.pipeline > 1 else model.rest


def _of_a_stage(model: Sizes, train: TrainSettings) -> float:
    layers = math.ceil(model.layers / train.parallel.pipeline)
    return (model.dense + model.experts) * layers / model.layers + _rest(model, train)


def _ranks_of_a_stage(train: TrainSettings) -> int:
    return train.ranks // train.parallel.pipeline
