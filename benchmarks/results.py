"""Files of results: for each table's name, the machine and the rows, with cells by column."""

import json
from pathlib import Path

ROOT = Path(__file__).parent.parent
LATEST = ROOT / "out" / "results.json"
"""What the benchmarks write."""
PUBLISHED = ROOT / "docs" / "results.json"
"""What the manual's tables and plot are made from."""


def read_results(path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def case_of(row):
    return next(iter(row.values()))


def add_results(path, tables):
    """A row replaces that of its case. A table never mixes machines, so another's rows go."""
    results = read_results(path)
    for name, table in tables.items():
        old = results.get(name)
        kept = old["rows"] if old and old["machine"] == table["machine"] else []
        rows = {case_of(row): row for row in kept + table["rows"]}
        results[name] = {"machine": table["machine"], "rows": list(rows.values())}
    path.parent.mkdir(exist_ok=True)
    path.write_text(_text(results), encoding="utf-8")


def _text(results):
    """JSON with a line for each row, so that a diff shows which cases moved."""
    tables = []
    for name, table in sorted(results.items()):
        rows = ",\n".join(f"  {json.dumps(row, ensure_ascii=False)}" for row in table["rows"])
        machine = json.dumps(table["machine"])
        tables.append(f'{json.dumps(name)}: {{"machine": {machine}, "rows": [\n{rows}\n]}}')
    return "{\n" + ",\n".join(tables) + "\n}\n"


def line(cells):
    return f"| {' | '.join(cells)} |"


def heading(columns):
    return f"{line(columns)}\n|---|{'--:|' * (len(columns) - 1)}"
