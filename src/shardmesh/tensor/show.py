"""A terminal picture of which rank owns what."""

import itertools

import torch

from shardmesh.layout import Layout

# More bands than this, in either direction, are cut short.
_BANDS = 12


def show(layout: Layout, dtype: torch.dtype) -> None:
    """Prints a grid: the last sharded dimension across, and the other sharded ones down."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    ranks = dict(zip(layout.mesh.ranks, itertools.product(*map(range, layout.mesh.shape))))
    dims = sorted(layout.cutters)
    if len(dims) == 1 and len(layout.shape) > 1:
        dims = [dims[0], dims[0] + 1] if dims[0] == 0 else [0, dims[0]]
    owners = {dim: _owners(layout, dim, ranks) for dim in dims}
    columns = [[(dims[-1], span)] for span in owners[dims[-1]]] if dims else [[]]
    rows = list(itertools.islice(itertools.product(*([(d, s) for s in owners[d]] for d in dims[:-1])), _BANDS + 1))

    def heading(bands: list[tuple[int, tuple[int, int]]]) -> Text:
        return Text(", ".join(f"dim {dim} {start}:{stop}" for dim, (start, stop) in bands))

    pending = [p.op for p in layout.placements if p.is_partial()]  # type: ignore[attr-defined]
    headings = [Column(heading(column)) for column in columns[:_BANDS]]
    table = Table("", *headings, box=box.SQUARE, show_lines=True, show_header=bool(dims))
    for row in rows[:_BANDS]:
        cells = []
        for column in columns[:_BANDS]:
            held = sorted(set(ranks).intersection(*(owners[dim][span] for dim, span in (*row, *column))))
            text = f"rank{'s' * (len(held) > 1)} {', '.join(map(str, held))}"
            cells.append(Text(f"{pending[0]} of {text}" if pending else text, style=f"color({1 + held[0] % 6})"))
        table.add_row(heading(list(row)), *cells)
    console = Console()
    console.print(Text(f"{str(dtype).removeprefix('torch.')}{layout}"), table)
    if max(len(rows), len(columns)) > _BANDS:
        console.print(f"Only the first {_BANDS} bands are shown.")
    if empty := [rank for rank, coords in ranks.items() if not layout.local_shape_at(coords).numel()]:
        console.print(Text(f"Empty on ranks {', '.join(map(str, empty))}."))


def _owners(layout: Layout, dim: int, ranks: dict[int, tuple[int, ...]]) -> dict[tuple[int, int], set[int]]:
    owners: dict[tuple[int, int], set[int]] = {}
    for rank, coords in ranks.items():
        for span in layout.spans(dim, coords):
            owners.setdefault(span, set()).add(rank)
    return dict(sorted(owners.items()))
