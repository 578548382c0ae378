"""The stand-in as one more kind of accelerator that Rollstream knows."""

from tests.standin import NAME, VISIBLE


def plug_in(accelerator):
    kind = accelerator.Kind(NAME, VISIBLE, "standin-smi", "STANDIN_", graph="Graph")
    accelerator.KINDS = (kind, *accelerator.KINDS)
