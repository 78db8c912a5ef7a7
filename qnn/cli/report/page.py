"""One self-contained page: no script, and nothing that it fetches."""

from importlib import resources
from pathlib import Path

from qnn.cli.report import charts, formats
from qnn.cli.report.markup import Markup, tag
from qnn.ptq.accuracy.comparison import Comparison, Difference
from qnn.ptq.source.naming import short_name

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_RANKED_AT_FIRST, _CAUSES = 15, 8


def render(found: Comparison, first: str, second: str) -> str:
    title = f"{Path(second).name} against {Path(first).name}"
    style = Markup(resources.files(__package__).joinpath("page.css").read_text("utf-8"))
    facts = [
        ("samples", str(found.samples)),
        *formats.summary(found),
        ("first layer that differs", found.first_difference or "none"),
    ]
    places = {id(each): index for index, each in enumerate(found.tensors)}
    rows = [_row(each, places[id(each)]) for each in found.ranking]
    rest = rows[_RANKED_AT_FIRST:]
    body = tag(
        "body",
        tag("h1", title),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in facts)),
        *(_causes(found) if found.causes else ()),
        tag("h2", "Error along the network"),
        tag(
            "p",
            "The signal-to-noise ratio (SNR) of each tensor; higher is better. An orange point "
            "clips more than 0.1% of its values, and a hollow one has no error.",
        ),
        charts.noise_chart(found.tensors),
        tag("h2", "Noisiest tensors"),
        tag("p", "The drop is the SNR lost since the tensors that this one is computed from."),
        _table(rows[:_RANKED_AT_FIRST]),
        tag("details", tag("summary", f"{len(rest)} more"), _table(rest)) if rest else "",
        tag("h2", "Histograms"),
        tag(
            "p",
            "The first model's values, with counts on a logarithmic scale. The band is the range "
            "that was chosen. Before a ReLU or a max pool, it covers only what gets through.",
        ),
        tag("div", *(_card(each, at) for at, each in enumerate(found.tensors)), class_="cards"),
    )
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _causes(found: Comparison) -> list[Markup]:
    cells = map(formats.cause_cells, found.causes[:_CAUSES])
    rows = [tag("tr", *(tag("td", cell) for cell in row)) for row in cells]
    return [
        tag("h2", "Layers that add the most noise"),
        tag("p", "Each one's share of all that layers add, and the option that would remove it."),
        _table(rows, formats.CAUSE_COLUMNS),
    ]


def _table(rows: list[Markup], columns: tuple[str, ...] = ("tensor", *formats.COLUMNS)) -> Markup:
    header = tag("tr", *(tag("th", name) for name in columns))
    return tag("div", tag("table", header, *rows), class_="scrolls")


def _row(each: Difference, index: int) -> Markup:
    link = tag("a", short_name(each.name), href=f"#t{index}", title=each.name)
    return tag("tr", *(tag("td", cell) for cell in (link, *formats.cells(each))))


def _card(each: Difference, index: int) -> Markup:
    kind, dtype, snr, _, clipped, _ = formats.cells(each)
    caption = tag(
        "figcaption",
        tag("b", short_name(each.name), title=each.name),
        f"{kind}, {dtype}, SNR {snr}, {clipped} clipped",
    )
    return tag("figure", caption, charts.histogram_chart(each), id=f"t{index}")
