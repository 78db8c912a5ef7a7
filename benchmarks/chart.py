"""Draw the ratios of one or more runs of benchmarks.speed as a bar chart.

python -m benchmarks.chart ONE_THREAD.json TWO_THREADS.json > speed.svg
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

LEFT, TOP, PLOT, BAR, GAP = 250, 70, 460, 13, 10
COLOURS = ("#1f6fb2", "#e08a1e", "#3a9a5b", "#8a5fb5")


def text(x, y, words, style=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x, y, width, height, fill):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def ratios(report):
    found = {result["model"]: result["ratio"] for result in report["models"]}
    return found | {"geometric mean": report["summary"]["geometric_mean_ratio"]}


def draw(reports):
    series = [ratios(report) for report in reports]
    names = [
        *dict.fromkeys(r["model"] for each in reports for r in each["models"]),
        "geometric mean",
    ]
    limit = math.ceil(max(1.5, *(ratio or 0 for each in series for ratio in each.values())))
    unit, pitch = PLOT / limit, BAR * len(series) + GAP
    bottom = TOP + pitch * len(names)
    width, height = LEFT + PLOT + 50, bottom + 30
    parts = [
        box(0, 0, width, height, "white"),
        text(12, 22, "The fastest peer's time over qnn's (higher is better)", 'font-weight="bold"'),
        text(12, 40, f"{reports[0]['cpu']}, target {reports[0]['target']}", 'fill="#555"'),
    ]
    for tick in sorted({1, *range(0, limit + 1, math.ceil(limit / 8))}):
        parts.append(box(LEFT + tick * unit, TOP, 1, bottom - TOP, "#333" if tick == 1 else "#ddd"))
        parts.append(text(LEFT + tick * unit, bottom + 16, f"{tick}x", 'text-anchor="middle"'))
    for row, name in enumerate(names):
        parts.append(text(LEFT - 8, TOP + (row + 0.5) * pitch + 4, name, 'text-anchor="end"'))
    for index, (report, found) in enumerate(zip(reports, series, strict=True)):
        colour, x = COLOURS[index % len(COLOURS)], LEFT + 110 * index
        label = f"{report['threads']} thread{'s' * (report['threads'] > 1)}"
        parts += [box(x, 50, 10, 10, colour), text(x + 15, 59, label)]
        for row, name in enumerate(names):
            if ratio := found.get(name):
                y = TOP + row * pitch + GAP / 2 + index * BAR
                parts.append(box(LEFT, y, ratio * unit, BAR - 1, colour))
                parts.append(
                    text(LEFT + ratio * unit + 4, y + 10, f"{ratio:.2f}", 'font-size="11"')
                )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    print(draw([json.loads(path.read_text()) for path in parser.parse_args().reports]), end="")
