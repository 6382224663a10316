"""Takes part in `copy.deepcopy` through `__reduce_ex__`.

A module that holds the model and passes attributes on, as torch.compile's does, would find a `__deepcopy__` and take
it for its own. Its copy would then be the bare model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

Memo = dict[int, Any]


def reduced(original: object, deep: Callable[[Memo], Any]) -> tuple[Any, ...]:
    """What `original.__reduce_ex__` returns so that its deep copy is `deep(memo)`."""
    return _finish, (_Order(original, deep),)


def refuse() -> NoReturn:
    raise TypeError(
        "A model that FSDP has sharded cannot be pickled, and a part of it cannot be copied alone. "
        "Use sm.save, or copy.deepcopy of the whole model, or copy the part before sharding."
    )


@dataclass
class _Order:
    original: object
    deep: Callable[[Memo], Any]

    def __deepcopy__(self, memo: Memo) -> Any:
        return self.deep(memo)

    def __reduce__(self) -> NoReturn:
        refuse()


def _finish(found: Any) -> Any:
    if not isinstance(found, _Order):
        return found
    shallow = object.__new__(type(found.original))  # `copy.copy` hands the order over as it is
    vars(shallow).update(vars(found.original))
    return shallow
