#!/usr/bin/env python
"""Plot a product's time against size, from lines of a name and `fulqrum-gpu bench --json`.

Names that share their first word are joined by a line. docs/sizes.png is drawn this way.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    series, cards = defaultdict(list), set()
    for line in args.results.read_text().splitlines():
        facts = json.loads(line[line.index("{") :])
        series[line.split()[0]].append((facts["dimension"], 1e3 * facts["product_seconds"]))
        cards.add(facts["hardware"])
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in series.items():
        style = "o-" if len(points) > 1 else "s"
        axes.loglog(*zip(*sorted(points), strict=True), style, label=name)
    axes.set(xlabel="determinants", ylabel="one product (ms)", title=", ".join(sorted(cards)))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
