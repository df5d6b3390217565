"""Digests of the code that a run rests on, which keep runs of different code out of one study.

No revision number is kept by hand, since one that somebody forgets to raise would mix runs.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("interference_monitor", "interference_sb3", "stable_baselines3", "gymnasium")
"""They hold the algorithms, the tasks and the figures."""
_REFERENCE = re.compile(r"([\w.]+):[A-Za-z_]")


def digest_of_text(source: str | bytes) -> str:
    """Comments and layout do not count."""
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()


def digest_of_module(name: str) -> str | None:
    """Of one Python file, or of all in a package. None if there are none."""
    spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    file = Path(str(spec.origin))
    if not spec.submodule_search_locations:
        return digest_of_text(file.read_bytes())
    digest = hashlib.sha256()  # Parsing a whole package would take seconds.
    for each in sorted(file.parent.rglob("*.py"), key=Path.as_posix):
        digest.update(each.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def sources_of(
    values: Iterable[object], digest: Callable[[str], str | None] = digest_of_module
) -> dict[str, str]:
    """Digests of our packages, and of each imported module that a value names as `module:Name`."""
    references = (_REFERENCE.match(value) for value in values if isinstance(value, str))
    named = {found[1] for found in references if found and found[1] in sys.modules}
    others = sorted(name for name in named if name.partition(".")[0] not in _PACKAGES)
    return {name: found for name in (*_PACKAGES, *others) if (found := digest(name))}


def differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """The modules whose code differs. A run that noted none is from another version of ours.

    >>> differences({"a": "1", "b": "2"}, {"b": "3", "c": "4"})
    ['b']
    """
    if not theirs:
        return [_PACKAGES[0]]
    return [name for name, digest in theirs.items() if ours.get(name, digest) != digest]
