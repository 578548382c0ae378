"""AdamW under DeepSpeed, with the same behaviour at every ZeRO stage and in both number types."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

import torch

from rollstream.schemas.recipe import TrainSettings
from rollstream.store.checkpoints import ParameterState
from rollstream.trainer.ranks import Ranks

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroEngine:
    """Takes over a module's parameters. Every method is collective."""

    def __init__(
        self, module: torch.nn.Module, dtype: torch.dtype, settings: TrainSettings, ranks: Ranks
    ) -> None:
        import deepspeed  # only once `Ranks.join` has told it the device

        self._deepspeed = deepspeed
        self._ranks = ranks
        self.may_change = threading.Event()
        """While it is clear, another thread is reading the weights."""
        self.may_change.set()
        # At stage 0 DeepSpeed would add up bfloat16 gradients in bfloat16, and count one step that
        # never happened. Stage 1 does neither, and differs only in sharing out the optimizer.
        self._stage = max(settings.zero_stage, dtype != torch.float32)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._adamw = torch.optim.AdamW(trained, fused=True)
        with redirect_stdout(io.StringIO()):  # it prints memory reports at any log level
            self._engine, *_ = deepspeed.initialize(
                model=module, optimizer=self._adamw, config=self._config(dtype)
            )
        if self._stage == 0 and ranks.size == 1:
            self._engine.enable_backward_allreduce = False
        self.configure(settings)
        self._create_moments()

    def forward(self, *inputs: object) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Adds to the gradient, which is the sum over all passes of all ranks."""
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._ranks.size)  # DeepSpeed averages over ranks

    def update(self) -> float:
        """Applies the gradient unless its norm is not finite. Returns the norm before clipping."""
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
        divisor = torch.tensor(norm / limit, device=self._ranks.device) if norm > limit else None
        self._adamw.grad_scale = divisor  # type: ignore[attr-defined]
        self._engine.step()
        return norm

    def discard(self) -> float:
        """Like `update`, but leaves the weights and AdamW's moments as they are."""
        # Only a step empties ZeRO's buffers, and AdamW passes over parameters with no gradient.
        with self._adamw.register_step_pre_hook(lambda adamw, *_: adamw.zero_grad()):
            return self.update()

    def collect(self, parameters: dict[str, torch.nn.Parameter]) -> dict[str, torch.Tensor] | None:
        """The parameters on rank 0's CPU, copied only if they are sharded or on a device."""
        tensors = {}
        for name, parameter in parameters.items():
            with self._gathered([parameter], modifier_rank=None):
                if self._ranks.rank == 0:
                    tensors[name] = parameter.detach().to("cpu", copy=self._stage == 3).contiguous()
        return tensors if self._ranks.rank == 0 else None

    @contextmanager
    def overwriting(self) -> Iterator[None]:
        """Inside, the parameters are whole and writable. The master weights follow them."""
        self.may_change.wait()
        trained = [each for each in self._engine.parameters() if each.requires_grad]
        with self._gathered(trained, modifier_rank=0):
            yield
        if self._stage > 0:
            self._engine.optimizer.refresh_fp32_params()

    def state_of(self, parameter: torch.nn.Parameter) -> ParameterState:
        """Whole and in float32, whatever the layout."""
        if self._stage == 0:
            moments = self._adamw.state[parameter]
            tensors = {"weight": parameter.detach()} | {key: moments[key] for key in _MOMENTS}
            return ParameterState(tensors, int(moments["step"]))
        tools = self._deepspeed.utils
        tensors = {"weight": tools.safe_get_full_fp32_param(parameter)}
        tensors |= {key: tools.safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
        return ParameterState(tensors, int(self._adamw.state[self._masters()[0]]["step"]))

    def restore(self, parameter: torch.nn.Parameter, state: ParameterState) -> None:
        self.may_change.wait()
        tensors = {key: value.to(self._ranks.device) for key, value in state.tensors.items()}
        with self._gathered([parameter], modifier_rank=0):
            parameter.data.copy_(tensors["weight"])
        for master in [parameter] if self._stage == 0 else self._masters():
            self._adamw.state[master]["step"].fill_(state.steps)
        tools = self._deepspeed.utils
        if self._stage == 0:
            for key in _MOMENTS:
                self._adamw.state[parameter][key].copy_(tensors[key])
        elif self._stage < 3:
            tools.safe_set_full_fp32_param(parameter, tensors["weight"])
            for key in _MOMENTS:
                tools.safe_set_full_optimizer_state(parameter, tensors[key], key)
        else:
            # The setters of whole tensors fail on one that does not divide among the ranks.
            tools.safe_set_local_fp32_param(parameter, self._share(tensors["weight"]))
            for key in _MOMENTS:
                tools.safe_set_local_optimizer_state(parameter, self._share(tensors[key]), key)

    def clear_moments(self) -> None:
        for master in self._masters():
            for tensor in self._adamw.state[master].values():
                tensor.zero_()

    def configure(self, settings: TrainSettings) -> None:
        """Takes new settings for the update. The layout stays."""
        self._settings = settings
        for group in self._adamw.param_groups:
            group.update(settings.model_dump(include={"lr", "betas", "eps", "weight_decay"}))
        if self._stage > 0:
            self._engine.optimizer.clip_grad = settings.max_grad_norm or 0

    def _masters(self) -> list[torch.Tensor]:
        """The float32 tensors that AdamW updates."""
        if self._stage < 3:
            return [master for group in self._adamw.param_groups for master in group["params"]]
        return list(self._engine.optimizer.fp32_partitioned_groups_flat)

    def _create_moments(self) -> None:
        """AdamW would wait for its first step, and a checkpoint needs them before that."""
        for master in self._masters():
            moments = {key: torch.zeros_like(master) for key in _MOMENTS}
            self._adamw.state[master] = moments | {"step": torch.zeros((), device=master.device)}
        if self._stage in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()

    def _share(self, whole: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % self._ranks.size))
        return padded.view(self._ranks.size, -1)[self._ranks.rank]

    def _gathered(
        self, parameters: list[torch.nn.Parameter], modifier_rank: int | None
    ) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._deepspeed.zero.GatheredParameters(
            parameters, modifier_rank, enabled=self._stage == 3
        )
        return context

    def _config(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            # A formality: `backward` is told where a batch ends.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,  # `configure` and `update` see to it
            "bf16": {"enabled": dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": {
                "stage": self._stage,
                "reduce_bucket_size": 50_000_000,  # the default takes 2 GB
            },
            "timers": {"throughput": {"enabled": False}},
            "log_level": "error",
        }
