"""Putting DeepSpeed's optimizers back to the start of an update, after a pass that broke off.

DeepSpeed has no call for this. The tests break passes off at many points, at every stage.
"""

from typing import Any


def forget_passes(engine: Any, stage: int) -> None:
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
    elif partitions_gradients(engine):
        _forget_partitions(optimizer)


def partitions_gradients(engine: Any) -> bool:
    """Stage 0, and stage 1 in bfloat16, only add up whole gradients."""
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
