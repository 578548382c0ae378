"""An export's README.md: how to use the model, its prompt, its evaluation and its recipe."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from rollstream.config.loading import flatten
from rollstream.config.writing import nested
from rollstream.runs.export.prompt_defaults import PromptDefaults
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS, blocks_around
from rollstream.schemas.records import Evaluation

# Where and how a run was deployed, and free text that may hold a password or a key.
_PRIVATE = re.compile(
    r"(kafka|store|gateway)\..*|run\.(?!seed).*"
    r"|.*\.(url|dir|mcp|\w*command|\w*options|\w*args|\w*key\w*|env|extra\w*|headers)"
)
_PROSE = ("system", "suffix", "rubric")


@dataclass(frozen=True)
class ModelCard:
    recipe: Recipe
    name: str
    base: str
    version: int
    defaults: PromptDefaults
    evaluations: Sequence[Evaluation]
    adapter: bool
    quantize: bool
    """Whether the run held an unquantised base model in 4 bits."""

    def text(self) -> str:
        recipe, base = self.recipe, _without_folders(self.base)
        header: dict[str, Any] = {"library_name": "peft" if self.adapter else "transformers"}
        if not os.path.isabs(self.base):  # the hub refuses a base that is not one of its models
            header["base_model"] = self.base
        header["tags"] = ["rollstream", recipe.algorithm]
        kind = "A LoRA adapter for" if self.adapter else "A fine-tuned"
        parts = [
            f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
            f"# {self.name}",
            f"{kind} `{base}`: version {self.version} of the Rollstream run `{recipe.run.name}`, "
            f"trained with `{recipe.algorithm}`.",
            "## Usage",
            _fenced("\n".join([*self._loading(), "", *self._calling()]), "python"),
            "## Prompt",
            *self._prompt(),
            "## Evaluation",
            *self._evaluation(),
            "## Recipe",
            "The settings that differ from the defaults, without addresses, commands or folders.",
            _fenced(yaml.safe_dump(_public(recipe), sort_keys=False, allow_unicode=True), "yaml"),
        ]
        return "\n\n".join(parts) + "\n"

    def _loading(self) -> list[str]:
        settings, scores = self.recipe.model, self.recipe.algorithm == "reward_model"
        task = "SequenceClassification" if scores else "CausalLM"
        task = "ImageTextToText" if settings.images else task
        kind = f"AutoModelFor{task}"
        reader = "AutoProcessor" if settings.images else "AutoTokenizer"
        trust = ", trust_remote_code=True" * settings.trust_remote_code
        names, imports = [kind, reader], []
        loads = [f"model = {kind}.from_pretrained(folder{trust})"]
        if self.adapter:
            imports = ["from peft import PeftConfig, PeftModel"]
            options = trust + ", num_labels=1" * scores
            loads = ["base = PeftConfig.from_pretrained(folder).base_model_name_or_path"]
            if self.quantize:
                names.append("BitsAndBytesConfig")
                loads += ['nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")']
                options += ", quantization_config=nf4"
            loads += [f"model = {kind}.from_pretrained(base{options})"]
            if not scores:
                names.append("GenerationConfig")
                loads += ["model.generation_config = GenerationConfig.from_pretrained(folder)"]
            loads += ["model = PeftModel.from_pretrained(model, folder)"]
        return [
            *imports,
            f"from transformers import {', '.join(names)}",
            "",
            f"folder = {json.dumps(self.name, ensure_ascii=False)}",
            f"tokenizer = {reader}.from_pretrained(folder{trust})",
            *loads,
        ]

    def _calling(self) -> list[str]:
        recipe, scores = self.recipe, self.recipe.algorithm == "reward_model"
        content = '[{"type": "text", "text": question}]' if recipe.model.images else "question"
        turns = f'{{"role": "user", "content": {content}}}'
        turns += ', {"role": "assistant", "content": "Hi"}' * scores
        lines = ['question = "Hello"']
        if recipe.offline and not recipe.data.chat:
            text = 'question + " Hi" + tokenizer.eos_token' if scores else "question"
            lines += [f'inputs = tokenizer({text}, return_tensors="pt").to(model.device)']
        else:
            lines += [
                f"messages = [{turns}]",
                "inputs = tokenizer.apply_chat_template(",
                f"    messages, add_generation_prompt={not scores}, tokenize=True, "
                'return_dict=True, return_tensors="pt"',
                ").to(model.device)",
            ]
        if scores:
            return [*lines, "print(model(**inputs).logits.item())"]
        return [
            *lines,
            'reply = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]',
            "ends = model.generation_config.eos_token_id",
            "print(tokenizer.decode([token for token in reply.tolist() if token not in ends]))",
        ]

    def _prompt(self) -> list[str]:
        defaults, parts = self.defaults, []
        if defaults.system:
            parts += ["The chat template adds this system message, unless you give your own:"]
            parts += [_fenced(defaults.system, "text")]
        if defaults.suffix:
            parts += ["The chat template appends this to the last user message:"]
            parts += [_fenced(defaults.suffix, "text")]
        if defaults.variables:
            parts += [f"The template's variables default to `{json.dumps(defaults.variables)}`."]
        parts += [f"Add yourself {each}. It is in the recipe below." for each in defaults.left_out]
        return parts or ["The run added nothing to the prompts of its data."]

    def _evaluation(self) -> list[str]:
        own = [each for each in self.evaluations if each.version == self.version][-1:]
        if not own:
            return ["The run did not evaluate this version."]
        first = [e for e in self.evaluations if (e.version, e.setup) == (0, own[0].setup)][-1:]
        first = first if self.version else []
        shown = first + own
        rows = [
            ["Metric", *["Before training"] * len(first), "This model"],
            ["---"] * (len(shown) + 1),
            *([name, *(str(e.metrics.get(name, "")) for e in shown)] for name in own[0].metrics),
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return [f"The run measured {own[0].headline()}, with 95% intervals.", table]


def _public(recipe: Recipe) -> dict[str, Any]:
    bare: dict[str, Any] = {"algorithm": recipe.algorithm, "run": {"name": recipe.run.name}}
    bare |= {"model": {"path": "?"}} | ({"teacher": {"path": "?"}} if recipe.teacher else {})
    defaults = flatten(Recipe.model_validate(bare))
    shown: dict[str, Any] = {"algorithm": recipe.algorithm}
    for key, value in flatten(recipe.as_stated).items():
        per_host = any(KEYS[each].per_host for each in (key, *blocks_around(key)))
        unset = key not in defaults and value in (None, [], {})
        if per_host or unset or _PRIVATE.fullmatch(key) or value == defaults.get(key, ...):
            continue
        shown[key] = _without_folders(value, key.rpartition(".")[2])
    return nested(shown)


def _without_folders(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _without_folders(v, k) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    is_path = isinstance(value, str) and key not in _PROSE and os.path.isabs(value)
    return os.path.basename(value.rstrip("/")) if is_path else value


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"
