"""What is kept of a crash, and that no secret is."""

import traceback
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollstream.log.login import write_client_file
from rollstream.processes.exits import last_traceback
from rollstream.producers.gateway.keys import admin_key, new_key
from rollstream.runs.status import crash_lines
from rollstream.runtime.redaction import MARK, storable, without_secrets
from rollstream.runtime.state_writer import crash_record
from rollstream.schemas.base import MAX_DETAIL_CHARS
from tests.support.records import recipe

SECRET = "c0rrect/h'orse\\battery"


@pytest.fixture
def run(tmp_path):
    forward = {"url": "http://127.0.0.1:9/v1", "key_env": "PROVIDER"}
    own = {"name": "r", "dir": tmp_path, "pass_env": ["PASSED"]}
    return recipe(run=own, gateway={"forward": forward})


def trace_of(error):
    try:
        raise error
    except Exception:
        return traceback.format_exc().splitlines()


def test_a_trace_is_the_last_traceback_without_what_else_was_printed():
    first, last = trace_of(KeyError("first")), trace_of(ValueError("two\nlines"))
    assert last_traceback([*first, "a user's reply", *last]) == "\n".join(last)
    assert last_traceback(last[1:]) == "\n".join(last[1:])
    assert last_traceback([*first, *["a user's reply"] * 30]) == ""
    assert last_traceback(["a user's reply"]) == last_traceback([]) == ""


@pytest.mark.parametrize(
    "name", ["ROLLSTREAM_KAFKA_PASSWORD", "FSSPEC_S3", "PROVIDER", "PASSED", "OPENAI_API_KEY"]
)
def test_a_credential_in_the_environment_is_replaced_however_it_is_quoted(run, monkeypatch, name):
    monkeypatch.setenv(name, SECRET + "\n")
    text = f"{SECRET} {[SECRET]} {quote(SECRET, safe='')}"
    assert without_secrets(text, run) == f'{MARK} ["{MARK}"] {MARK}'


def test_the_keys_in_the_runs_folder_are_replaced(run, tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLSTREAM_ADMIN_KEY", raising=False)
    write_client_file(tmp_path / "client.properties", "127.0.0.1:9", "the-brokers")
    (tmp_path / "sglang.key").write_text("the-servers\n")
    text = f"the-brokers the-servers {admin_key(run)}"
    assert without_secrets(text, run) == f"{MARK} {MARK} {MARK}"


@pytest.mark.parametrize(
    "shape",
    [
        "Authorization: Bearer {}",
        "https://me:{}@host/x",
        "http://127.0.0.1:8500/?token={}",
        "https://bucket/x?X-Amz-Signature={}&next=1",
        "Client(api_key='{}', n=1)",
        '{{"password": "{}"}}',
    ],
)
def test_an_unknown_secret_is_found_by_its_shape(run, shape):
    assert without_secrets(shape.format("0123456789abcdef0123"), run) == shape.format(MARK)


def test_an_agents_key_goes_and_ordinary_words_stay(run, tmp_path, monkeypatch):
    assert without_secrets(f"no such key: {new_key()}", run) == f"no such key: {MARK}"
    monkeypatch.setenv("ROLLSTREAM_KAFKA_PROPERTIES", str(tmp_path))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    text = f"disabled: token=5 in {tmp_path} at http://127.0.0.1:8400/v1, Basic arithmetic"
    assert without_secrets(text, run) == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 3000), st.integers(1960, 2040), st.sampled_from([" ", "\n"]))
def test_a_cut_leaves_the_end_and_no_part_of_a_secret(monkeypatch, before, after, gap):
    monkeypatch.setenv("HF_TOKEN", "Z" * 40)
    text = gap.join(["a" * before, "Z" * 40, "b" * after, "KeyError: 1"])
    crash = crash_record(recipe(), "trainer", text, text)
    assert "Z" not in crash.cause + crash.trace
    assert crash.trace.endswith("KeyError: 1") and len(crash.trace) <= MAX_DETAIL_CHARS


@pytest.mark.parametrize("said", ["ann's pin", "ann (see her pin)", "one\n  ann's pin"])
def test_an_online_runs_crash_keeps_its_place_and_kind_but_no_conversation(run, said):
    lines = trace_of(ValueError(said))
    cause = f"the gateway process exited with 1: {lines[-1]} (see /logs/gateway-0.log)"
    crash = crash_record(run, "gateway", cause, "\n".join(lines))
    notice = storable(f"{cause}; restarting it in 3 s", run)
    assert "pin" not in crash.cause + crash.trace + notice
    assert crash.trace.endswith("in trace_of") and notice.endswith("log); restarting it in 3 s")
    kind = "" if "\n" in said else ": ValueError"
    assert crash.cause == f"the gateway process exited with 1{kind} (see /logs/gateway-0.log)"
    assert "pin" in crash_record(recipe(), "trainer", cause, "\n".join(lines)).trace


def test_status_shows_each_crash_and_a_repeated_traceback_once():
    crashes = [{"time": 0, "cause": f"cause {n}", "trace": "a\nb"} for n in range(2)]
    lines = crash_lines({"crash_count": 25, "crashes": crashes})
    assert lines[0] == "25 crashes, of which the last 2:"
    assert [line.rpartition("  ")[2] for line in lines[1:]] == ["cause 0", "cause 1", "a", "b"]
    assert crash_lines({"crash_count": 0, "crashes": []}) == []
