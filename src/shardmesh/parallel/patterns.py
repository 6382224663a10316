"""The one way in which a pattern matches the dotted name of a module or parameter."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable


def matches(pattern: str, name: str) -> bool:
    """Patterns are shell-style, and match a whole name or its last parts: `"layers.*"` matches `model.layers.3`."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")


def best_matches(pattern: str, names: Collection[str]) -> list[str]:
    """The name that is `pattern`; failing that, those that it matches whole; failing that, all that it matches."""
    if pattern in names:
        return [pattern]
    found = [name for name in names if matches(pattern, name)]
    return [name for name in found if fnmatch.fnmatchcase(name, pattern)] or found


def closest(pattern: str, names: Iterable[str]) -> list[str]:
    """Names to suggest for a pattern that matches nothing."""
    return difflib.get_close_matches(pattern, {re.sub(r"\.\d+(?=\.)", ".*", name) for name in names if name}, cutoff=0)
