"""A recipe in the making, and the report on what became of every key of the config."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from rollstream.config.areal.config import ArealConfig, KeyPath
from rollstream.config.areal.defaults import DEFAULTS
from rollstream.config.writing import nested
from rollstream.schemas.errors import nearest
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS
from rollstream.schemas.recipe.presets import preset_of
from rollstream.schemas.recipe.run import AGENT_REPLY_TOKENS
from rollstream.terminal import printable

_MODEL = r"(?:actor|ref|critic|teacher(?:\.train)?)"
_DEPLOYMENT = re.compile(
    r"(cluster|scheduler|launcher|sglang|vllm|stats_logger|perf_tracer|memory_profiler"
    r"|allocation_mode|enable_offload|post_exit_hook|teacher\.(?:rollout|engine_type)"
    r"|[\w.]+\.(?:experiment_name|trial_name|fileroot|backend|_version|scheduling_\w+"
    r"|(?:setup|request|workers_ready)_timeout|log_level)"
    rf"|{_MODEL}\.(?:fsdp|megatron|archon|mb_spec|attn_impl|use_kernels|offload|pad_to_maximum"
    r"|weight_update_\w+|enable_delta_weight_update|enable_tree_training|logprobs_chunk_size"
    r"|(?:grad_reduce|optimizer)_dtype|log_agent_stats\w*|admin_api_key"
    r"|optimizer\.(?:\w*loss_scale\w*|hysteresis))"
    r"|rollout\.(?:max_concurrent_rollouts|queue_size|enable_rollout_tracing|dump_to_file"
    r"|check_trajectory_format|request_retries|pause_grace_period|tokenizer_path|use_lora|lora_name"
    r"|routing_strategy|poll_interval|admin_api_key|agent\.subproc_max_workers)"
    r"|\w*gconfig\.lora_name|valid_dataset\.(?:batch_size|shuffle|drop_last|type)"
    r"|\w+_dataset\.(?:pin_memory|num_workers|num_dataset_workers))(?:\.|$)"
)
_OFF = ("false", "0", "0.0")
# A pattern of keys, the values that mean what Rollstream does anyway, and the reason otherwise.
_UNSUPPORTED = [
    (rf"{_MODEL}\.init_from_scratch", _OFF, "training starts from a model's saved weights"),
    (rf"{_MODEL}\.disable_dropout", ("true",), "dropout is always off"),
    (rf"{_MODEL}\.is_critic", ("true", "false"), "must be true or false"),
    (r"actor\.optimizer\.type", ("adam",), "the optimiser is always AdamW"),
    (r"actor\.peft_type", ("lora",), "LoRA is the only kind of adapter"),
    (r"actor\.behave?_imp_weight_\w+", (), "AReaL no longer reads it: see rejection_sampling"),
    (r"\w*gconfig\.max_tokens", (), "only max_new_tokens and the model's context limit a reply"),
    (r"\w*gconfig\.greedy", _OFF, "training samples at a temperature above 0"),
    (r"\w*gconfig\.(min_new_tokens|ignore_eos)", _OFF, "a reply ends at its end token"),
    (r"\w*gconfig\.(stop|stop_token_ids)", (), "only an agent's own requests can set stops"),
    (r"\w*gconfig\.(frequency_penalty|use_beam_search)", _OFF, "the sampler does not have it"),
    (r"\w*gconfig\.seed", (), "run.seed seeds the sampling too"),
    (r"\w*gconfig\.skip_special_tokens", _OFF, "a reply keeps all but its end token"),
    (r"\w*gconfig\.drop_incomplete_group", (), "no setting decides that"),
    (r"eval_gconfig\..*", (), "evaluation has only its own samples and temperature"),
    (
        r"dynamic_bs",
        _OFF,
        "batches keep their size; advantage.drop_no_signal=true is DAPO's filter",
    ),
    (r"train_dataset\.shuffle", ("true",), "rows are always shuffled, by run.seed"),
    (r"train_dataset\.drop_last", (), "batches run on across the end of an epoch"),
    (r"\w+_dataset\.dataset_kwargs.*", (), "they are for AReaL's loader: see the data block"),
    (r"total_train_n_seqs", (), "set train.steps or train.epochs"),
    (r"evaluator\.eval_before_train", _OFF, "eval.every alone says when to evaluate"),
    (r"saver\..*", (), "rollstream export writes a model; see train.keep_every"),
    (r"recover\..*", (), "a run can always resume; train.checkpoint_every counts steps"),
    (r"rollout\.agent\.admin_api_key", (), "secrets are not copied: set ROLLSTREAM_ADMIN_KEY"),
    (r"rollout\.agent\.\w+_parser", (), "model.tool_parser and reasoning_parser are detected"),
    (r"rollout\.agent\.session_timeout_seconds", (), "with an agent, set gateway.session_timeout"),
    (r"rollout\.agent\..*", (), "the gateway joins an agent's turns itself, from their tokens"),
    (rf"(?!actor){_MODEL}\..*", (), "this model takes the policy's settings"),
]
_CARRIED, _IDLE, _DEPLOYED = "carried over", "without effect", "for deployment"
_WIDTH = 98
_BLOCKS = {name.partition(".")[0] for name in DEFAULTS if "." in name}


class RecipeDraft:
    def __init__(self, config: ArealConfig) -> None:
        self.config = config
        self.settings: dict[str, Any] = {}
        """By our dotted keys. A block that is switched on is an empty dict."""
        self.lost: dict[str, str] = {}
        """Why a key or block of AReaL's was not carried over as it is."""
        self.idle: set[str] = set()
        """Keys and blocks that have no effect in AReaL either, given the others."""
        self.to_do: list[str] = []
        self.notes: list[str] = []
        self.stand_ins: dict[str, Any] = {}
        """For what the user must add, so that the rest can be validated."""
        self._origins: dict[str, str] = {}

    def carry(self, ours: str, theirs: str) -> Any:
        self._origins[ours] = theirs
        self.settings[ours] = self.config[theirs]
        return self.settings[ours]

    def carry_all(self, ours: str, theirs: str, names: str) -> None:
        """Carries over keys that have the same name in both blocks."""
        for name in names.split():
            self.carry(f"{ours}.{name}", f"{theirs}.{name}")

    def carry_model(self, ours: str, theirs: str) -> None:
        """Carries over another model's path, unless it is the policy's."""
        if self.config[theirs] not in ("", self.settings["model.path"]):
            self.carry(ours, theirs)

    def derive(self, ours: str, theirs: str, value: object) -> None:
        self._origins[ours], self.settings[ours] = theirs, value

    def validate(self) -> None:
        try:
            Recipe.model_validate(nested(self.settings | self.stand_ins))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            ours = ".".join(part for part in error["loc"] if isinstance(part, str))
            rule = error["msg"].removeprefix("Value error, ")
            where = f"{self._origins[ours]} (our {ours})" if ours in self._origins else ours
            # A rule about several keys names them by their last word.
            words = re.findall(r"\w+", rule)
            named = {key for key in self._origins if key.rpartition(".")[2] in words}
            theirs = ", ".join(sorted(self._origins[key] for key in named - {ours}))
            hint = f" (see {theirs})" if theirs else ""
            problem = f"no recipe matches: {where}{where and ': '}{rule}{hint}"
            raise self.config.error(problem) from None

    def tree(self) -> dict[str, Any]:
        """The recipe's blocks in the manual's order, without what its defaults say already."""
        preset = preset_of(self.settings["algorithm"])
        if any(key.startswith(("agent", "gateway")) for key in self.settings | self.stand_ins):
            preset = preset | {"rollout.max_new_tokens": AGENT_REPLY_TOKENS}

        def is_default(key: str) -> bool:
            value, default = self.settings[key], preset.get(key, KEYS[key].default)
            if value == {}:
                return default is not None
            # The default of `steps` depends on `epochs`.
            same = value == (list(default) if isinstance(default, tuple) else default)
            return same and key not in ("algorithm", "train.steps")

        kept = (key for key in KEYS if key in self.settings and not is_default(key))
        return nested({key: self.settings[key] for key in kept})


def report_on(draft: RecipeDraft) -> Iterator[str]:
    by_fate: dict[str, list[KeyPath]] = {}
    for key in draft.config.keys:
        by_fate.setdefault(_fate(draft, key), []).append(key)
    carried, idle, deployed = (by_fate.pop(fate, []) for fate in (_CARRIED, _IDLE, _DEPLOYED))
    yield (
        f"Of {len(draft.config.keys)} keys: {len(carried)} carried over, "
        f"{sum(map(len, by_fate.values()))} not, {len(idle)} without effect, "
        f"{len(deployed)} for deployment."
    )
    counts = Counter(key[0] for key in deployed)
    blocks = ", ".join(f"{block} ({count})" for block, count in counts.items())
    sections = {
        "Not carried over": [f"{_listed(keys)}: {reason}" for reason, keys in by_fate.items()],
        "Without effect, or what Rollstream does anyway": [_listed(idle)],
        "Deployment (see train.ranks, rollout.engine, gpus and scheduler)": [blocks],
        "Different here": draft.notes,
        "You must add or check": draft.to_do,
    }
    for title, items in sections.items():
        if any(items):
            yield f"{title}:"
        for item in items:
            indents: dict[str, Any] = {"initial_indent": "  - ", "subsequent_indent": "    "}
            yield from textwrap.wrap(printable(item), _WIDTH, break_on_hyphens=False, **indents)


def _listed(keys: list[KeyPath]) -> str:
    return ", ".join(map(".".join, keys))


def _fate(draft: RecipeDraft, key: KeyPath) -> str:
    """`_CARRIED`, `_IDLE`, `_DEPLOYED`, or else why the key is lost."""
    config, around = draft.config, [".".join(key[:length]) for length in range(len(key), 0, -1)]
    if _DEPLOYMENT.match(".".join(key)) and key not in config.taken:
        return _DEPLOYED
    if reason := next(filter(None, map(draft.lost.get, around)), None):
        return _IDLE if config.raw(key) is None else reason
    if draft.idle.intersection(around):
        return _IDLE
    return _CARRIED if key in config.taken else _why_lost(config, key) or _IDLE


def _why_lost(config: ArealConfig, key: KeyPath) -> str | None:
    name, value = ".".join(key), config.raw(key)
    original = {"ref": "actor", "critic": "actor", "teacher": "actor", "eval_gconfig": "gconfig"}
    if key[0] in original and value == config.raw((original[key[0]], *key[1:])):
        return None
    for pattern, same, reason in _UNSUPPORTED:
        if re.fullmatch(pattern, name):
            return None if value in (None, [], {}) or str(value).lower() in same else reason
    if name in DEFAULTS:
        return "this kind of training does not use it"
    if value in (None, {}) and name in {*_BLOCKS, "actor.mb_spec", "rollout.agent"}:
        return None
    if key[0] not in _BLOCKS:
        return "not a setting of AReaL's trainer, so probably one for your own script"
    block = ".".join(key[:-1])
    siblings = [each.rpartition(".")[2] for each in DEFAULTS if each.rpartition(".")[0] == block]
    meant = nearest(key[-1], siblings)
    return "Rollstream has no such setting" + (f" (is it {meant}?)" if meant else "")
