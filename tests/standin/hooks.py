"""Errors in a tensor's hooks, as when DeepSpeed finds no memory for a gradient.

On a device that is written in Python, one that left its hook would abort the process. So it is
held, and raised by the next operation or at the end of the backward pass.
"""

from functools import wraps

import torch

from tests.standin.memory import is_ours

_held = []


def raise_held():
    if _held:
        raise _held[0]


def register():
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        setattr(torch.Tensor, name, _holding_errors(getattr(torch.Tensor, name)))
    run_backward = torch.autograd._engine_run_backward

    def run_and_raise(*args, **kwargs):
        try:
            found = run_backward(*args, **kwargs)
            raise_held()
            return found
        finally:
            _held.clear()

    torch.autograd._engine_run_backward = run_and_raise


def _holding_errors(register_hook):
    @wraps(register_hook)
    def register(tensor, hook):
        def guarded(*args):
            try:
                return None if _held else hook(*args)
            except Exception as error:
                _held.append(error)

        return register_hook(tensor, guarded if is_ours(tensor) else hook)

    return register
