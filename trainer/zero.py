"""AdamW under DeepSpeed, with the same behaviour at every ZeRO stage and in both number types."""

import io
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import TrainSettings
from rollstream.trainer.ranks import Ranks

_CHECKPOINT_TAG = "deepspeed"
_LAYOUT_FILE = "layout.txt"


class ZeroEngine:
    """Takes over a module's parameters. Every method is collective."""

    def __init__(
        self, module: torch.nn.Module, dtype: torch.dtype, settings: TrainSettings, ranks: Ranks
    ) -> None:
        import deepspeed  # only once `Ranks.join` has told it the device

        self._deepspeed = deepspeed
        self._settings = settings
        self._ranks = ranks
        self._layout = f"{ranks.size} rank(s) at ZeRO stage {settings.zero_stage} in {dtype}"
        # At stage 0 DeepSpeed would add up bfloat16 gradients in bfloat16, and count one step that
        # never happened. Stage 1 does neither, and differs only in sharing out the optimizer.
        self._stage = max(settings.zero_stage, dtype != torch.float32)
        self._adamw = torch.optim.AdamW(module.parameters(), fused=True)
        self._set_hyperparameters()
        with redirect_stdout(io.StringIO()):  # it prints memory reports at any log level
            self._engine, *_ = deepspeed.initialize(
                model=module, optimizer=self._adamw, config=self._config(dtype)
            )
        if self._stage == 0 and ranks.size == 1:
            self._engine.enable_backward_allreduce = False

    def forward(self, *inputs: object) -> torch.Tensor:
        output: torch.Tensor = self._engine(*inputs)
        return output

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Adds to the gradient, which is the sum over all passes of all ranks."""
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._ranks.size)  # DeepSpeed averages over ranks

    def update(self) -> float:
        """Applies the gradient unless its norm is not finite. Returns the norm before clipping."""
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
        with self._gathered(list(self._engine.parameters()), modifier_rank=0):
            yield
        if self._stage > 0:
            self._engine.optimizer.refresh_fp32_params()

    def save(self, folder: Path) -> None:
        try:
            self._engine.save_checkpoint(str(folder), _CHECKPOINT_TAG, save_latest=False)
            if self._ranks.rank == 0:
                (folder / _LAYOUT_FILE).write_text(self._layout)
        except (OSError, RuntimeError) as error:
            raise RollstreamError(f"cannot write a checkpoint to {folder}: {error}") from error
        self._ranks.gather(None)  # no rank goes on before the checkpoint is whole

    def load(self, folder: Path) -> None:
        try:
            saved = (folder / _LAYOUT_FILE).read_text()
            if saved == self._layout:
                self._engine.load_checkpoint(str(folder), _CHECKPOINT_TAG)
        except Exception as error:  # a damaged pickle surfaces as almost any type
            raise RollstreamError(f"cannot read the checkpoint in {folder}: {error}") from error
        if saved != self._layout:
            raise RollstreamError(f"the checkpoint in {folder} needs {saved}, not {self._layout}")
        self._set_hyperparameters()

    def _gathered(
        self, parameters: list[torch.nn.Parameter], modifier_rank: int | None
    ) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._deepspeed.zero.GatheredParameters(
            parameters, modifier_rank, enabled=self._stage == 3
        )
        return context

    def _set_hyperparameters(self) -> None:
        for group in self._adamw.param_groups:
            group.update(self._settings.model_dump(include={"lr", "betas", "eps", "weight_decay"}))

    def _config(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            # A formality: `backward` is told where a batch ends.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": (self._settings.max_grad_norm or 0) if self._stage > 0 else 0,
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
