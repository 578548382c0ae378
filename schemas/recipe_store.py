"""The recipe's section for where weights and checkpoints are kept."""

from rollstream.schemas.recipe_base import Section


class StoreSettings(Section):
    pass
