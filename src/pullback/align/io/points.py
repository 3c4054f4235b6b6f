"""Points in CSV files. Their other columns and rows pass through."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pullback.align.errors import InputError, reading
from pullback.align.geometry import Matrix, inverse, reversal, transform
from pullback.align.images import Image
from pullback.align.io.formats.itk import lps
from pullback.align.io.tables import write_table

Coordinates = Literal["world", "lps", "microns", "pixels", "indices"]
SUFFIXES = (".csv", ".tsv")
_NAMES: dict[tuple[str, ...], Coordinates | None] = {
    ("x", "y", "z"): None,
    ("r", "a", "s"): "world",
    ("l", "p", "s"): "lps",
    ("axis-0", "axis-1", "axis-2"): "indices",
}
"""Of the columns, as most tools, 3D Slicer and napari write them, and what they imply."""
_UNITS: dict[str, Coordinates | None] = {
    "": None,
    "mm": None,
    **dict.fromkeys(("px", "pixel", "pixels"), "pixels"),
    **dict.fromkeys(("um", "µm", "μm", "micron", "microns"), "microns"),
}
_HEADING = re.compile(r"\s*(.*?)\s*(?:[(\[](.*)[)\]])?\s*", re.DOTALL)
_SUMMARY = re.compile(r"\s*((grand )?totals?|sum|mean|average):?\s*", re.IGNORECASE)
"""How a spreadsheet or ImageJ labels a row that sums up the others."""
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    rows: list[list[str]]
    delimiter: str
    columns: list[int]
    """Those of the coordinates."""
    lines: list[int]
    """The rows that are points."""
    points: Matrix
    coordinates: Coordinates | None
    """What the headings say of them."""
    point: str
    """The decimal mark."""


def read_points(path: Path, rank: int) -> Table:
    with reading(path):
        text = path.read_text("utf-8-sig", "surrogateescape")
        if "\0" in text:
            raise ValueError("it is not text in UTF-8; save it as CSV (UTF-8)")
        for delimiter in ",;\t ":
            lines = io.StringIO(text)
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == " "))
            if found := _layout(rows, rank):
                return _table(rows, delimiter, *found)
        raise ValueError(
            f"it needs a row of headings with {', '.join('xyz'[:rank])} among them, or else "
            f"nothing but {rank} numbers in each row"
        )


def _layout(rows: list[list[str]], rank: int) -> tuple[int, list[int], Coordinates | None] | None:
    """The row after the headings, the coordinates' columns, and what the headings say of them."""
    for number, row in enumerate(rows):
        parts = (_HEADING.fullmatch(cell.lower()) for cell in row)
        headings = [(part[1], part[2] or "") for part in parts if part]
        names = [name for name, _ in headings]
        for wanted, implied in _NAMES.items():
            if not set(wanted[:rank]) <= set(names):
                continue
            if any(names.count(name) > 1 for name in wanted[:rank]):
                raise ValueError(f"line {number + 1} has two columns of one name; keep one set")
            if f"axis-{rank}" in names:
                raise ValueError(f"its points have more axes than the field's {rank}")
            columns = [names.index(name) for name in wanted[:rank]]
            unit, *others = {headings[column][1] for column in columns}
            if others or unit not in _UNITS:
                raise ValueError(f"line {number + 1} must give one unit: mm, µm or px")
            return number + 1, columns, implied or _UNITS[unit]
    filled = [[cell for cell in row if cell.strip()] for row in rows if "".join(row).strip()]
    if filled and all(len(row) == rank for row in filled) and _is_number(filled[0][0]):
        return 0, list(range(rank)), None
    return None


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip().replace(",", ".")))


def _table(
    rows: list[list[str]],
    delimiter: str,
    start: int,
    columns: list[int],
    coordinates: Coordinates | None,
) -> Table:
    cells = {
        line: ["".join(row[column : column + 1]).strip() for column in columns]
        for line, row in enumerate(rows[start:], start)
        if not "".join(row[:1]).startswith("#") or len(row) > max(columns)
    }
    cells = {line: row for line, row in cells.items() if any(row)}
    # As in much of Europe. Beside commas between cells, or a decimal point, it may mean thousands.
    marks = {mark for row in cells.values() for cell in row for mark in ".," if mark in cell}
    point = "," if marks == {","} and delimiter != "," else "."
    for line, row in cells.items():
        if start and any(map(str.strip, rows[line][len(rows[start - 1]) :])):
            raise ValueError(f"line {line + 1} has more cells than there are headings")
        if label := next(filter(_SUMMARY.fullmatch, rows[line][: min(columns)]), None):
            raise ValueError(f"line {line + 1} is a summary, {label!r}, and no point; delete it")
        for cell in row:
            if not _NUMBER.fullmatch(cell.replace(point, ".")):
                raise ValueError(f"line {line + 1} has {cell!r} where a number such as 12.5 is due")
    if not cells:
        raise ValueError("it has no points")
    points = np.array([[float(x.replace(point, ".")) for x in row] for row in cells.values()])
    return Table(rows, delimiter, columns, list(cells), points, coordinates, point)


def write_points(table: Table, points: Matrix, path: Path) -> None:
    rows = [list(row) for row in table.rows]
    for line, point in zip(table.lines, points, strict=True):
        for column, value in zip(table.columns, point, strict=True):
            rows[line][column] = f"{value + 0:.7g}".replace(".", table.point)
    write_table(path, rows, table.delimiter)


def to_world(image: Image, coordinates: Coordinates) -> Matrix:
    """From such coordinates on an image. A medical image's pixels count along i, j and k."""
    rank, grid = image.rank, image.grid()
    if coordinates in ("pixels", "indices"):
        is_reversed = coordinates == "pixels" and image.header is None
        return grid.affine @ reversal(rank) if is_reversed else grid.affine
    if coordinates != "world" and image.affine is None:
        raise InputError(f"the points cannot be in {coordinates}, since the field has no world")
    scale = transform(np.eye(rank) * (1e-3 if coordinates == "microns" else 1))
    return lps(rank) if coordinates == "lps" else scale


def share_inside(image: Image, points: Matrix) -> float:
    """Of points in the world."""
    indices = np.column_stack([points, np.ones(len(points))]) @ inverse(image.grid().affine)[:-1].T
    return float(((indices >= -1) & (indices <= image.shape)).all(1).mean())
