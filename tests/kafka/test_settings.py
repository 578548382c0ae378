"""What is refused before any connection: variables, PEM files and token functions."""

import asyncio
from pathlib import Path

import pytest

from rollstream.config.loading import load_recipe
from rollstream.log.cluster import Cluster
from rollstream.log.control import portable
from rollstream.log.security import KEY_PASSWORD, PASSWORD, NoToken, OAuthTokens, Security
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.services import KafkaSettings
from tests.support.certificates import Authority


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = Authority(tmp_path, "ca")
    authority.issue("me")
    authority.issue("locked", password="right")
    Path("cut.pem").write_text(Path("ca.pem").read_text()[:200])
    Path("empty.pem").touch()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"SASL": "PLAIN"}, "needs kafka.username"),
        ({"SASL": "PLAIN", "USERNAME": "me"}, f"needs a password in the variable {PASSWORD}"),
        ({"SASL": "OAUTHBEARER"}, "needs kafka.token_function"),
        ({"SASL": "OAUTHBEARER", "TOKEN_FUNCTION": "no.py:f"}, "no.py does not exist"),
        ({"SASL": "GSSAPI"}, "ROLLSTREAM_KAFKA_SASL must be 'PLAIN', "),
        ({"TLS": "maybe"}, "ROLLSTREAM_KAFKA_TLS must be a valid boolean"),
        ({"CA_FILE": "no.pem"}, "CA_FILE. names no.pem, which is not a file"),
        ({"CA_FILE": "cut.pem"}, "CA_FILE. cut.pem is not a certificate"),
        ({"CA_FILE": "empty.pem"}, "CA_FILE. empty.pem is not a certificate"),
        ({"CERT_FILE": "me.key", "KEY_FILE": "me.pem"}, "CERT_FILE. me.key is not a certificate"),
        ({"CERT_FILE": "me.pem"}, "me.pem holds no private key"),
        ({"KEY_FILE": "me.key"}, "needs kafka.cert_file"),
        ({"KEY_FILE": "-----BEGIN PRIVATE KEY-----\nabc"}, "the path of a file, not its content$"),
        ({"CERT_FILE": "ca.pem", "KEY_FILE": "me.key"}, "me.key is not the key of ca.pem"),
        ({"CERT_FILE": "locked.pem", "KEY_FILE": "locked.key"}, f"password in {KEY_PASSWORD}"),
        (
            {"CERT_FILE": "locked.pem", "KEY_FILE": "locked.key", "KEY_PASSWORD": "wrong"},
            f"{KEY_PASSWORD} does not open",
        ),
    ],
)
def test_a_bad_setting_is_named_but_spares_the_embedded_broker(
    files, monkeypatch, variables, problem
):
    for name, value in variables.items():
        monkeypatch.setenv(f"ROLLSTREAM_KAFKA_{name}", value)
    with pytest.raises(InputError, match=problem):
        Cluster.of(KafkaSettings(bootstrap="127.0.0.1:1"), "127.0.0.1:1")
    assert not Cluster.of(KafkaSettings(), "127.0.0.1:1").security.is_configured


def test_sasl_implies_tls_and_shows_no_password(monkeypatch):
    monkeypatch.setenv(PASSWORD, "horse\n")
    found = Security.of(KafkaSettings(sasl="PLAIN", username="me"))
    assert (found.options()["security_protocol"], found.password) == ("SASL_SSL", "horse")
    assert "horse" not in repr(Cluster("127.0.0.1:1", security=found))


def test_files_are_found_beside_the_recipe_and_stay_off_the_log(files, tmp_path, monkeypatch):
    (tmp_path / "r.yaml").write_text("model: {path: m}\nkafka: {ca_file: ca.pem, username: me}")
    monkeypatch.chdir("/")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert recipe.kafka.ca_file == str(tmp_path / "ca.pem")
    assert portable(recipe) == portable(recipe.model_copy(update={"kafka": KafkaSettings()}))


def tokens_from(tmp_path, *results):
    source = f"results = iter({results!r})\ndef token():\n    return next(results)"
    (tmp_path / "provider.py").write_text(source)
    return OAuthTokens(f"{tmp_path}/provider.py:token")


async def test_a_token_is_renewed_at_half_its_life_and_serves_to_its_end(tmp_path, monkeypatch):
    tokens, clock = tokens_from(tmp_path, ("a", 100), ("b", 100)), [1000]
    monkeypatch.setattr("rollstream.log.security.time.time", lambda: clock[0])
    assert await asyncio.gather(tokens.token(), tokens.token()) == ["a", "a"]
    for clock[0], expected in [(1049, "a"), (1050, "b"), (1149, "b")]:
        assert await tokens.token() == expected
    clock[0] = 1150
    with pytest.raises(NoToken, match=r"raised StopIteration at .*provider.py:3"):
        await tokens.token()


async def test_a_token_of_unknown_life_serves_once(tmp_path):
    tokens = tokens_from(tmp_path, "a\n", "b")
    assert [await tokens.token(), await tokens.token()] == ["a", "b"]


@pytest.mark.parametrize("result", [None, "", "Bearer horse", {"access_token": "horse"}])
async def test_what_is_no_token_is_named_and_not_shown(tmp_path, result):
    with pytest.raises(NoToken, match=r"provider.py:token returned") as caught:
        await tokens_from(tmp_path, result).token()
    assert "horse" not in str(caught.value).replace(str(tmp_path), "")
