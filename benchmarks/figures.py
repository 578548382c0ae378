"""Figures as lines of JSON, each written when it is known, so that a run cut short keeps them."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figures:
    case: str
    file: Path | None = None

    def add(self, **figures: object) -> None:
        """Prints them, and appends them to the file."""
        record = {"case": self.case} | figures
        if self.file:
            with self.file.open("a") as lines:
                lines.write(json.dumps(record) + "\n")
        print(as_text(record), flush=True)


def as_text(record: dict[str, object]) -> str:
    shown = (
        f"{name} {float(f'{value:.4g}'):g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in record.items()
        if name != "case" and value is not None
    )
    return f"{record['case']}: {', '.join(shown)}"
