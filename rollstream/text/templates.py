"""Which chat template a run uses."""

from pathlib import Path

from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.model_files import read_template
from rollstream.text.model_folder import has_chat_template

# Plain words, which a model that has only read documents can go on from.
BASE_TEMPLATE = r"""{{- bos_token or '' }}
{%- for message in messages %}
{%- if not loop.first %}{{ '\n\n' }}{% endif %}
{%- if message.role != 'system' %}{{ message.role | capitalize }}{{ ':\n' }}{% endif %}
{{- message.content }}
{%- if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:\n' }}{% endif %}"""


def template_for(folder: Path, settings: ModelSettings) -> str | None:
    """The recipe's file, or a plain template for a base model. None stands for the model's own."""
    if settings.chat_template:
        return read_template(settings.chat_template)
    return None if has_chat_template(folder) else BASE_TEMPLATE
