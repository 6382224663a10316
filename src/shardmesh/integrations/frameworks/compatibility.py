"""Fails clearly where a framework has changed a private method that we rely on, or is asked for what we cannot do."""

import importlib.metadata
import inspect
from collections.abc import Mapping

_TESTED = {"accelerate": "1.16", "lightning": "2.6", "transformers": "5.27"}


def require_methods(owner: type, package: str, **methods: str) -> None:
    """Checks that `owner` has these methods, and that their parameters begin with these names, separated by spaces."""
    for name, expected in methods.items():
        method = getattr(owner, name, None)
        found = list(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found is None or found[: len(expected.split())] != expected.split():
            raise ImportError(
                f"shardmesh relies on {owner.__name__}.{name}({', '.join(expected.split())}), which {package} "
                f"{importlib.metadata.version(package)} has changed or lacks. "
                f'Install a version that it was tested with: pip install "{package}=={_TESTED[package]}.*"'
            )


def refuse(plug_in: str, given: Mapping[str, object], remedies: Mapping[str, str]) -> None:
    """Raises if any of the options that `remedies` names is set in `given`."""
    for option, remedy in remedies.items():
        if given.get(option):
            raise ValueError(f"{plug_in} cannot honour {option}. {remedy}")
