"""What the programs that summarise a benchmark's CSV share."""

import argparse
import csv
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Row = dict[str, str]
Case = dict[str, Row]  # by contender


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("csv", type=Path)
    made.add_argument("--page", type=Path, help="replaces the table below each <!-- NAME --> in this file")
    return made


def read_cases(path: Path, columns: Sequence[str]) -> dict[tuple[str, ...], Case]:
    """The rows that agree in `columns` make a case."""
    cases: dict[tuple[str, ...], Case] = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            cases.setdefault(tuple(row[column] for column in columns), {})[row["contender"]] = row
    return cases


def card_of(gpu: str) -> str:
    """A GPU's short name, such as H100."""
    return gpu.split()[1]


def mean_and_worst(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])


def publish(tables: Mapping[str, str], page: Path | None) -> None:
    """Prints the tables, or writes them into a Markdown page."""
    if not page:
        print(*(f"{name}\n\n{text}" for name, text in tables.items()), sep="\n\n")
        return
    contents = page.read_text(encoding="utf-8")
    for name, text in tables.items():
        contents, count = re.subn(rf"(<!-- {name} -->\n)(\n?\|.*\n)*", rf"\1\n{text}\n", contents)
        if count != 1:
            raise SystemExit(f"{page} has {count} lines that read <!-- {name} -->; it must have one")
    page.write_text(contents, encoding="utf-8")
