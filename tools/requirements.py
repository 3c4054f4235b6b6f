"""Prints the requirements of pullback and of some extras, one to a line, for pip."""

import argparse
import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]


def requirements(*extras: str) -> list[str]:
    optional = PROJECT["optional-dependencies"]
    return [*PROJECT["dependencies"], *(line for extra in extras for line in optional[extra])]


def lowest(requirement: str) -> str:
    """The first release that `requirement` allows, which must therefore be one that exists."""
    return re.sub(r">=([^,]+).*", r"==\1", requirement)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--lowest", action="store_true", help="pin each at its lower bound")
    arguments = parser.parse_args()
    lines = requirements(*arguments.extras)
    print(*(map(lowest, lines) if arguments.lowest else lines), sep="\n")
