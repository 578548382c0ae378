"""The program that runs math-verify. It answers each JSON line `[label, answer]` with 1 or 0.

    python algebra_worker.py CPU_SECONDS

The kernel ends it with SIGPROF when one comparison has used that much time, even inside C code.
"""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

_MAX_BYTES = 2 * 2**30
# Its list of units has `t`, `c` and `ab`, so it would take `4t` for 4.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)


def main(seconds: float) -> None:
    logging.disable()  # it warns that its own time limit is off
    _equivalent("(x + 1)^2", "x^2 + 1")  # builds the parser; SymPy's late imports parse strings
    sympy_parser.parse_expr = _numeral
    with suppress(ValueError, OSError):  # macOS refuses, and so does a lower hard limit
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(verdict), flush=True)


def _numeral(text: str, *_: object, **__: object) -> Any:
    """Takes the place of SymPy's reader of strings, which calls eval()."""
    if not re.fullmatch(r"[-+\d./eE ]+", text):
        raise ValueError("not a numeral")
    return sympy.Float(text) if re.search(r"[.eE]", text) else sympy.Rational(text)


def _equivalent(label: str, answer: str) -> bool:
    expected, given = _parse(label), _parse(answer)
    same = verify(expected, given, allow_set_relation_comp=True, timeout_seconds=None)
    return bool(same) and not _differ_in_scale(expected[0], given[0])


@lru_cache(maxsize=256)
def _parse(latex: str) -> Any:
    return parse(rf"\boxed{{{latex}}}", [_LATEX], "first_match", "first_match", parsing_timeout=0)


def _differ_in_scale(expected: Any, given: Any) -> bool:
    """Whether tiny numbers differ. math-verify rounds to fixed places, and finds them equal."""
    try:
        first, second = (each.doit().evalf(30) for each in (expected, given))
        if first == 0 and sympy.simplify(given) == 0:
            return False
        return bool(abs(first) < 1e-3 and abs(first - second) > abs(first) / 10**5)
    except Exception:  # not numbers
        return False


if __name__ == "__main__":
    main(float(sys.argv[1]))
