"""A real S3 server, SeaweedFS, on loopback or on a host of the test's own network."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from rollstream.log.ports import free_ports
from tests.support.cli import wait_until
from tests.support.programs import program

URI = "s3://bucket/runs"
_KEY, _SECRET = "test-key", "test-secret"
# It answers before it has a volume to write to.
_MAKE_BUCKET = """
import s3fs, time

fs = s3fs.S3FileSystem(use_listings_cache=False)
for attempt in range(100):
    try:
        fs.exists("bucket") or fs.mkdir("bucket")
        fs.pipe_file("bucket/ready", b"yes")
        break
    except Exception as error:
        print(error)
        time.sleep(0.3)
else:
    raise SystemExit("SeaweedFS took no file")
"""


def start_s3(host):
    """Returns the clients' environment and a `store.uri`. The server ends with the network."""
    ports = free_ports(8)  # it names sockets in /tmp after them, which all hosts share
    host.start("s3.log", *_command(host.folder, host.address, ports))
    wait_until(lambda: host.listens_on(ports[0]))
    env = _environment(host.address, ports[0])
    host.run(sys.executable, "-c", _MAKE_BUCKET, env=env)
    return env, URI


@dataclass
class Server:
    env: dict
    uri: str
    process: subprocess.Popen


@contextmanager
def s3_on_loopback(folder):
    ports = free_ports(8)
    with (folder / "s3.log").open("a") as log:
        command = _command(folder, "127.0.0.1", ports)
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        env = _environment("127.0.0.1", ports[0])
        subprocess.run([sys.executable, "-c", _MAKE_BUCKET], env=os.environ | env, check=True)
        yield Server(env, URI, process)
    finally:
        process.kill()
        process.wait()


def _environment(address, port):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": address,
        "no_proxy": address,
    }


def _command(folder, address, ports):
    """Only S3 listens on `address`. Its other parts have no password, and stay on loopback."""
    (data := folder / "s3").mkdir(exist_ok=True)
    credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (config := folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {
        "dir": data,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": address,
        "s3.config": config,
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
    }
    return [program("weed"), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
