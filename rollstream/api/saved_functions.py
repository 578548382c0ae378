"""Saves a function that a dict recipe holds as a file, which a recipe can name like any other.

`NAME_DIGEST.py` loads `NAME_DIGEST.pickle`, which cloudpickle has written. Both lie in the run's
folder, and are trusted like the user's other code. Neither goes on the log or into a store.
"""

import dis
import inspect
import io
import marshal
import os
import pickle
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
import xxhash

from rollstream.producers.fingerprints import of_reward
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.user_functions import INSTALLED

MAX_FUNCTION_BYTES = 2**30

_CACHED: Any = type(lru_cache(print))
_WRITTEN = ("__annotations__", "__doc__")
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
    functions = function if isinstance(function, list | tuple) else [function]
    if isinstance(function, list | tuple) and not (functions and all(map(callable, functions))):
        raise InputError(f"{key} may be a list of functions, but not {one_line(repr(function))}")
    own = _own_modules(functions)
    try:
        # The user's modules go along. One that holds a lock or a socket is imported by its name.
        try:
            pickled, digest = _pickle(function, own, by_value=True)
        except (pickle.PicklingError, TypeError):
            pickled, digest = _pickle(function, own, by_value=False)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise InputError(f"{key} cannot be saved: {one_line(error)}{_culprit(function)}") from None
    if len(pickled) > MAX_FUNCTION_BYTES:
        raise InputError(f"{key} holds more than 1 GiB: let it load what it needs from a file")
    file = folder / f"{key.replace('.', '_')}_{digest}.py"
    path = [os.path.abspath(each) for each in sys.path if not each.startswith(INSTALLED)]
    file.with_suffix(".pickle").write_bytes(pickled)
    file.write_text(
        _LOADER.format(key=key, python=sys.implementation.cache_tag, path=path), encoding="utf-8"
    )
    return f"{file}:function"


def _pickle(function: object, own: set[str], *, by_value: bool) -> tuple[bytes, str]:
    carried = own - cloudpickle.list_registry_pickle_by_value() if by_value else ()
    with ExitStack() as stack:
        for module in (sys.modules[name] for name in carried):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Canonical(canonical := io.BytesIO(), own).dump(function)
        _Saver(pickled := io.BytesIO(), own).dump(function)
        return pickled.getvalue(), xxhash.xxh3_64_hexdigest(canonical.getbuffer())[:12]


def _own_modules(functions: Sequence[object]) -> set[str]:
    """The user's modules: those beside the script, and the functions' own unless installed."""
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in functions}
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and vars(module).get("__name__") == name
    }
    return {
        name
        for name, file in files.items()
        if isinstance(file, str) and not file.startswith(INSTALLED)
        if (top := name.partition(".")[0]) != "rollstream" and (top in packages or _is_beside(top))
    }


def _is_beside(package: str) -> bool:
    return PathFinder.find_spec(package, [os.getcwd(), os.path.abspath(sys.path[0])]) is not None


class _Saver(cloudpickle.Pickler):  # type: ignore[misc]
    """Carries what cloudpickle alone would lose of a script's or a notebook's functions."""

    def __init__(self, file: io.BytesIO, own: set[str]) -> None:
        super().__init__(file)
        self.own = own | {"__main__"}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # with its file's name, so that an error can name a line
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CACHED) and value.__module__ in self.own:
            # A lambda is saved whole, so the file names nothing of ours that a release might move.
            return lambda f, p: lru_cache(**p)(f), (value.__wrapped__, value.cache_parameters())
        if isinstance(value, BuiltinMethodType | MethodType):
            for module in (random, np.random):
                if vars(module).get(name := value.__name__) is value:  # or its state would go along
                    return getattr, (module, name)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            # A tool's types may be strings, which name globals that its code does not use.
            named = re.findall(r"\w+", str([*value.__annotations__.values()]))
            types = {name: value.__globals__[name] for name in named if name in value.__globals__}
            reduced[2][1]["__globals__"] |= types
        return reduced


class _Canonical(_Saver):
    """Writes what a function does, to be hashed and never loaded.

    It leaves out what differs between two runs of one script or cell: where things lie, the order
    of sets, and cloudpickle's random ids. It adds the source of the user's modules.
    """

    def __init__(self, file: io.BytesIO, own: set[str]) -> None:
        super().__init__(file, own)
        self._seen: set[object] = {"__main__"}

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, str):  # pickle would tell equal strings apart by their identity
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, TypeVar):
            return repr(value)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return [value.dtype, value.detach().cpu().double().numpy()]
        if isinstance(value, dict) and "__name__" in value and "__package__" in value:
            return [item for item in value.items() if not item[0].startswith("__")]
        if isinstance(value, CodeType):
            names = (op.argval for op in dis.get_instructions(value) if op.opname == "IMPORT_NAME")
            imported = [name for name in names if name and _is_beside(name.partition(".")[0])]
            inside = [f"{name}.{each}" for name in imported for each in value.co_names]
            sources = [of_reward(f"{name}:") for name in (*imported, *inside)]
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, sources]
        if isinstance(value, type | FunctionType | ModuleType):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if home in self.own and home not in self._seen:
                self._seen.add(home)
                return [of_reward(f"{home}:"), value]
            if home in self.own and isinstance(value, type):
                return list(self._members(value))
        return None

    def _members(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if kind not in self._seen:
            self._seen.add(kind)
            yield kind.__bases__, repr(getattr(kind, "__pydantic_fields__", None))
            for name, member in vars(kind).items():
                is_made_for_it = name.startswith(("__", "_abc_")) and name not in _WRITTEN
                if isinstance(member, FunctionType) or not is_made_for_it:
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
