"""The few HTML elements that the pages use. MarkupSafe escapes whatever is not `Markup`."""

from collections.abc import Iterable

from markupsafe import Markup

COLOURS = {"sick": "#cf222e", "recovered": "#9a6700", "not judged": "#6e7781", "healthy": "#1a7f37"}
"""By `Summary.status`."""


def tag(name: str, content: str | Iterable[str], attributes: str = "") -> Markup:
    """`name` and `attributes` are HTML, so they must never hold a user's text unescaped."""
    inside = content if isinstance(content, str) else Markup().join(content)
    return Markup(f"<{name} {attributes}".rstrip() + ">") + inside + Markup(f"</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, 'class="note"')


def prose(text: str) -> Markup:
    """
    >>> prose("Set `a<b`.")
    Markup('Set <code>a&lt;b</code>.')
    """
    parts = enumerate(text.split("`"))
    return Markup().join(tag("code", part) if place % 2 else part for place, part in parts)


def charts(figures: Iterable[Markup]) -> Markup:
    return tag("div", figures, 'class="charts"')


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    """Each cell knows its title, since a narrow screen has no room for columns."""
    titles = list(titles)
    labels = [Markup('data-title="{}"').format(title) for title in titles]
    lines = [[tag("th", title) for title in titles]]
    lines += [[tag("td", *cell) for cell in zip(row, labels, strict=True)] for row in rows]
    return tag("table", (tag("tr", line) for line in lines))
