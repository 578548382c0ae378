"""Makes the passwords of Kafka and its UI once, and writes each container's file with them."""

from pathlib import Path

from rollstream.log.broker import login_settings
from rollstream.log.login import (
    CLIENT_FILE,
    USERNAME,
    jaas_config,
    new_password,
    read_properties,
    write_client_file,
    write_properties,
)

LISTENERS = ["SERVICES", "HOST", "CONTROLLER"]


def write_logins(folder: Path, services: str, host: str) -> None:
    """`services` and `host` are the broker's addresses in the containers and outside them."""
    password = _kept_or_new(folder / CLIENT_FILE, "sasl.password")
    write_client_file(folder / CLIENT_FILE, host, password)
    write_client_file(folder / "services.properties", services, password)
    write_properties(folder / "server.properties", login_settings(LISTENERS, password))
    key = "spring.security.user.password"
    ui = {
        "spring.security.user.name": USERNAME,
        key: _kept_or_new(folder / "ui.properties", key),
        "rollstream.jaas": jaas_config(password),
    }
    write_properties(folder / "ui.properties", ui)


def _kept_or_new(path: Path, key: str) -> str:
    """The password in that file if there is one, since a running container has it."""
    return (read_properties(path).get(key) if path.exists() else None) or new_password()
