"""The generated login of a run's own broker: writing `client.properties`, and finding it."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from rollstream.schemas.errors import InputError
from rollstream.store.disk import write_private

CLIENT_FILE = "client.properties"
CLIENT_FILE_VARIABLE = "ROLLSTREAM_KAFKA_PROPERTIES"
CLIENT_FILE_FLAG = "-Drollstream.client.file="
"""On the broker's command line, it leads a client that knows only the address to the file."""
USERNAME = "rollstream"
MAX_CLIENT_FILE_BYTES = 2**16


def new_password() -> str:
    return secrets.token_hex(24)


def jaas_config(password: str, *, accepts: bool = False) -> str:
    """A Java client's login. A broker is its own client, and also `accepts` that login."""
    accepted = f' user_{USERNAME}="{password}"' if accepts else ""
    return (
        "org.apache.kafka.common.security.plain.PlainLoginModule required "
        f'username="{USERNAME}" password="{password}"{accepted};'
    )


def write_client_file(path: Path, bootstrap: str, password: str) -> None:
    """Writes the login with librdkafka's keys alone, since it refuses any other."""
    login = {
        "bootstrap.servers": bootstrap,
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": USERNAME,
        "sasl.password": password,
    }
    write_properties(path, login)


def write_properties(path: Path, values: Mapping[str, object]) -> None:
    write_private(path, "\n".join(f"{key}={value}" for key, value in values.items()))


def read_properties(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        content = file.read(MAX_CLIENT_FILE_BYTES + 1)
    if len(content) > MAX_CLIENT_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_CLIENT_FILE_BYTES:,} bytes")
    pairs = (line.partition("=") for line in content.decode(errors="replace").splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def find_password(bootstrap: str, run_folder: Path | None = None) -> str | None:
    """The password in the first file that names this address, so no other broker gets it."""
    for path in _client_files(run_folder):
        try:
            login = read_properties(path)
        except OSError as error:
            raise InputError(f"cannot read the broker's login {path}: {error.strerror}") from None
        if not (login.get("bootstrap.servers") and login.get("sasl.password")):
            raise InputError(f"{path} lacks bootstrap.servers or sasl.password")
        if _is_same_address(bootstrap, login["bootstrap.servers"]):
            return login["sasl.password"]
    return None


def _client_files(run_folder: Path | None) -> Iterator[Path]:
    if run_folder and os.access(run_folder / CLIENT_FILE, os.R_OK):
        yield run_folder / CLIENT_FILE
    if named := os.environ.get(CLIENT_FILE_VARIABLE, "").strip():
        yield Path(named).expanduser()
    yield from (path for path in _files_of_running_brokers() if os.access(path, os.R_OK))


def _files_of_running_brokers() -> list[Path]:
    """The login files of this user's brokers. Another user's process could name any file."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() == "java" and process.uids().real == os.getuid():
                flags = (word for word in process.cmdline() if word.startswith(CLIENT_FILE_FLAG))
                found += [Path(flag.removeprefix(CLIENT_FILE_FLAG)) for flag in flags]
    return found


def _is_same_address(asked: str, written: str) -> bool:
    (host, _, port), (own_host, _, own_port) = asked.rpartition(":"), written.rpartition(":")
    if port != own_port:
        return False
    try:
        return host == own_host or socket.gethostbyname(host) == own_host
    except (OSError, UnicodeError):
        return False
