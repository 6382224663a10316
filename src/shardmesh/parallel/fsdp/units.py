"""Divides a model into units: the modules whose parameters are gathered when they are called."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from torch import nn

from shardmesh._torch.autograd import own_parameters
from shardmesh.parallel.fsdp.config import FSDPConfig, Selector, matches, selectors

_LISTS = (nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Site:
    """One place where a module holds a parameter. A tied parameter has several."""

    name: str
    module: nn.Module
    attribute: str
    parameter: nn.Parameter
    always_gathered: bool


@dataclass(eq=False)
class Unit:
    name: str
    module: nn.Module
    is_block: bool
    sites: list[Site] = field(default_factory=list)


def find_units(model: nn.Module, config: FSDPConfig, stationary: Container[str] = ()) -> list[Unit]:
    """The blocks, named by `config.units` or found, and a unit for each other module that holds parameters.

    Each of the `stationary` modules is one unit, wherever it lies.
    """
    chosen, kept = selectors(config.units), selectors(config.always_gathered)
    _check_used("units", chosen, model)
    _check_used("always_gathered", tuple(item for item in kept if isinstance(item, str)), model)
    blocks = set(_repeated_blocks(model)) if config.units is None else set()
    units: dict[nn.Module, Unit] = {}

    def visit(name: str, module: nn.Module, inside: Unit | None, keep: bool, above: tuple[nn.Module, ...]) -> None:
        if module in above:
            return
        keep = keep or _any_matches(kept, name, module)
        # "layers.*" matches all that lies under a layer too, but means the layers.
        in_block = inside is not None and inside.is_block
        candidates = tuple(item for item in chosen if not (in_block and isinstance(item, str)))
        is_block = module in blocks or _any_matches(candidates, name, module)
        own = {key: value for key, value in own_parameters(module).items() if value is not None}
        unit = inside
        is_held = inside is not None and inside.name in stationary
        if not is_held and (is_block or name in stationary or (own and inside is None)):
            unit = units.setdefault(module, Unit(name, module, is_block))
        for attribute, parameter in own.items():
            assert unit is not None
            path = _join(name, attribute)
            is_kept = (keep or _any_matches(kept, path)) and unit.name not in stationary
            unit.sites.append(Site(path, module, attribute, parameter, is_kept))
        # The model's own parameters do not pull the rest of the model into their unit.
        below = None if module is model and not is_block else unit
        for child_name, child in module.named_children():
            visit(_join(name, child_name), child, below, keep, (*above, module))

    visit("", model, None, False, ())
    return [unit for unit in units.values() if unit.sites]


def find_blocks(model: nn.Module, config: FSDPConfig) -> list[nn.Module]:
    """The repeated blocks, or else the model itself."""
    return [unit.module for unit in find_units(model, config) if unit.is_block] or [model]


def _repeated_blocks(module: nn.Module, above: tuple[nn.Module, ...] = ()) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list, or beside others of their class."""
    children = _weighted_children(module)
    counts = Counter(type(child) for child in children)
    for child in children:
        if child in above:
            continue
        inner = list(_repeated_blocks(child, (*above, module)))
        repeats = counts[type(child)] > 1
        if isinstance(child, _LISTS) or (isinstance(child, nn.Sequential) and any(map(_weighted_children, inner))):
            yield from inner
        elif isinstance(module, _LISTS) or (repeats and isinstance(module, nn.Sequential)):
            yield child
        elif repeats and _weighted_children(child) and not any(map(_weighted_children, inner)):
            yield child  # block1, block2, ...; but an encoder and a decoder of one class hold the blocks
        else:
            yield from inner


def _weighted_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _any_matches(chosen: tuple[Selector, ...], name: str, module: nn.Module | None = None) -> bool:
    return any(matches(selector, name, module) for selector in chosen)


def _check_used(field: str, chosen: tuple[Selector, ...], model: nn.Module) -> None:
    if not chosen:
        return
    named: list[tuple[str, nn.Module | None]] = list(model.named_modules(remove_duplicate=False))
    if field == "always_gathered":
        named += [(name, None) for name, _ in model.named_parameters(remove_duplicate=False)]
    for selector in chosen:
        if not any(matches(selector, name, module) for name, module in named):
            raise unmatched(field, selector, [name for name, _ in named if name])


def unmatched(field: str, selector: Selector, names: list[str]) -> ValueError:
    shown = repr(selector) if isinstance(selector, str) else selector.__name__
    return ValueError(
        f"FSDPConfig.{field} has {shown}, which matches nothing in this model. "
        f"Its names begin: {', '.join(names[:8])}. Correct the entry or remove it."
    )


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
