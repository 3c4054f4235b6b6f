"""The rows of the table of ops, one module for each family."""

import importlib
import pkgutil

CASES = [
    row
    for module in pkgutil.iter_modules(__path__)
    for row in importlib.import_module(f"cases.{module.name}").CASES
]
assert len({row.name for row in CASES}) == len(CASES), "names must be distinct"
