"""What FSDP asks of streams in C++."""

import sys


def plug_in(fsdp):
    for name, module in list(sys.modules.items()):
        if name.startswith(fsdp.__name__) and hasattr(module, "record_grad_output_stream"):
            module.record_grad_output_stream = lambda *args: None
