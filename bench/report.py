"""The benchmark's tables, and its chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    name: str
    seconds: Sequence[float | None]  # lossd's first.
    ratio: float | None = None
    target: float | None = None
    target_is_most: bool = False  # Else it is the least.

    def misses(self) -> bool:
        if self.ratio is None or self.target is None:
            return False
        return self.ratio > self.target if self.target_is_most else self.ratio < self.target


@dataclass(frozen=True)
class Race:
    seconds: float
    best_form: str = ""
    best_seconds: float | None = None
    ratio: float | None = None
    ratio_to_default: float | None = None


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _milliseconds(seconds: Sequence[float | None]) -> list[str]:
    return ["" if each is None else f"{1000 * each:.2f}" for each in seconds]


class Report:
    def __init__(self, only: str, *, has_targets: bool) -> None:
        self._only = only
        self._has_targets = has_targets
        self._heading = ""
        self._rows: list[Row] = []

    def wants(self, name: str) -> bool:
        return self._only in name

    def start_table(self, *sides: str) -> None:
        """For `add`."""
        self.start_table_of("Work", *(f"{side}, ms" for side in sides), "Ratio", "Target")

    def start_table_of(self, title: str, *columns: str) -> None:
        """It is printed with its first row."""
        rule = "| --- |" + " ---: |" * len(columns)
        self._heading = f"\n| {' | '.join([title, *columns])} |\n{rule}\n"

    def start_races(self) -> None:
        """For `add_race`."""
        columns = "lossd, ms", "Best peer, ms", "Ratio", "Target", "Its form", "To default PyTorch"
        self.start_table_of("Work", *columns)

    def add(self, row: Row, *more: str) -> None:
        target = ""
        if self._has_targets and row.target is not None:
            target = (
                "at most " * row.target_is_most + f"{row.target:g}x" + ", missed" * row.misses()
            )
        self._print(row.name, *_milliseconds(row.seconds), _ratio(row.ratio), target, *more)
        self._rows.append(row)

    def add_race(self, name: str, race: Race, target: float | None) -> None:
        row = Row(name, [race.seconds, race.best_seconds], race.ratio, target)
        self.add(row, race.best_form, _ratio(race.ratio_to_default))

    def add_growth(self, name: str, seconds: Sequence[float], time: float, memory: float) -> None:
        self._print(
            name,
            *_milliseconds(seconds),
            *(f"{ratio:.1f}x" + ", over" * (round(ratio, 1) > 10) for ratio in (time, memory)),
        )

    def _print(self, *cells: str) -> None:
        print(f"{self._heading}| {' | '.join(cells)} |", flush=True)
        self._heading = ""

    def draw(self, path: Path) -> None:
        """A bar for each speed-up that has a target."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        bars = [
            (r.name, r.ratio, r.target)
            for r in reversed(self._rows)
            if r.ratio and r.target and not r.target_is_most
        ]
        if not bars:
            raise SystemExit("None of the work that ran has a target, so there is no chart.")
        names, ratios, targets = zip(*bars, strict=True)
        figure = Figure(figsize=(10, 1 + 0.3 * len(bars)), layout="constrained")
        axes = figure.subplots()
        colours = ["#4477aa" if ratio >= target else "#ee7733" for _, ratio, target in bars]
        axes.barh(names, ratios, color=colours)
        for row, (_, ratio, target) in enumerate(bars):
            axes.text(max(ratio, target), row, f"  {ratio:.2f}x", va="center")
        axes.scatter(targets, names, marker="|", s=200, color="black", label="Target", zorder=3)
        axes.set_xlabel("lossd's speed over its best peer's; orange misses its target")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1, y=0.01)
        axes.legend(loc="lower right")
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lossd"}):
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
