"""What `check` passes trains and exports: own code, quantised weights, adapters, new tokens."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from rollstream.engines.sglang.lora import server_flags
from rollstream.log.control import portable
from rollstream.model.loading import load_model, named_weights
from rollstream.model.skeleton import open_model
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.schemas.errors import InputError
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import fetch_model
from tests.support.exports import (
    TOKENS,
    assert_same,
    checked,
    edit,
    export,
    policy,
    run_card,
    train,
)
from tests.support.mock_hub import MockHub
from tests.support.tiny import TEMPLATE, VOCAB_SIZE, write_tiny_model

pytestmark = pytest.mark.integration

load = AutoModelForCausalLM.from_pretrained
LORA = {"rank": 2}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def base(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model, tmp_path / "base")


def test_own_code_runs_only_when_trusted_and_from_the_models_folder(base, tmp_path):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    trust = {"trust_remote_code": True}
    for model_type in ("llama", "own"):  # as a Llama it would load, as another model
        edit(base / "config.json", model_type=model_type, auto_map=classes)
        with pytest.raises(InputError, match=r"own code.*model\.trust_remote_code=true"):
            checked(base, tmp_path)
    with pytest.raises(InputError, match=r"lacks own\.py"):
        checked(base, tmp_path, model=trust)
    (base / "own.py").write_text(OWN_CODE)
    own = checked(base, tmp_path, model=trust)
    assert "trust_remote_code" not in portable(own)["model"]
    model = train(policy(own))
    exported = run_card(export(own, model, tmp_path / "out"))["model"]
    assert type(exported).__name__ == "OwnForCausalLM"
    assert_same(exported, model)
    edit(base / "config.json", auto_map={"AutoConfig": "some/other--own.OwnConfig"})
    with pytest.raises(InputError, match="another repository"):
        checked(base, tmp_path, model=trust)


def test_code_that_transformers_has_taken_in_needs_no_trust(base, tmp_path):
    classes = {"AutoModelForCausalLM": "old.LlamaForCausalLM", "AutoTokenizer": "some/tokenizer"}
    edit(base / "config.json", auto_map=classes | {"AutoModelForMultipleChoice": "old.Chooser"})
    assert type(policy(checked(base, tmp_path))).__module__.startswith("transformers.models")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes in 8 bits"),
        ({"quantization_config": {"load_in_4bit": True}}, "train adapters over it"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "t5"}, "T5Config"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "an encoder"),
    ],
)
def test_what_would_not_train_is_refused_with_its_cause(base, tmp_path, config, words):
    edit(base / "config.json", **config)
    with pytest.raises(InputError, match=words):
        checked(base, tmp_path)


@pytest.mark.parametrize("quantize", [False, True])
def test_a_4_bit_checkpoint_trains_adapters_and_exports(base, tiny_model, tmp_path, quantize):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    stored = load(tiny_model, quantization_config=config, device_map="cpu", dtype="bfloat16")
    stored.save_pretrained(base)
    own = checked(base, tmp_path, lora=LORA | {"quantize": quantize})
    model = train(policy(own))
    assert_same(load(export(own, model, tmp_path / "out")), model)


def test_an_fp8_checkpoint_is_widened_trained_and_exported(base, tiny_model, tmp_path):
    tensors, plain = load_file(base / "model.safetensors"), load(tiny_model)
    for name in [each for each in tensors if each.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 32 for n in tensors[name].shape], 0.25)
        plain.get_parameter(name).data = tensors[name].float() / 4
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    config = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
    edit(base / "config.json", quantization_config=config)
    model = policy(own := checked(base, tmp_path))
    assert_same(model, plain)
    assert_same(train(model), load(export(own, model, tmp_path / "out")))


def test_an_mxfp4_checkpoint_is_widened_trained_and_exported(base, tmp_path):
    from transformers import GptOssConfig, GptOssForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    GptOssForCausalLM(GptOssConfig(vocab_size=VOCAB_SIZE, **sizes, **heads)).save_pretrained(base)
    tensors = load_file(base / "model.safetensors")
    for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
        shape = (4, tensors.pop(name).shape[2], 1)
        tensors[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # ones
        tensors[f"{name}_scales"] = torch.full(shape, 127 - 5, dtype=torch.uint8)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    edit(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    model = policy(own := checked(base, tmp_path))
    assert model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [2**-5]
    assert_same(train(model), load(export(own, model, tmp_path / "out")))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.0\..*(q|up)_proj", "use_rslora": True, "lora_dropout": 0.5},
        {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "rank_pattern": {"v_proj": 5}},
        {"modules_to_save": ["embed_tokens", "norm"], "ensure_weight_tying": True},
        {"trainable_token_indices": [20, 3]},
    ],
)
def test_pefts_adapter_goes_on_training(base, tmp_path, options):
    theirs = train(get_peft_model(load(base), LoraConfig(r=3, task_type="CAUSAL_LM", **options)))
    theirs.eval().save_pretrained(adapter := tmp_path / "adapter")
    model = policy(own := checked(adapter, tmp_path, lora={}))
    assert own.lora.rank == 3
    assert_same(model, theirs)
    assert_same(load_model(fetch_model(str(adapter)), model.device, model.dtype), theirs)
    whole = policy(checked(adapter, tmp_path))
    assert_same(whole, theirs)
    assert named_weights(whole).keys() == named_weights(load(base)).keys()

    assert not torch.allclose(train(model)(TOKENS).logits, theirs(TOKENS).logits, atol=1e-2)
    ours = export(own, model, tmp_path / "ours", adapter=True)
    assert_same(PeftModel.from_pretrained(load(base), ours), model)
    assert_same(policy(checked(ours, tmp_path, lora={})), model)
    assert_same(load(export(own, model, tmp_path / "merged")), model)


def test_an_adapter_that_cannot_go_on_is_refused(base, tmp_path):
    get_peft_model(load(base), LoraConfig(r=3)).save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(InputError, match=r"lora\.rank is 2, but the adapter .* has 3"):
        checked(adapter, tmp_path, lora=LORA)
    for changes, words in [
        ({"r": 4}, r"as \[3, 64\], and its base model as \[4, 64\]"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "needs its base model"),
        ({"peft_type": "IA3"}, "IA3, not LoRA"),
    ]:
        edit(adapter / "adapter_config.json", **changes)
        with pytest.raises(InputError, match=words):
            checked(adapter, tmp_path, lora={})


def test_the_hub_gives_an_adapter_with_its_base_and_that_models_code(base, tmp_path):
    get_peft_model(load(base), LoraConfig(r=3)).save_pretrained(adapter := tmp_path / "adapter")
    edit(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    edit(base / "config.json", auto_map={"AutoConfig": "own.OwnConfig"})
    (base / "own.py").write_text(OWN_CODE)
    repos = {
        f"org/{d.name}": {f.name: f.read_bytes() for f in d.iterdir()} for d in (base, adapter)
    }
    names = "[str(f.relative_to(m)) for m in [fetch_model('org/adapter')] for f in m.glob('*/*')]"
    own = "sorted(f.name for f in fetch_model('org/adapter').iterdir())"
    setup = "from rollstream.text.model_files import fetch_model"
    with MockHub(repos, tmp_path / "home") as hub:
        of_adapter, of_base = hub.run(setup, names, own)
        asked = len(hub.requests)
        assert (hub.run(setup, own), len(hub.requests)) == ([of_base], asked)
    assert "adapter_model.safetensors" in of_adapter and "adapter_config.json" in of_adapter
    assert "own.py" in of_base and "model.safetensors" in of_base


def with_tokens(folder, tokens, *, mean=True, **special):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load(folder)
    tokenizer.add_tokens(tokens)
    tokenizer.add_special_tokens(special)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_added_tokens(base, tmp_path, tied):
    write_tiny_model(base, tie_word_embeddings=tied)
    tokenizer = with_tokens(base, ["<yes>", "<no>"], mean=tied)
    rows = [{"prompt": "aa?", "completion": "<yes>"}, {"prompt": "zz?", "completion": "<no>"}]
    assert not checked(base, tmp_path, lora=LORA).lora.embeddings
    own = checked(base, tmp_path, rows, lora=LORA)
    texts = [f"<user>{row['prompt']}<end><assistant>{row['completion']}" for row in rows]
    tokens = tokenizer(texts, return_tensors="pt").input_ids
    model = train(policy(own), tokens, tokens.where(tokens >= VOCAB_SIZE, -100), steps=15)
    assert model(tokens).logits[:, -2].softmax(-1).gather(1, tokens[:, -1:]).min() > 0.9

    adapter = export(own, model, tmp_path / "adapter", adapter=True)
    merged = export(own, model, tmp_path / "merged")
    for exported in (run_card(adapter)["model"], load(adapter), load(merged)):
        assert_same(exported, model, tokens)
    shared, _ = open_model(base, torch.float32, "tokens", own)
    assert named_weights(shared).keys() == named_weights(model).keys()
    with pytest.raises(InputError, match=r"SGLang loads no adapter .* lora\.embeddings"):
        server_flags(own, base, torch.bfloat16, on_cpu=False)


def test_an_untrained_end_of_turn_is_learned_unless_the_run_began_without(base, tmp_path):
    with_tokens(base, [], eos_token="<eot>")
    (base / "chat_template.jinja").write_text(TEMPLATE.replace("<end>", "<eot>"))
    own = checked(base, tmp_path, lora=LORA)
    assert own.lora.embeddings
    earlier = own.model_copy(update={"lora": own.lora.model_copy(update={"embeddings": None})})
    own.run.folder.mkdir(exist_ok=True)
    RunFolder(own.run.folder).save_recipe(earlier)
    assert complete_lora(earlier).lora == earlier.lora
    assert complete_lora(earlier, fresh=True).lora.embeddings
