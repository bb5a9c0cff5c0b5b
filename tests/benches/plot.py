#!/usr/bin/env python3
"""Draws the rows of docs/performance.md's first table that have a ceiling, as shares of it.

tests/benches/plot.py docs/performance.md > docs/performance.svg
"""

import argparse
import itertools
from collections.abc import Iterator
from html import escape
from pathlib import Path

SERIES = {"ninfer": "#1b6ec2", "llama.cpp": "#a0a6ad"}
# In pixels: the plot's corner and width, and the heights of a bar and of a table row.
LEFT, TOP = 260, 44
WIDTH = 460
BAR = 13
ROW = 36


def first_table(page: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda it: not it.startswith("|"), page.splitlines())
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in itertools.takewhile(lambda it: it.startswith("|"), lines)
    )
    named = (dict(zip(header, row, strict=True)) for row in rows)
    return [row for row in named if row["Ceiling"]]


def number(cell: str) -> float:
    return float(cell.replace(",", ""))


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def drawing(rows: list[dict[str, str]]) -> Iterator[str]:
    bottom = TOP + ROW * len(rows)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}"'
        f' height="{bottom + 28}" font-family="sans-serif" font-size="12">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    for percent in range(0, 101, 25):
        x = LEFT + WIDTH * percent // 100
        at_ceiling = percent == 100
        yield f'<path d="M{x} {TOP - 6}V{bottom}" stroke="{"black" if at_ceiling else "#e4e4e4"}"/>'
        yield text(x, bottom + 16, "ceiling" if at_ceiling else f"{percent}%", "middle")
    for place, (name, colour) in enumerate(SERIES.items()):
        yield bar(LEFT + 100 * place, 12, BAR, colour)
        yield text(LEFT + 100 * place + BAR + 6, 23, name)
    yield text(LEFT + WIDTH, 23, "labels are tokens per second", "end")
    model = ""
    for index, row in enumerate(rows):
        model = row["Model"] or model
        yield text(LEFT - 10, TOP + ROW * index + 18, f"{model} {row['Work']}", "end")
        for place, (name, colour) in enumerate(SERIES.items()):
            y = TOP + ROW * index + (BAR + 1) * place
            width = WIDTH * number(row[name]) / number(row["Ceiling"])
            yield bar(LEFT, y, width, colour)
            yield text(LEFT + width + 5, y + 11, row[name])
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page.read_text(encoding="utf-8")
    print(*drawing(first_table(page)), sep="\n")


if __name__ == "__main__":
    main()
