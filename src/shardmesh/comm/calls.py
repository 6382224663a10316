"""What ranks must agree on in one collective, and what a reduction means."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import Any

import torch
import xxhash

TEXT_BYTES = 480
"""The most bytes that `Call.text` takes in UTF-8."""

WITH_GRAD = "with requires_grad"
"""In the header of a differentiable call, or of its backward."""
SAME_GRAPH = (
    "A collective's tensor must require grad on every rank or on none, and then every rank must run backward through "
    "its result, or none. Pass x.detach() if no gradient is wanted. Otherwise call requires_grad_() on a placeholder, "
    "and add 0 * result.sum() to a loss that does not use the result."
)


class ReduceOp(StrEnum):
    """How a reduction combines the ranks' values. For booleans, sum and max are "any"; product and min are "all"."""

    SUM = "sum"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"
    AVG = "avg"

    @classmethod
    def _missing_(cls, value: object) -> "ReduceOp":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"unknown reduce op {value!r}: use one of {', '.join(cls)}")


class Call:
    """The header of a collective. It is built once for each signature and then reused.

    Attributes:
        digest: A non-negative 63-bit number that is equal on two ranks when they made the same call.
        text: The call in words, which ranks exchange only after their digests differed.
        counts: Element counts, the same on every rank; each method of `Transport` says what they mean.
        nbytes: The size of the whole payload, the same on every rank: the larger of input and output.
        settled: Whether an earlier exchange has shown that every rank makes this call, so that it needs no check.
        cache: Where transports keep whatever they work out from this signature, each under keys of its own.
    """

    __slots__ = ("cache", "counts", "digest", "label", "name", "nbytes", "op", "root", "settled", "text")

    def __init__(
        self,
        name: str,
        detail: str = "",
        *,
        label: str = "",
        op: ReduceOp | None = None,
        root: int | None = None,
        counts: Sequence[Sequence[int]] = (),
        nbytes: int = 0,
    ) -> None:
        self.name, self.label, self.counts, self.nbytes = name, label, counts, nbytes
        self.op, self.root = op or ReduceOp.SUM, root or 0
        self.cache: dict[Any, Any] = {}
        self.settled = False
        arguments = ", ".join(filter(None, (op, None if root is None else f"root={root}")))
        words = (f"{name}({arguments})" if arguments else name, detail, label and f'for "{label}"')
        text = "  ".join(filter(None, words)).encode(errors="replace")
        self.digest = xxhash.xxh3_64_intdigest(text) >> 1
        if len(text) > TEXT_BYTES:  # The digest keeps apart calls that differ only in the part cut out.
            text = b"%b ... (#%08x) ... %b" % (text[:300], self.digest >> 31, text[-150:])
        self.text = text.decode(errors="ignore")

    def settle(self) -> None:
        """Marks a new call as settled. Ranks that skip a check and ranks that wait for it make different calls."""
        self.settled, self.digest = True, self.digest ^ 1
        self.text = f"settled {self.text}".encode()[:TEXT_BYTES].decode(errors="ignore")


def describe(dtype: torch.dtype, shape: Iterable[object]) -> str:
    """A tensor's type as errors show it: float32[2, 3]."""
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as errors show them: "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def tabulate(texts: Mapping[int, str]) -> str:
    """One indented line for each distinct text, with the ranks that it belongs to."""
    ranks: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        ranks.setdefault(text, []).append(rank)
    names = {text: name_ranks(members) for text, members in ranks.items()}
    width = max(map(len, names.values()))
    return "\n".join(f"  {name:{width}}  {text}" for text, name in names.items())


_COMBINE: dict[ReduceOp, Callable[..., torch.Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a reduction accumulates."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def fold(
    parts: Sequence[torch.Tensor], op: ReduceOp, out: torch.Tensor | None = None, count: int | None = None
) -> torch.Tensor:
    """The reduction of `parts`: in rank order, with half precision accumulated in float32.

    `out` may be one of the parts. `count` is what an average divides by, if the parts are sums already.
    """
    out = torch.empty_like(parts[0]) if out is None else out
    wide = widened(out.dtype)
    total = out if out.dtype == wide and len(parts) <= 2 else torch.empty_like(out, dtype=wide)
    result = parts[0] if parts[0].dtype == wide else total.copy_(parts[0])
    for part in parts[1:]:
        result = _COMBINE[op](result, part, out=total)
    if op is ReduceOp.AVG:
        return torch.div(result, count or len(parts), out=out)
    return out if result is out else out.copy_(result)
