"""The whole suite, at its smallest scale."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def tables_in(markdown):
    """Each table as a list of rows, which map a column's title to its cell."""
    tables = []
    for block in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        tables.append([dict(zip(titles, row)) for row in rows])
    return tables


def outline(table):
    return tuple(table[0]), len(table)


@pytest.mark.timeout(900)  # it starts some twenty pools of actors, which is slow on a busy machine
def test_it_prints_the_tables_that_the_page_shows():
    command = [sys.executable, "-m", "benchmarks", "--scale=0.01"]
    tables = tables_in(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout)

    documented = set(map(outline, tables_in((ROOT / "docs/performance.md").read_text())))
    assert len(tables) == 22
    assert set(map(outline, tables)) <= documented

    def column(title):
        return [row[title] for table in tables for row in table if title in row]

    assert column("Triples") == ["16,109", "161,092"]
    assert len(set(column("Entities found"))) == 1
    plain, hubs = (float(cell.rstrip("%")) for cell in column("Negatives masked"))
    assert plain < 1 < 15 < hubs
