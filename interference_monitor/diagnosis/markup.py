"""HTML in which all text is escaped unless it is marked otherwise."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """Text that is already HTML."""

    __slots__ = ()


def tag(name: str, content: str | Iterable[str], attributes: str = "") -> Markup:
    inside = join([content] if isinstance(content, str) else content)
    return Markup(f"<{name} {attributes}".rstrip() + f">{inside}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, 'class="note"')


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    lines = [[tag("th", title) for title in titles]]
    lines += [[tag("td", cell) for cell in row] for row in rows]
    return tag("table", (tag("tr", line) for line in lines))


def join(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(part) for part in parts))
