"""Draws docs/performance.svg from the tables of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SECTIONS = {"CPU": "2 CPU cores", "CUDA": "H100"}


def ratios(page, section):
    """The ratio of each case that has a target, from the section's first table."""
    table = re.search(rf"^## {section}\n.*?((?:^\|[^\n]*\n)+)", page, re.MULTILINE | re.DOTALL)[1]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return {row[0]: float(row[-2].rstrip("×")) for row in rows if row[-1]}


def main():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    found = {label: ratios(page, section) for section, label in SECTIONS.items()}
    names = list(found["H100"])[::-1]
    plt.rcParams.update({"svg.hashsalt": "pullback", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(7, 7), layout="constrained")
    for (label, by_name), marker in zip(found.items(), "os", strict=True):
        axes.plot([by_name[name] for name in names], names, marker, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="PyTorch's time over ours")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
