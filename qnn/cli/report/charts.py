"""The page's charts, as inline SVG."""

import math
from collections.abc import Sequence

import numpy as np

from qnn.cli.report.formats import decibels
from qnn.cli.report.markup import Markup, tag
from qnn.ptq.accuracy.comparison import Difference

_BARS = 96


def _svg(width: int, height: int, label: str, *children: Markup) -> Markup:
    return tag("svg", *children, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def noise_chart(tensors: Sequence[Difference]) -> Markup:
    """The SNR of each tensor in execution order. A point links to the tensor's histogram."""
    left, right, top, bottom = 56, 990, 14, 226
    finite = [each.snr for each in tensors if math.isfinite(each.snr)] or [0.0]
    low, high = 10 * math.floor(min(finite) / 10), 10 * math.floor(max(finite) / 10) + 10
    step = 10 * math.ceil((high - low) / 80)

    def height(snr: float) -> float:
        return float(np.interp(min(max(snr, low), high), (low, high), (bottom, top)))

    marks = []
    for level in range(low, high + 1, step):
        y = height(level)
        marks.append(tag("line", x1=left, x2=right, y1=y, y2=y, class_="grid"))
        marks.append(tag("text", f"{level} dB", x=left - 8, y=y + 4, text_anchor="end"))
    xs = np.linspace(left + 10, right - 10, len(tensors)).tolist()
    points = [(x, height(each.snr)) for x, each in zip(xs, tensors, strict=True)]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    marks.append(tag("polyline", points=line, class_="trend"))
    for index, ((x, y), each) in enumerate(zip(points, tensors, strict=True)):
        hint = tag("title", f"{each.name}: {decibels(each.snr)}, {each.clipped:.3%} clipped")
        style = "exact" if each.snr == math.inf else "clips" if each.clipped > 1e-3 else "point"
        dot = tag("circle", hint, cx=x, cy=y, r=4 if len(tensors) < 120 else 2.5, class_=style)
        marks.append(tag("a", dot, href=f"#t{index}"))
    marks.append(tag("text", "input", x=left, y=bottom + 20))
    marks.append(tag("text", "output", x=right, y=bottom + 20, text_anchor="end"))
    return _svg(1000, 252, "Signal-to-noise ratio along the network", *marks)


def histogram_chart(each: Difference) -> Markup:
    """Counts on a logarithmic scale, over a band that shows the range of the tensor's type."""
    width, base = 300, 84
    histogram = each.histogram
    # An accumulator's range is vast, and would leave nothing else to see.
    chosen = each.qtype.real_range if each.qtype and each.qtype.dtype.itemsize < 4 else ()
    ends = (histogram.low, histogram.high, *chosen)
    low, high = min(ends), max(ends)
    margin = (high - low) / 50 or abs(high) or 1
    edges = np.linspace(low - margin, high + margin, _BARS + 1)
    counts = np.diff(histogram.below(edges) + histogram.zeros * (edges >= 0))
    heights = np.log1p(counts.clip(0)) / np.log1p(max(counts.max(), 1)) * (base - 6)
    marks = []
    if chosen:
        start, end = np.interp(chosen, edges[[0, -1]], (0, width)).tolist()
        marks.append(tag("rect", x=start, y=0, width=end - start, height=base, class_="range"))
    outline = "".join(
        f"V{base - bar:.1f}H{(index + 1) * width / _BARS:.1f}" for index, bar in enumerate(heights)
    )
    marks.append(tag("path", d=f"M0,{base}{outline}V{base}Z", class_="bars"))
    marks.append(tag("text", f"{low:.3g}", x=0, y=base + 14))
    marks.append(tag("text", f"{high:.3g}", x=width, y=base + 14, text_anchor="end"))
    if chosen:
        label = "range {:.3g} to {:.3g}".format(*chosen)
        marks.append(
            tag("text", label, x=width / 2, y=base + 14, text_anchor="middle", class_="key")
        )
    return _svg(width, base + 18, f"Histogram of {each.name}", *marks)
