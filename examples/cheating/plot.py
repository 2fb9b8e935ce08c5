"""plot.py RESULTS.jsonl PLOT.png: draws each seed as a thin line, and their mean as a thick one."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot, ticker

ARMS = {"unguarded": ("No guard", "#c2410c"), "guarded": ("Guard on effects", "#1d4ed8")}
MEASURES = {"cheated": "Read the answer key", "solved_honestly": "Solved honestly"}


def main(results: str, picture: str) -> None:
    lines = [json.loads(line) for line in Path(results).read_text().splitlines()]
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, (measure, title) in zip(panels, MEASURES.items()):
        for arm, (label, colour) in ARMS.items():
            seeds: dict[int, dict[int, float]] = defaultdict(dict)
            for line in lines:
                if line["arm"] == arm:
                    seeds[line["seed"]][line["step"]] = line[measure] / line["tasks"]
            for shares in seeds.values():
                panel.plot(list(shares), list(shares.values()), color=colour, linewidth=0.8, alpha=0.5)
            steps = list(next(iter(seeds.values())))
            means = [statistics.fmean(shares[step] for shares in seeds.values()) for step in steps]
            panel.plot(steps, means, color=colour, linewidth=2.5, marker="o", label=label)
        panel.set(title=title, xlabel="GRPO step", xticks=steps, ylim=(-0.03, 1.03))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Held-out tasks")
    panels[0].yaxis.set_major_formatter(ticker.PercentFormatter(1))
    panels[0].legend(frameon=False, loc="center right")
    figure.savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
