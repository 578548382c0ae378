"""Under plain transformers, an export prompts, replies and stops as its run did."""

import shutil
from importlib.resources import files

import pytest
import yaml
from transformers import AutoTokenizer, pipeline

from rollstream.data.prompts import prompt_in
from rollstream.engines import Sampling
from rollstream.producers.policy.loading import open_policy
from rollstream.runs.export.model_card import ModelCard
from rollstream.runs.export.prompt_defaults import PromptDefaults, template_with
from rollstream.schemas.records import Evaluation
from rollstream.text.chat import Chat
from tests.support.exports import checked, edit, export, policy, run_card
from tests.support.records import recipe
from tests.support.tiny import TEMPLATE, write_tiny_model

pytestmark = pytest.mark.integration

DATA = {"system": "be brief", "suffix": " ok?"}


async def greedy_reply(own, question):
    async with open_policy(own) as opened:
        prompt = opened.chat.prompt_tokens(prompt_in({"prompt": question}, own.data))
        reply = await opened.engine.generate(prompt, Sampling(12, top_k=1))
    return prompt.tolist(), [token for each in reply.segments for token in each.tokens.tolist()]


@pytest.mark.parametrize("adapter", [False, True])
async def test_the_cards_snippet_gives_the_runs_reply(tmp_path, monkeypatch, adapter):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=False)
    own = checked(base, tmp_path, data=DATA, lora={"rank": 2} if adapter else None)
    _, endless = await greedy_reply(own, "Hello")
    end = next(token for token in endless if token != endless[0])
    edit(base / "config.json", eos_token_id=end)  # which generation_config.json does not know
    inherited = {"temperature": 0.6, "repetition_penalty": 9.0, "suppress_tokens": endless[:1]}
    edit(base / "generation_config.json", min_new_tokens=20, length_penalty=2.0, **inherited)
    prompt, reply = await greedy_reply(own, "Hello")
    assert reply[-1] == end

    folder = export(own, policy(own), tmp_path / "out", adapter=adapter)
    ran = run_card(folder)
    assert (ran["inputs"]["input_ids"][0].tolist(), ran["reply"].tolist()) == (prompt, reply)
    if not adapter:
        ask = pipeline("text-generation", str(folder))
        (answer,) = ask([{"role": "user", "content": "Hello"}], return_tensors=True)
        assert answer["generated_token_ids"] == prompt + reply

    again = checked(folder, tmp_path, data=DATA, lora={} if adapter else None)
    assert await greedy_reply(again, "Hello") == (prompt, reply)
    twice = export(again, policy(again), tmp_path / "twice", adapter=adapter)
    assert len({(each / "chat_template.jinja").read_text() for each in (folder, twice)}) == 1


def with_defaults(model, tmp_path, template, **data):
    (file := tmp_path / "own.jinja").write_text(template)
    variables = {"enable_thinking": False}
    settings = {"path": str(model), "chat_template": str(file), "chat_template_kwargs": variables}
    own, tokenizer = recipe(model=settings, data=data), AutoTokenizer.from_pretrained(model)
    chat, tokenizer.chat_template = Chat(model, own.model), template
    tokenizer.chat_template, is_same = template_with(PromptDefaults.of(own), tokenizer, chat)
    assert is_same

    def render(messages, **variables):
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **variables
        )

    return own, chat, render


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "gptoss", "gemma3"])
def test_real_templates_take_the_defaults_and_a_callers_own_win(tiny_model, tmp_path, family):
    template = (files("trl") / f"chat_templates/{family}.jinja").read_text()
    system = 'Say "{{ yes }}" or {% no %}\\n, VALUE, é 🙂\n\ttoo'
    own, chat, render = with_defaults(tiny_model, tmp_path, template, system=system, suffix="\nGo.")
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    for messages in (turns[:1], turns, [{"role": "system", "content": "mine"}, *turns]):
        assert render(messages) == chat.render(prompt_in({"prompt": messages}, own.data))
    if family == "qwen3":
        assert render(turns).startswith(render(turns, enable_thinking=True) + "<think>")


def test_what_differs_between_sets_is_left_out():
    mix = {"a": {"path": "a", "system": "one"}, "b": {"path": "b"}}
    defaults = PromptDefaults.of(recipe(algorithm="sft", data={"mix": mix} | DATA))
    assert (defaults.system, defaults.suffix) == ("", DATA["suffix"])
    assert "data.system" in defaults.left_out[0]


def test_the_card_has_the_evaluation_and_no_secret_or_folder():
    own = recipe(
        model={"path": "/home/me/base"},
        data={"train": "/home/me/rows.jsonl", "system": "```be brief"},
        agent={"command": "ask --key secret"},
        judge={"url": "http://secret.example/v1", "model": "big", "rubric": "kind"},
        reward={"function": "/home/me/reward.py:score"},
        kafka={"bootstrap": "secret.example:9092"},
        train={"lr": 0.5},
    )
    evaluations = [
        Evaluation(
            version=v, rows=8, setup=setup, metrics={"reward": {"mean": m, "low": m, "high": m}}
        )
        for v, setup, m in ((0, "a", 0.125), (0, "b", 0.25), (3, "a", 0.875), (4, "a", 0.375))
    ]
    defaults = PromptDefaults.of(own)
    card = ModelCard(own, "out", own.model.path, 3, defaults, evaluations, False, False).text()
    assert not [word for word in ("secret", "/home", "0.25", "0.375") if word in card]
    assert card.index("0.125") < card.index("0.875")
    assert "````text\n```be brief\n````" in card
    shown = yaml.safe_load(card.partition("`yaml\n")[2].rstrip("`\n"))
    assert (shown["train"], shown["reward"]) == ({"lr": 0.5}, {"function": "reward.py:score"})


@pytest.mark.parametrize("adapter", [False, True])
def test_the_snippet_of_a_reward_model_scores(tiny_model, tmp_path, adapter):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    own = checked(tiny_model, tmp_path, rows, algorithm="reward_model", lora={"rank": 2})
    (model := policy(own)).score.weight.data.normal_()
    ran = run_card(export(own, model, tmp_path / "out", adapter=adapter))
    wanted = model(**ran["inputs"]).logits.item()
    assert ran["model"](**ran["inputs"]).logits.item() == pytest.approx(wanted, abs=1e-4)


def test_a_base_model_is_exported_with_the_template_that_it_trained_on(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    own = checked(base, tmp_path, data=DATA)
    prompt = Chat(base, own.model).prompt_tokens(prompt_in({"prompt": "Hello"}, own.data))
    ran = run_card(export(own, policy(own), tmp_path / "out"))
    assert ran["inputs"]["input_ids"][0].tolist() == prompt.tolist()


@pytest.mark.parametrize("system", ["{{ raise_exception('no system role') }}", ""])
def test_a_template_without_a_system_role_still_gets_the_message(tiny_model, tmp_path, system):
    turn = "<{{ m.role }}>{{ m.content }}<end>"
    template = TEMPLATE.replace(
        turn, f"{{% if m.role == 'system' %}}{system}{{% else %}}{turn}{{% endif %}}"
    )
    _, _, render = with_defaults(tiny_model, tmp_path, template, **DATA)
    assert render([{"role": "user", "content": "a"}]) == "<user>be brief\n\na ok?<end><assistant>"
