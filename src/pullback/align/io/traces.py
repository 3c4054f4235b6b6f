"""The motion of a series, as a table and a plot."""

from pathlib import Path

import numpy as np

from pullback.align.geometry import Array, Grid, Matrix, nearest_rotation
from pullback.align.io.tables import write_table


class Trace:
    """Where the middle of the fixed image is in each frame, and how far that has turned.

    Lengths are along the world's axes if they are in mm, and otherwise in the frame's pixels.
    """

    def __init__(self, fixed: Grid, moving: Grid, *, is_in_mm: bool) -> None:
        self.fixed, self.unit = fixed, "mm" if is_in_mm else "px"
        self.to_units = np.eye(fixed.rank + 1) if is_in_mm else moving.from_world
        self.matrices: list[Matrix] = []
        self.similarities: list[float] = []
        self.warnings: list[str] = []

    def add(self, matrix: Matrix, similarity: float, warning: str) -> None:
        self.matrices.append(matrix)
        self.similarities.append(similarity)
        self.warnings.append(warning)

    def shifts(self) -> dict[str, Array]:
        moves = np.array(self.matrices) - np.eye(self.fixed.rank + 1)
        shifts = self.to_units @ moves @ np.append(self.fixed.centre, 1)
        return {f"{axis}_{self.unit}": x for axis, x in zip("xyz", shifts.T[:-1], strict=False)}

    def turns(self) -> dict[str, Array]:
        """From x towards y; in space, about x, then y, then z."""
        turn = np.moveaxis(nearest_rotation(np.array(self.matrices)[:, :-1, :-1]), 0, -1)
        angles = {"turn_deg": np.arctan2(turn[1, 0], turn[0, 0])}
        if self.fixed.rank == 3:
            angles = {
                "turn_x_deg": np.arctan2(turn[2, 1], turn[2, 2]),
                "turn_y_deg": -np.arcsin(turn[2, 0].clip(-1, 1)),
                "turn_z_deg": angles["turn_deg"],
            }
        return {name: np.degrees(values) for name, values in angles.items()}

    def steps(self) -> dict[str, Array]:
        """The mean motion since the frame before, of points halfway to the corners."""
        points = (self.fixed.corners() + np.append(self.fixed.centre, 1)[:, None]) / 2
        places = self.to_units @ np.array(self.matrices) @ points
        steps = np.linalg.norm(np.diff(places, axis=0, prepend=places[:1]), axis=1).mean(1)
        return {f"step_{self.unit}": steps}

    def write_table(self, interval: float | None, path: Path) -> None:
        numbers = np.arange(len(self.matrices))
        columns = {"frame": numbers} | ({"time_s": numbers * interval} if interval else {})
        measures = self.shifts() | self.turns() | self.steps()
        columns |= {name: values.round(6) for name, values in measures.items()}
        columns["similarity"] = np.round(self.similarities, 4)
        cells = [*(values.tolist() for values in columns.values()), self.warnings]
        write_table(path, [[*columns, "warning"], *zip(*cells, strict=True)])

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        panels = {
            f"shift, {self.unit}": self.shifts(),
            "turn, degrees": self.turns(),
            "similarity": {"similarity": np.array(self.similarities)},
        }
        figure = Figure(figsize=(10, 6.5))
        figure.subplots_adjust(0.08, 0.08, 0.85, 0.97, hspace=0.12)
        for axes, (label, lines) in zip(
            figure.subplots(3, sharex=True), panels.items(), strict=True
        ):
            for name, values in lines.items():
                axes.plot(values, label=name, linewidth=1)
            axes.set(ylabel=label)
            axes.spines[["top", "right"]].set_visible(False)
            if len(lines) > 1:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        if doubted := np.flatnonzero(self.warnings).tolist():
            axes.plot(doubted, np.take(self.similarities, doubted), "x", color="firebrick")
        axes.set(xlabel="frame")
        axes.xaxis.get_major_locator().set_params(integer=True)
        figure.savefig(path, format="png", dpi=100, pil_kwargs={"compress_level": 3})
