"""Reads compose/Dockerfile and .dockerignore, as far as they use Docker's syntax."""

import json
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[3]
BASE_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Image:
    base: str = ""
    env: dict[str, str] = field(default_factory=lambda: {"PATH": BASE_PATH})
    arguments: dict[str, str] = field(default_factory=dict)
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: list[str] = field(default_factory=list)


def steps(image):
    """Yields each RUN and COPY, with the image as it is at that line."""
    lines = (ROOT / "compose/Dockerfile").read_text().replace("\\\n", "").splitlines()
    for word, rest in (line.split(" ", 1) for line in lines if line and line[0] != "#"):
        match word:
            case "RUN" | "COPY":
                yield word, rest
            case "FROM":
                image.base = rest
            case "ENV":
                pairs = shlex.split(Template(rest).substitute(image.env))
                image.env |= dict(pair.split("=", 1) for pair in pairs)
            case "ARG":
                image.arguments.setdefault(*rest.split("=", 1))
            case "WORKDIR":
                image.workdir = rest
            case "USER":
                image.user = rest
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case _:
                raise NotImplementedError(word)


def final_image():
    list(steps(image := Image()))
    return image


def copy_context(target):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    first, *kept, last = (line for line in lines if not line.startswith("#"))
    assert (first, last) == ("*", "**/__pycache__") and all(each[0] == "!" for each in kept)
    target.mkdir(parents=True, exist_ok=True)
    for source in (ROOT / each[1:] for each in kept):
        if source.is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, target / source.name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(source, target)
    return target
