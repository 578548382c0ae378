"""AdamW under DeepSpeed, with the same behaviour at every ZeRO stage and in every number type."""

import io
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, Literal

import torch

from rollstream.model.loading import trained_parameters
from rollstream.model.products import use_fast_products
from rollstream.model.skeleton import replace
from rollstream.model.tree_model import TreeModel
from rollstream.schemas.recipe.training import TrainSettings
from rollstream.trainer.backends.base import MOMENTS, PUBLISHED, WEIGHT, Backend, T, Work
from rollstream.trainer.batch import Batch
from rollstream.trainer.pieces import Box, Pieces, flat_pieces
from rollstream.trainer.ranks import Ranks

REDUCE_BUCKET = 50_000_000
"""In numbers. DeepSpeed's default takes 2 GB."""


class ZeroBackend(Backend):
    repeats_another = False
    loss_factor: float
    collectives: Literal["none", "backward", "throughout"]

    def __init__(
        self,
        module: TreeModel,
        values: Mapping[str, torch.Tensor] | None,
        settings: TrainSettings,
        ranks: Ranks,
    ) -> None:
        """With `values`, the module is a skeleton, and each is partitioned once it is read."""
        import deepspeed  # only once `Ranks.join` has told it the device

        dtype = module.dtype
        module.compute_on(ranks.device, dtype)
        self._module, self._parameters = module, trained_parameters(module.model)
        self.share, self.loss_factor = ranks.rank, ranks.size  # DeepSpeed averages over ranks
        self._deepspeed = deepspeed
        self._ranks = ranks
        self.may_change = threading.Event()
        self.may_change.set()
        # At stage 0 DeepSpeed would add up 16-bit gradients in 16 bits, and count one step that
        # never happened. Stage 1 does neither, and differs only in sharing out the optimizer.
        self._stage = max(settings.zero_stage, dtype != torch.float32)
        self.collectives = "none"
        if ranks.size > 1 and self._stage > 1:
            self.collectives = "throughout" if self._stage == 3 else "backward"
        config = self._config(dtype, settings.offload)
        if values is not None:
            self._load_in_shares(values, config)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._adamw = torch.optim.AdamW(trained, fused=True)
        with redirect_stdout(io.StringIO()):  # it prints memory reports at any log level
            self._engine, *_ = deepspeed.initialize(
                model=module, optimizer=self._adamw, config=config
            )
        if dtype == torch.float16 and self._stage < 3 and settings.offload == "none":
            # The gradient's norm shows an overflow too, and this pass over it took 6% of a step.
            self._engine.optimizer.check_grad_overflow = False
        self.configure(settings)
        self._create_moments()

    def self_check(self, trains: bool) -> str | None:
        return self._module.self_check(trains=trains)

    def scale_loss(self, scale: float) -> None:
        self._engine.optimizer.override_loss_scale(scale)
        self.loss_factor = self._ranks.size * scale

    def run(self, parts: Sequence[Batch], work: Work[T], trains: bool) -> list[T]:
        results = []
        for number, part in enumerate(parts, 1):
            with torch.set_grad_enabled(trains):
                loss, result = work(self._engine, part)
            if trains:
                self.backward(loss, last=number == len(parts))
            results.append(result)
        return results

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        # Below stage 2 the update reduces the gradient, once every rank is known to have its part.
        self._engine.set_gradient_accumulation_boundary(last and self._stage > 1)
        self._engine.backward(loss * self._ranks.size)

    def abandon(self) -> None:
        _forget_passes(self._engine, self._stage)

    def update(self) -> float:
        self._engine.set_gradient_accumulation_boundary(True)
        if self._stage < 2 and (self._ranks.size > 1 or _partitions_gradients(self._engine)):
            self._engine.allreduce_gradients()
        self.may_change.wait()
        if self._stage > 0:
            self._engine.step()
            applied = self._engine.was_step_applied()
            return float(self._engine.get_global_grad_norm()) if applied else math.inf

        gradients = [p.grad for p in self._engine.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if not math.isfinite(norm):
            self._engine.zero_grad()
            return norm
        limit = self._settings.max_grad_norm or math.inf
        # The fused kernel divides by this as it reads the gradient, which saves clipping a pass.
        divisor = torch.full((), norm / limit, device=self._ranks.device) if norm > limit else None
        self._adamw.grad_scale = divisor  # type: ignore[attr-defined]
        self._engine.step()
        return norm

    def discard(self) -> float:
        # Only a step empties ZeRO's buffers, and AdamW passes over parameters with no gradient.
        hidden: dict[torch.Tensor, torch.Tensor | None] = {}

        def hide(adamw: torch.optim.Optimizer, *_: Any) -> None:
            hidden.update({p: p.grad for group in adamw.param_groups for p in group["params"]})
            adamw.zero_grad()

        def put_back(*_: Any) -> None:  # with offload, DeepSpeed writes into them again
            while hidden:
                master, gradient = hidden.popitem()
                master.grad = gradient

        with (
            self._adamw.register_step_pre_hook(hide),
            self._adamw.register_step_post_hook(put_back),
        ):
            return self.update()

    def weight(self, name: str) -> torch.Tensor | None:
        parameter = self._parameters[name]
        with self._deepspeed.zero.GatheredParameters([parameter], enabled=self._stage == 3):
            if self._ranks.rank == 0:
                whole = parameter.detach().to("cpu", self._module.dtype, copy=self._stage == 3)
                return whole.contiguous()
        return None

    def pieces(self, name: str, kind: str) -> Pieces:
        parameter: Any = self._parameters[name]
        moment = None if kind in (PUBLISHED, WEIGHT) else kind
        is_optimizers = self._stage > 0 and kind != PUBLISHED and parameter.requires_grad
        if self._stage == 3:
            flat = parameter.ds_tensor
            if is_optimizers:  # the public getters copy what is offloaded to the device
                flat, _ = self._engine.optimizer._get_fp32_opt_state_partition(
                    parameter, release_swap_buffers=False, optim_state_key=moment
                )
            return flat_pieces(parameter.ds_shape, self._ranks.rank * len(flat), flat.data)
        if not is_optimizers:
            whole = self._adamw.state[parameter][moment] if moment else parameter.data
            return {Box.whole(whole.shape): whole}
        if (mapping := parameter._hp_mapping) is None:
            return {}
        first = mapping.lp_fragment_address.start
        return flat_pieces(parameter.shape, first, mapping.get_hp_fragment(moment).data)

    def follow_masters(self) -> None:
        for name, parameter in self._parameters.items() if self._stage else ():
            masters = self.pieces(name, WEIGHT)
            if self._stage == 3:
                for box, piece in self.pieces(name, PUBLISHED).items():
                    piece.copy_(masters[box])
                parameter.partition()  # type: ignore[attr-defined]  # small ones stay gathered
            elif parameter.requires_grad:
                whole = parameter.data.zero_()
                for box, piece in masters.items():
                    whole[box.within(Box.whole(whole.shape))].copy_(piece)
                if self._ranks.size > 1:  # as bytes, since a sum of numbers would lose minus zero
                    torch.distributed.all_reduce(whole.view(-1).view(torch.uint8))

    def steps(self, name: str) -> int:
        return int(self._step_counts(name)[0])

    def set_steps(self, name: str, steps: int) -> None:
        for count in self._step_counts(name):
            count.fill_(steps)

    def clear_moments(self) -> None:
        self.may_change.wait()
        for master in self._masters():
            for tensor in self._adamw.state[master].values():
                tensor.zero_()

    def configure(self, settings: TrainSettings) -> None:
        self._settings = settings
        for group in self._adamw.param_groups:
            group.update(settings.model_dump(include={"lr", "betas", "eps", "weight_decay"}))
        if self._stage > 0:
            self._engine.optimizer.clip_grad = settings.max_grad_norm or 0

    def _load_in_shares(self, values: Mapping[str, torch.Tensor], config: dict[str, Any]) -> None:
        for name, parameter in self._module.model.named_parameters():
            replace(parameter, values[name].to(self._ranks.device, self._module.dtype))
            self._ranks.wait_for_all()
            holder = torch.nn.ParameterList([parameter])
            self._deepspeed.zero.Init(holder, config_dict_or_path=config, dtype=parameter.dtype)
        for buffer in self._module.buffers():
            buffer.data = buffer.to(self._ranks.device)
        use_fast_products(self._module)

    def _step_counts(self, name: str) -> list[torch.Tensor]:
        masters = self._masters() if self._stage else [self._parameters[name]]
        return [self._adamw.state[master]["step"] for master in masters]

    def _masters(self) -> list[torch.Tensor]:
        """The float32 tensors that AdamW updates."""
        if self._stage < 3:
            return [master for group in self._adamw.param_groups for master in group["params"]]
        return list(self._engine.optimizer.fp32_partitioned_groups_flat)

    def _create_moments(self) -> None:
        """Makes the moments now: AdamW would wait for its first step, and a checkpoint cannot."""
        for master in self._masters():
            moments = {key: torch.zeros_like(master) for key in MOMENTS}
            self._adamw.state[master] = moments | {"step": torch.zeros((), device=master.device)}
        if self._stage in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()

    def _config(self, dtype: torch.dtype, offload: str) -> dict[str, Any]:
        host = {"device": "cpu", "pin_memory": self._ranks.device.type != "cpu"}
        offloaded = {"none": [], "optimizer": ["optimizer"], "all": ["optimizer", "param"]}
        return {
            # A formality: `backward` is told where a batch ends.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,  # `configure` and `update` see to it
            "bf16": {"enabled": dtype == torch.bfloat16},
            # A fixed scale, which `scale_loss` replaces: DeepSpeed's own drops a batch on overflow.
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": {
                "stage": self._stage,
                "reduce_bucket_size": REDUCE_BUCKET,
                # The default keeps 500 million numbers gathered between a pass and its backward.
                "stage3_max_reuse_distance": 0,
                **{f"offload_{what}": host for what in offloaded[offload]},
            },
            "zero_force_ds_cpu_optimizer": False,  # torch's is fused too, and needs no compiler
            "timers": {"throughput": {"enabled": False}},
            "log_level": "error",
        }


def _forget_passes(engine: Any, stage: int) -> None:
    """Puts DeepSpeed's optimizer back to the start of an update, after a pass that broke off.

    DeepSpeed has no call for this. The tests break passes off at many points, at every stage.
    """
    engine.zero_grad()
    if stage == 0:
        return
    optimizer = engine.optimizer
    optimizer.zero_grad()
    optimizer._backward_active_depth = 0
    if stage == 3:
        _forget_gathered_weights(engine)
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear_params()
    elif _partitions_gradients(engine):
        _forget_partitions(optimizer)


def _partitions_gradients(engine: Any) -> bool:
    """False at stage 0, and at stage 1 in bfloat16, which only add up whole gradients."""
    return hasattr(engine.optimizer, "ipg_buckets")


def _forget_partitions(optimizer: Any) -> None:
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear()
    optimizer.extra_large_param_to_reduce.clear()
    optimizer._release_ipg_buffers()
    optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
    for sums in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
        sums.update(dict.fromkeys(sums))
    if optimizer.cpu_offload:
        optimizer.reset_cpu_buffers()
        optimizer._offload_accumulated_param_ids.clear()
        optimizer._offload_partition_only_param_ids.clear()
        optimizer._offload_unpublished_param_ids.clear()


def _forget_gathered_weights(engine: Any) -> None:
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    coordinator._clean_inflight_param_registry()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for parameter in engine.module.parameters():
        if parameter.ds_status == ZeroParamStatus.INFLIGHT:  # it was this one that did not fit
            parameter.ds_status = ZeroParamStatus.AVAILABLE
    for module in engine.module.modules():
        module.applied_pre_backward_ref_cnt = 0
    engine.optimizer.parameter_offload.partition_all_parameters()
