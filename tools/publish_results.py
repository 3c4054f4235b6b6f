"""Publishes what the benchmarks wrote: `python tools/publish_results.py [FILE...]`.

It adds each file, by default out/results.json, to docs/results.json, and makes the manual's tables
and plot from that. A table follows a comment that names its parts, such as
`<!-- results: bridge cuda; bridge cpu: Ratio as CPU -->`: a whole table, or one of its columns
under another heading. The first part decides the rows.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.results import LATEST, PUBLISHED, add_results, case_of, heading, line, read_results

TABLE = re.compile(r"<!-- results: (.*) -->\n(?:\|.*\n)*(?:\n\*Measured on .*\n)?")
PLOTTED = {"2 CPU cores": "kernels cpu", "H100": "kernels cuda"}


def columns(part, results):
    """Each heading that `part` asks for, with its cell for each case."""
    name, column, title = re.fullmatch(r"(.*?)(?:: (.*) as (.*))?", part).groups()
    rows = results[name]["rows"]
    titles = {column: title} if column else {key: key for key in [*rows[0]][1:]}
    return {new: {case_of(row): row.get(old, "") for row in rows} for old, new in titles.items()}


def table(parts, results):
    """Nothing, until it has been measured."""
    if parts[0].partition(":")[0] not in results:
        return ""
    sources = [results[part.partition(":")[0]] for part in parts]
    cells = {key: value for part in parts for key, value in columns(part, results).items()}
    cases = [case_of(row) for row in sources[0]["rows"]]
    lines = [line([case, *(found.get(case, "") for found in cells.values())]) for case in cases]
    machines = "; and on ".join(dict.fromkeys(source["machine"] for source in sources))
    top = heading([next(iter(sources[0]["rows"][0])), *cells])
    return "\n".join([top, *lines, f"\n*Measured on {machines}.*\n"])


def filled(page, results):
    return TABLE.sub(
        lambda m: f"<!-- results: {m[1]} -->\n{table(m[1].split('; '), results)}", page
    )


def plot(results, path):
    """The ratio of each case that has a target."""
    import matplotlib.pyplot as plt

    found = {
        label: {
            x["Case"]: float(x["Ratio"].rstrip("×")) for x in results[name]["rows"] if x["Target"]
        }
        for label, name in PLOTTED.items()
    }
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
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    for path in map(Path, sys.argv[1:] or [LATEST]):
        add_results(PUBLISHED, read_results(path))
    results = read_results(PUBLISHED)
    for page in PUBLISHED.parent.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    plot(results, PUBLISHED.parent / "performance.svg")


if __name__ == "__main__":
    main()
