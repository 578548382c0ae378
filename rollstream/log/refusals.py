"""Why a broker turns a client away. aiokafka says only that it could not connect.

A broker that is starting or stopping also drops connections, so a refusal is named only on evidence
of what the port does speak. The connections that look for it carry no credentials.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    IllegalSaslStateError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.admin import SaslHandShakeRequest
from aiokafka.protocol.metadata import MetadataRequest

from rollstream.log.login import CLIENT_FILE, CLIENT_FILE_VARIABLE
from rollstream.log.security import PASSWORD, NoToken, Security, named

_ANSWER_MILLISECONDS = 3000
_FAILURES = (KafkaError, OSError)
_WANTS_PASSWORD = (
    f"wants a password. That of a run's own broker is in <run.dir>/{CLIENT_FILE}: name that file, "
    f"or a copy, in {CLIENT_FILE_VARIABLE}. For another broker, set {named('sasl')} to PLAIN"
)


async def find_refusal(bootstrap: str, security: Security) -> str | None:
    """Why the brokers turn us away. None if one lets us in, or none answers."""
    attempts = [
        asyncio.create_task(_attempt(host, port, security))
        for host, port, _ in collect_hosts(bootstrap)
    ]
    refusal = None
    try:
        for attempt in asyncio.as_completed(attempts):
            admitted, cause = await attempt
            if admitted:
                return None
            refusal = refusal or cause
    finally:
        for task in attempts:
            task.cancel()
    return refusal


async def _attempt(host: str, port: int, security: Security) -> tuple[bool, str | None]:
    try:
        if (await _ask(host, port, security, MetadataRequest([]))).brokers:
            return True, None
        # After a rejected token, the next request gets an empty answer.
        cause = security.tokens and f"rejected the token from {security.tokens.name}"
    except NoToken as error:
        return False, str(error.args[0])
    except _FAILURES as error:
        cause = await _explain(error, host, port, security)
    return False, f"Kafka at {host}:{port} {cause}" if cause else None


async def _explain(error: BaseException, host: str, port: int, security: Security) -> str | None:
    cause = error.__cause__ or error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that is not trusted ({cause.verify_message.rstrip('.')}): "
            f"see to the host's name, and to {named('ca_file')}"
        )
    if isinstance(cause, ssl.SSLError) and "ALERT" in (cause.reason or ""):
        alert = cause.reason.partition("ALERT_")[2].replace("_", " ").lower()
        return f"ended the TLS handshake ({alert}): it may want another {named('cert_file')}"
    if isinstance(error, SaslAuthenticationFailed):
        # Its message is left out, since a broker's own code may quote what it was sent.
        if security.tokens:
            return f"rejected the token from {security.tokens.name}"
        if security.is_generated:
            return f"rejected the password in {CLIENT_FILE}, which each start of a run writes anew"
        return f"rejected the user {security.username!r} or the password in {PASSWORD}"
    if isinstance(error, IllegalSaslStateError):
        return f"takes no SASL on this port: unset {named('sasl')}"
    if isinstance(error, ConnectionRefusedError | TimeoutError):
        return None

    offered = await _mechanisms(host, port, security.tls)
    if offered == ["PLAIN"] and not security.is_configured:
        return None if security.is_generated else _WANTS_PASSWORD
    if offered and (not security.mechanism or isinstance(error, UnsupportedSaslMechanismError)):
        return f"wants SASL with {' or '.join(sorted(offered))}: set {named('sasl')} to that"
    if offered is not None:
        return None
    if security.tls and await _mechanisms(host, port, None) is not None:
        return f"does not speak TLS on this port: name another, or set {named('tls')} to false"
    if not security.tls and await _speaks_tls(host, port):
        return f"speaks TLS on this port: set {named('tls')} to true"
    return None


async def _mechanisms(host: str, port: int, tls: ssl.SSLContext | None) -> list[str] | None:
    """The port's SASL mechanisms. None if no Kafka answers over this transport."""
    with suppress(*_FAILURES):
        answer = await _ask(host, port, Security(tls), SaslHandShakeRequest("PLAIN"))
        return list(answer.enabled_mechanisms)
    return None


async def _speaks_tls(host: str, port: int) -> bool:
    # This context trusts nobody, so a handshake ends as soon as it is shown a certificate.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        await _ask(host, port, Security(context), MetadataRequest([]))
    except _FAILURES as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


async def _ask(host: str, port: int, security: Security, request: Any) -> Any:
    options = security.options() | {"request_timeout_ms": _ANSWER_MILLISECONDS}
    connection = await create_conn(host, port, **options)
    try:
        return await connection.send(request)
    finally:
        connection.close()
