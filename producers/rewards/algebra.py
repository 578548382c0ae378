"""Whether two formulas are equal, as math-verify decides in a child process.

Its own time limit is an alarm, which fails off the main thread, cancels the caller's alarm and
cannot stop C code. A child also keeps SymPy's import and memory out of the caller.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

CPU_SECONDS = 3.0
_WORKER = Path(__file__).with_name("algebra_worker.py")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\u2212", "-"),
        (r"\A(-?[\d.]+)[eE](?=[-+]\d\d)\+?(-?)0?(\d+)\Z", r"\1\\cdot 10^{\2\3}"),  # a float
        (r"\u00d7|·", r"\\cdot "),
        (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
        (r"√ ?(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<![\\A-Za-z])(?=(?:sin|cos|tan|log|ln)\b)", r"\\"),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (r"²", "^2"),
        (r"³", "^3"),
        (r"∞", r"\\infty "),
        (r"±", r"\\pm "),
        (r"≤", r"\\le "),
        (r"≥", r"\\ge "),
        (r"\u222a", r"\\cup "),
        (r"°", r"^\\circ"),
        (r"(?<!\\)\\[,;:]|~", " "),
    ]
]


class _Worker:
    """The child. It starts at the first comparison, and again after one that ran out of time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, label: str, answer: str) -> bool:
        with self._lock:
            try:
                verdict = self._ask(json.dumps([label, answer]).encode() + b"\n")
            except BaseException:
                self.stop()  # or its late verdict would go to the next caller
                raise
            if not verdict and (code := self.stop()) != -signal.SIGPROF:
                raise RuntimeError(f"the process that runs math-verify ended with code {code}")
            return verdict == b"1\n"

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        with suppress(OSError), process:
            pass  # closes the pipes
        return process.wait()

    def _ask(self, line: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _WORKER, str(CPU_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is the caller's to handle
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line)
        self._process.stdin.flush()
        return self._process.stdout.readline()


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)


def equivalent(label: str, answer: str) -> bool:
    """Whether they are equal. False if telling takes over CPU_SECONDS, as for `9^{9^{9^9}}`."""
    return _worker.compare(_latex(label), _latex(answer))


def _latex(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
