"""TLS and SASL for a cluster, from the recipe's keys and the variables `ROLLSTREAM_KAFKA_*`."""

import asyncio
import base64
import inspect
import json
import os
import re
import ssl
import threading
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError
from pydantic import ValidationError

from rollstream.log.login import USERNAME
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.user_functions import Contract, describe, load_function

_TOKEN_FUNCTION = Contract("token function", "kafka.token_function", ())
_CALL_SECONDS = 10
_RETRY_SECONDS = 1
PASSWORD = "ROLLSTREAM_KAFKA_PASSWORD"
KEY_PASSWORD = "ROLLSTREAM_KAFKA_KEY_PASSWORD"
_KEYS = ("tls", "ca_file", "cert_file", "key_file", "sasl", "username", "token_function")


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """The token function failed. It is a connection error so that aiokafka tries again."""


class OAuthTokens(AbstractTokenProvider):  # type: ignore[misc]
    """OAUTHBEARER tokens from the user's function, each used for half of its life."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = load_function(name, _TOKEN_FUNCTION)
        self._token, self._problem = "", ""
        self._renew_at = self._expires_at = 0.0
        # Faust connects from a second thread, and the function may block or hold a loop's objects.
        self._loop = asyncio.new_event_loop()
        self._turn = asyncio.Lock()
        threading.Thread(target=self._loop.run_forever, name="kafka-tokens", daemon=True).start()

    @classmethod
    @cache
    def of(cls, name: str) -> Self:
        """The one provider that all clients of a process share."""
        return cls(name)

    async def token(self) -> str:
        """A valid token. aiokafka calls this for each new connection."""
        call = asyncio.run_coroutine_threadsafe(self._renew_if_due(), self._loop)
        try:
            problem = await asyncio.wait_for(asyncio.wrap_future(call), _CALL_SECONDS)
        except TimeoutError:
            problem = f"did not return within {_CALL_SECONDS} s"
        # While the provider is down, the last token serves to its end.
        if problem and time.time() >= self._expires_at:
            raise NoToken(f"the token function {self.name} {problem}")
        return self._token

    async def _renew_if_due(self) -> str:
        """Renews the token, and returns what went wrong. It quotes no error: that may be secret."""
        async with self._turn:
            if time.time() >= self._renew_at:
                try:
                    result = self._function()
                    result = await result if inspect.isawaitable(result) else result
                    self._problem = self._keep(result)
                except (Exception, SystemExit) as error:
                    self._problem = f"raised {describe(error, quoting=False)}"
                if self._problem:
                    self._renew_at = time.time() + _RETRY_SECONDS
            return self._problem

    def _keep(self, result: object) -> str:
        match result:
            case str():
                token, seconds = result.strip(), _seconds_left(result)
            case (str() as text, int() | float() as lifetime):
                token, seconds = text.strip(), lifetime
            case _:
                return f"returned a {type(result).__name__}, not a token or (token, seconds)"
        if not re.fullmatch(r"[!-~]+", token):
            return "returned a token that is empty, or has spaces or other than ASCII characters"
        self._token, now = token, time.time()
        self._renew_at, self._expires_at = now + seconds / 2, now + seconds
        return ""


def _seconds_left(token: str) -> float:
    """The time until a JWT expires. Any other token gets 0, and serves one connection."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"]) - time.time()
    except (ValueError, LookupError, TypeError):
        return 0


def named(key: str) -> str:
    """A key and its variable, for messages: some commands have no recipe."""
    return f"kafka.{key} ({_variable(key)})"


@dataclass(frozen=True)
class Security:
    """How a client encrypts and logs in. By default it does neither."""

    tls: ssl.SSLContext | None = None
    mechanism: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tokens: OAuthTokens | None = None
    is_generated: bool = False

    @classmethod
    def generated(cls, password: str) -> Self:
        """The login of a run's own broker."""
        return cls(None, "PLAIN", USERNAME, password, is_generated=True)

    @classmethod
    def of(cls, settings: KafkaSettings) -> Self:
        given = _with_variables(settings)
        # On unless it is switched off, so that no secret travels in the clear by oversight.
        implied = any((given.ca_file, given.cert_file, given.key_file, given.sasl))
        tls = _tls_context(given) if given.tls or (given.tls is None and implied) else None
        if given.sasl is None:
            return cls(tls)
        if given.sasl == "OAUTHBEARER":
            if given.token_function is None:
                raise InputError(f"OAUTHBEARER needs {named('token_function')}")
            return cls(tls, given.sasl, tokens=OAuthTokens.of(given.token_function))
        if given.username is None:
            raise InputError(f"{given.sasl} needs {named('username')}")
        if (password := _secret(PASSWORD)) is None:
            raise InputError(f"{given.sasl} needs a password in the variable {PASSWORD}")
        return cls(tls, given.sasl, given.username, password)

    @property
    def is_configured(self) -> bool:
        """Whether the user has set TLS or SASL up, for a cluster that may then limit rights."""
        return bool(self.tls or self.mechanism) and not self.is_generated

    def options(self) -> dict[str, Any]:
        """The keyword arguments for any of aiokafka's clients and connections."""
        transport = "SSL" if self.tls else "PLAINTEXT"
        return {
            "security_protocol": f"SASL_{transport}" if self.mechanism else transport,
            "ssl_context": self.tls,
            "sasl_mechanism": self.mechanism,
            "sasl_plain_username": self.username,
            "sasl_plain_password": self.password,
            "sasl_oauth_token_provider": self.tokens,
        }


def _variable(key: str) -> str:
    return f"ROLLSTREAM_KAFKA_{key.upper()}"


def _with_variables(settings: KafkaSettings) -> KafkaSettings:
    """The settings, with each unset key taken from its variable."""
    found = {key: value for key in _KEYS if (value := os.environ.get(_variable(key), "").strip())}
    given = settings.model_dump(include=set(_KEYS), exclude_none=True)
    try:
        return KafkaSettings.model_validate(found | given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        rule = rule.partition(", unable to ")[0]
        raise InputError(f"{_variable(str(error['loc'][0]))} {rule}") from None


def _secret(variable: str) -> str | None:
    # A secret that was read from a file often keeps the file's last line break.
    secret = os.environ.get(variable, "").rstrip("\r\n")
    try:
        secret.encode()
    except UnicodeError:
        raise InputError(f"the variable {variable} is not UTF-8 text") from None
    return secret or None


def _tls_context(given: KafkaSettings) -> ssl.SSLContext:
    ca, certificate, key = (_file(given, key) for key in ("ca_file", "cert_file", "key_file"))
    if key and not certificate:
        raise InputError(f"{named('key_file')} needs {named('cert_file')}")
    context = _trusting(ca, "ca_file")
    if certificate is None:
        return context
    _trusting(certificate, "cert_file")  # OpenSSL's error would not say which file is at fault
    key_name = f"{named('key_file')} {key}" if key else f"{named('cert_file')} {certificate}"
    encrypted = False

    def password() -> str:
        nonlocal encrypted
        encrypted = True
        if (secret := _secret(KEY_PASSWORD)) is None:  # OpenSSL would ask on the terminal
            raise InputError(f"{key_name} is encrypted: put its password in {KEY_PASSWORD}")
        return secret

    try:
        context.load_cert_chain(certificate, key, password)
    except (ssl.SSLError, ValueError) as error:
        if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InputError(f"{key_name} is not the key of {certificate}") from None
        if encrypted:
            raise InputError(f"{KEY_PASSWORD} does not open {key_name}") from None
        raise InputError(f"{key_name} holds no private key in PEM form") from None
    return context


def _file(given: KafkaSettings, key: str) -> str | None:
    if (name := getattr(given, key)) is None:
        return None
    path: str = os.path.expanduser(name)
    if "-----BEGIN" in path:  # not shown, since it may be a private key
        raise InputError(f"{named(key)} takes the path of a file, not its content")
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise InputError(f"{named(key)} names {path}, which is not a file that can be read")
    return path


def _trusting(path: str | None, key: str) -> ssl.SSLContext:
    """Checks the broker's certificate and name against this file, or else the system's store."""
    try:
        return ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise InputError(
            f"{named(key)} {path} is not a certificate in PEM form: "
            "ASCII text whose first line is -----BEGIN CERTIFICATE-----"
        ) from None
