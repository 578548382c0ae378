"""Saves a function that a dict recipe holds as a file, which a recipe can name like any other.

`NAME_DIGEST.py` loads `NAME_DIGEST.pickle`, which cloudpickle has written. Both lie in the run's
folder, and are trusted like the user's other code. Neither goes on the log or into a store.
"""

import inspect
import io
import marshal
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import xxhash

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

MAX_FUNCTION_BYTES = 2**30

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LOADER = '''"""{key}, as it was given to Rollstream in Python."""

import pickle
import sys
from pathlib import Path

FORMAT = 1

if sys.implementation.cache_tag != {python!r}:
    raise RuntimeError("it was saved by {python}: give it to rollstream.train again")
sys.path += [folder for folder in {path!r} if folder not in sys.path]
function = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())
'''


def save_function(key: str, function: object, folder: Path) -> str:
    """Returns `file.py:function`. The same code and values give the same name in any process."""
    try:
        # The user's modules go along. One that holds a lock or a socket is imported by its name.
        try:
            pickled, digest = _pickle(function, _own_modules(function))
        except (pickle.PicklingError, TypeError):
            pickled, digest = _pickle(function, [])
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise InputError(f"{key} cannot be saved: {one_line(error)}{_culprit(function)}") from None
    if len(pickled) > MAX_FUNCTION_BYTES:
        raise InputError(f"{key} holds more than 1 GiB: let it load what it needs from a file")
    file = folder / f"{key.replace('.', '_')}_{digest}.py"
    path = [os.path.abspath(each) for each in sys.path if not each.startswith(_INSTALLED)]
    file.with_suffix(".pickle").write_bytes(pickled)
    file.write_text(
        _LOADER.format(key=key, python=sys.implementation.cache_tag, path=path), encoding="utf-8"
    )
    return f"{file}:function"


def _pickle(function: object, by_value: list[ModuleType]) -> tuple[bytes, str]:
    already = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in (each for each in by_value if each.__name__ not in already):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Canonical(canonical := io.BytesIO(), by_value).dump(function)
        _WithPlaces(pickled := io.BytesIO()).dump(function)
        return pickled.getvalue(), xxhash.xxh3_64_hexdigest(canonical.getbuffer())[:12]


def _own_modules(function: object) -> list[ModuleType]:
    """The modules beside the user's script, and the function's own unless it is installed."""
    functions = function if isinstance(function, list | tuple) else [function]
    homes = {getattr(each, "__module__", None) for each in functions}
    beside = {os.getcwd(), os.path.abspath(sys.path[0])}
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and isinstance(file := vars(module).get("__file__"), str)
        if module.__name__ == name and name.partition(".")[0] != "rollstream"
        if not file.startswith(_INSTALLED) and (name in homes or os.path.dirname(file) in beside)
    ]


class _WithPlaces(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops, so that errors can name a line."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Canonical(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between two runs of one script or cell, to be hashed and not loaded.

    That is where code and modules lie, the order of sets, and cloudpickle's random ids of classes.
    """

    def __init__(self, file: io.BytesIO, by_value: list[ModuleType]) -> None:
        super().__init__(file)
        self._own = {"__main__", *(module.__name__ for module in by_value)}
        self._classes: set[type] = set()

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str):  # pickle would tell equal strings apart by their identity
            return value.encode(errors="surrogatepass")
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, dict) and "__name__" in value and "__package__" in value:
            return [item for item in value.items() if not item[0].startswith("__")]
        if isinstance(value, type) and value.__module__ in self._own:
            return list(self._members(value))
        return None

    def _members(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if kind not in self._classes:
            self._classes.add(kind)
            yield kind.__bases__
            for name, member in vars(kind).items():
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                    yield name, member


def _culprit(function: Any) -> str:
    with suppress(TypeError, ValueError):
        used = inspect.getclosurevars(function)
        for name, value in {**used.globals, **used.nonlocals}.items():
            try:
                cloudpickle.dumps(value)
            except Exception:
                return f". It uses `{name}`: make that inside the function"
    return ""
