"""The comparison's results, as a Markdown table and as a picture."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from quality.tasks import Recipe
from quality.trainers import Run

TOLERANCE = 0.01
LABELS = {
    "full": "zerort, full",
    "compact": "zerort, compact",
    "deepspeed": "DeepSpeed, BF16 state",
    "torchao": "torchao, 8-bit AdamW",
}
COLORS = {"full": "#1a2230", "compact": "#f0592b", "deepspeed": "#2f6fc1", "torchao": "#3a9d8a"}
REDUCED = [trainer for trainer in LABELS if trainer != "full"]


@dataclass
class Comparison:
    """Every trainer's run of one task."""

    recipe: Recipe
    seed: int
    runs: dict[str, Run]

    def gap(self, trainer: str) -> float:
        return self.runs[trainer].held_out / self.runs["full"].held_out - 1

    def curve(self, trainer: str) -> list[float]:
        """The loss's running mean, over a tenth of the run or half of the steps so far."""
        losses, window = self.runs[trainer].losses, self.recipe.steps // 10
        ends = range(1, len(losses) + 1)
        return [fmean(losses[max(end // 2, end - window) : end]) for end in ends]


def table(comparisons: list[Comparison]) -> str:
    lines = [f"| held-out loss | {' | '.join(LABELS.values())} |", "|---|" + "--:|" * len(LABELS)]
    for each in comparisons:
        cells = [f"{each.recipe.title}, seed {each.seed}", f"{each.runs['full'].held_out:.4f}"]
        cells += [f"{each.runs[one].held_out:.4f} ({each.gap(one):+.2%})" for one in REDUCED]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_row(row: list[Axes], seeds: list[Comparison]) -> None:
    curves, gaps, ends = row
    steps = range(1, seeds[0].recipe.steps + 1)
    for trainer, color in COLORS.items():
        style = (0, (4, 3)) if trainer == "compact" else "-"  # It would hide the line beneath.
        mean = [fmean(step) for step in zip(*(each.curve(trainer) for each in seeds), strict=True)]
        on_top = 3 if trainer == "compact" else 2
        curves.plot(steps, mean, color=color, linestyle=style, label=LABELS[trainer], zorder=on_top)
    for place, trainer in enumerate(REDUCED):
        for each in seeds:
            pairs = zip(each.curve(trainer), each.curve("full"), strict=True)
            gap = [loss / full - 1 for loss, full in pairs]
            gaps.plot(steps, gap, color=COLORS[trainer], linewidth=1.2, zorder=5 - place)
            ends.plot(place, each.gap(trainer), "o", color=COLORS[trainer], alpha=0.8)
    curves.set(xlabel="step", ylabel=seeds[0].recipe.title)
    gaps.set(xlabel="step")
    ends.set_xticks(range(len(REDUCED)), [LABELS[one].replace(", ", ",\n") for one in REDUCED])
    ends.set_xlim(-0.5, len(REDUCED) - 0.5)
    for axes in (gaps, ends):
        axes.axhspan(-TOLERANCE, TOLERANCE, color="#eef1f5", zorder=0)
        axes.axhline(0, color=COLORS["full"], linewidth=0.8, zorder=1)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))


def draw(comparisons: list[Comparison], file: Path) -> None:
    recipes = list(dict.fromkeys(each.recipe for each in comparisons))
    figure = Figure(figsize=(11, 6), layout="constrained")
    rows = figure.subplots(len(recipes), 3)
    for row, recipe in zip(rows, recipes, strict=True):
        draw_row(row, [each for each in comparisons if each.recipe == recipe])
    titles = ["Training loss", "Its distance from full precision", "Held-out loss: final distance"]
    for axes, title in zip(rows[0], titles, strict=True):
        axes.set_title(title)
    rows[0][0].legend(frameon=False)
    figure.savefig(file, dpi=130)
