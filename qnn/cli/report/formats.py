"""The figures of a comparison as text, for the terminal and for the page."""

import math

from qnn.ptq.accuracy.causes import Cause
from qnn.ptq.accuracy.comparison import Comparison, Difference

COLUMNS = ("op", "type", "SNR", "drop", "clipped", "max error")
CAUSE_COLUMNS = ("layer", "op", "share", "cure")


def decibels(value: float | None) -> str:
    if value is None or math.isinf(value):
        return "-" if value is None else str(value)
    return f"{value:z.1f} dB"


def cells(each: Difference) -> tuple[str, ...]:
    return (
        each.kind,
        each.qtype.dtype.name if each.qtype else "float",
        decibels(each.snr),
        decibels(each.drop),
        f"{each.clipped:.3%}",
        f"{each.max_error:.3g}",
    )


def cause_cells(cause: Cause) -> tuple[str, ...]:
    return cause.name, cause.kind, f"{cause.share:.0%}", cause.cure


def summary(found: Comparison) -> list[tuple[str, str]]:
    rows = []
    if found.agreement is not None:
        rows.append(("top-1 agreement", f"{found.agreement:.1%}"))
    if found.accuracy is not None:
        rows.append(("top-1 accuracy", "{:.1%} -> {:.1%}".format(*found.accuracy)))
    for each in found.outputs:
        figures = f"error {each.relative_error:.2%}, cosine {each.cosine:.4f}"
        rows.append((f"output {each.name}", f"SNR {decibels(each.snr)}, {figures}"))
    return rows
