"""The few HTML elements that the pages use. MarkupSafe escapes whatever is not `Markup`."""

from collections.abc import Iterable

from markupsafe import Markup


def tag(name: str, content: str | Iterable[str], attributes: str = "") -> Markup:
    """`name` and `attributes` are HTML, so they must never hold a user's text."""
    inside = content if isinstance(content, str) else Markup().join(content)
    return Markup(f"<{name} {attributes}".rstrip() + ">") + inside + Markup(f"</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, 'class="note"')


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    lines = [[tag("th", title) for title in titles]]
    lines += [[tag("td", cell) for cell in row] for row in rows]
    return tag("table", (tag("tr", line) for line in lines))
