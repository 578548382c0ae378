"""`make test-image`: runs the Dockerfile's own steps in a bare Debian, and trains in the result.

It needs root, debootstrap and the package indexes, which is why pytest does not collect it.
Debian's Python, of the same minor version, stands in for the base image's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rollstream.log.jars import user_cache_folder
from tests.support.cli import write_task
from tests.support.compose.dockerfile import Image, copy_context, steps
from tests.support.tiny import write_tiny_model

BASE_PACKAGES = "ca-certificates,python3,python3-dev,python3-venv,python-is-python3"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def run(root, image, *command, env=None):
    mounts = f'mount -t proc proc {root}/proc && mount --rbind /dev {root}/dev && exec "$@"'
    variables = image.arguments | image.env | (env or {})
    print("+", *command, flush=True)
    outside = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", mounts, "-"]
    inside = ["env", "-i", "-C", image.workdir, *(f"{k}={v}" for k, v in variables.items())]
    subprocess.run(
        [*outside, "chroot", f"--userspec={image.user}", root, *inside, *command], check=True
    )


def bootstrap(root):
    options = ["--variant=minbase", f"--include={BASE_PACKAGES}"]
    subprocess.run(["debootstrap", *options, "bookworm", root], check=True)
    shutil.copy(CERTIFICATES, root / CERTIFICATES[1:])


def build(root, context, arguments):
    # This machine's way to the indexes: its mirrors, proxies and certificates.
    names = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "http_proxy", "https_proxy")
    network = {name: os.environ[name] for name in names if name in os.environ}
    network |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], CERTIFICATES)
    for word, rest in steps(image := Image(arguments=arguments)):
        (workdir := root / image.workdir[1:]).mkdir(exist_ok=True)
        if word == "RUN":
            run(root, image, "sh", "-c", rest, env=network)
            continue
        *sources, target = rest.split()
        subprocess.run(["cp", "-a", *sources, workdir / target], cwd=context, check=True)
    assert image.base.startswith("python:3.11.") and image.base.endswith("bookworm")
    return image


def train(root, image):
    """As the image's user, from the installed package alone."""
    shutil.rmtree(root / "opt/rollstream")
    (project := root / image.workdir[1:]).mkdir(exist_ok=True)
    (project / "model").mkdir()
    write_tiny_model(project / "model")
    write_task(project, "model")
    shutil.copytree(user_cache_folder(), project / "cache")
    subprocess.run(["chmod", "-R", "a+rX", project], check=True)
    env = {"HOME": "/home/rollstream", "ROLLSTREAM_CACHE": f"{image.workdir}/cache"}
    run(root, image, *image.entrypoint, "--help")
    run(root, image, "python", "-c", "import datasets, openai, s3fs")
    overrides = ["run.dir=/data/tiny", "train.steps=2", "gateway.port=0"]
    run(root, image, "rollstream", "up", "tiny.yaml", *overrides, env=env)
    run(root, image, "du", "-sh", "/opt/venv")


def main(*build_arguments):
    with tempfile.TemporaryDirectory(prefix="rollstream-image-") as scratch:
        bootstrap(root := Path(scratch, "root"))
        arguments = dict(each.split("=", 1) for each in build_arguments)
        train(root, build(root, copy_context(Path(scratch, "context")), arguments))
    print("the image's steps ran, and it trains")


if __name__ == "__main__":
    main(*sys.argv[1:])
