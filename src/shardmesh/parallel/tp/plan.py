"""`TensorParallelPlan`: from a model and a number of ranks, where each weight lies. Deciding changes nothing."""

import dataclasses
import fnmatch
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum

from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from shardmesh._display import plain_text
from shardmesh.layout import Shard
from shardmesh.parallel.experts_finding import Form, Mixture, find_mixtures
from shardmesh.parallel.patterns import best_matches, closest
from shardmesh.parallel.tp import modules, quantised
from shardmesh.parallel.tp.experts import expert_shards
from shardmesh.parallel.tp.finding import SHARED_KV, Split, by_heads, find_blocks
from shardmesh.tensor import DTensor


class Kind(Enum):
    """What a style does, and its names in transformers."""

    COLUMN = ("colwise", "packed_colwise", "unit_colwise", "local_colwise")
    GATHERED_COLUMN = ("colwise_gather_output", "colwise_rep")
    ROW = ("rowwise", "rowwise_split_input", "rowwise_rep", "packed_rowwise", "unit_rowwise", "local_rowwise")
    EMBEDDING = ("embedding_rowwise", "embedding_colwise")
    EXPERTS = ("moe_tp_experts", "ep_dispatch_experts", "grouped_gemm")
    SEQUENCE = ("sequence_parallel",)
    # The gradient sums and reductions that these names ask for happen by themselves.
    REPLICATE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "all_reduce", "local_params")


KINDS = {style: kind for kind in Kind for style in kind.value}
_COLUMNS = (Kind.COLUMN, Kind.GATHERED_COLUMN)
# The share of a model's bytes that may stay whole with no notice.
_MOSTLY_SPLIT = 1 / 5

# The mixture that each module with stacked experts belongs to. Experts that are modules of their own are split as MLPs.
_Stacks = Mapping[nn.Module, Mixture]


class TensorParallelPlan(Mapping[str, str]):
    """What `parallelize` does with `plan` on this many ranks. It maps module names to styles, and prints as a table.

    Attributes:
        placements: The `Shard` of each parameter that is split, under each of its names. The others are replicated.
        layers: The style of each module that computes differently; inside a PEFT wrapper, its layers are named.
        mixtures: The blocks that compute with stacks of experts by DTensor arithmetic. Their results are made plain.
        notice: What stays whole, if that is more than a fifth of the model's bytes, and otherwise "".
    """

    def __init__(self, model: nn.Module, ranks: int, plan: Mapping[str, str] | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Tensor parallelism splits an nn.Module, but got {type(model).__name__}.")
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(key, str) for key in plan)):
            raise TypeError(f'A plan maps name patterns to styles, as in {{"*.up_proj": "colwise"}}; got {plan!r}.')
        if operator.index(ranks) < 1:
            raise ValueError(f"A plan needs at least one rank, not {ranks}.")
        self.ranks = ranks
        self.placements: dict[str, Shard] = {}
        self.layers: dict[str, str] = {}
        self.mixtures: dict[str, Mixture] = {}
        self._splits: dict[str, Split] = {}
        named = dict(model.named_modules(remove_duplicate=False))
        mixtures = [mixture for mixture in find_mixtures(model) if mixture.form is not Form.SEPARATE]
        stacks = {named[name]: mixture for mixture in mixtures for name in mixture.holders}
        asked = _declared(named, stacks) if plan is None else _requested(named, stacks, plan)
        chosen, found = {}, {}
        experts = [dict.fromkeys(mixture.holders, _experts_split(mixture)) for mixture in mixtures]
        for block in (*find_blocks(model, ranks), *experts):
            # A block is a guess, and a plan that runs one of its layers the other way knows better.
            if all(_is_compatible(asked[name], split.style) for name, split in block.items() if name in asked):
                found.update(block)
        for name, style in asked.items():
            if name not in found:
                chosen[name] = _unaided(named, stacks, name, style, ranks)
            elif plan is not None and found[name].style != "replicate":
                chosen[name] = dataclasses.replace(found[name], style=style)
            else:
                chosen[name] = found[name]
        chosen = {**found, **chosen} if plan is None else chosen
        self._place(named, stacks, {name: chosen[name] for name in named if name in chosen})
        if not (self.layers or self.placements):
            raise ValueError(_nothing_to_split(model, plan))
        parameters = {name: p for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)}
        self._shapes = {name: p.shape for name, p in parameters.items()}
        self._widths = list(self._traffic(named, stacks))
        self.notice = self._notice(type(model).__name__, parameters)

    def collectives(self, tokens: int) -> list[tuple[str, int]]:
        """The (operation, elements) that activations cost in one forward and backward over this many tokens.

        It assumes that sibling column layers read one input, and leaves out what is small, such as a loss's sums.
        Sequence parallelism turns an all-reduce into a reduce-scatter and an all-gather, which move as much.
        """
        return [(operation, tokens * width) for operation, width in self._widths]

    def _notice(self, title: str, parameters: Mapping[str, Tensor]) -> str:
        sizes = {name: p.numel() * p.element_size() for name, p in parameters.items()}
        whole, total = Counter[str](), sum(sizes.values())
        for name in sizes.keys() - self.placements.keys():
            whole[_pattern(name)] += sizes[name]
        if self.ranks == 1 or whole.total() <= _MOSTLY_SPLIT * total:
            return ""
        largest = sorted(whole, key=lambda name: (-whole[name], name))
        listed = [f"{name} ({whole[name] / total:.0%})" for name in largest[:5]]
        if len(largest) > 5:
            listed.append(f"{len(largest) - 5} smaller ones")
        return (
            f"Tensor parallelism leaves {whole.total() / total:.0%} of this {title}'s bytes whole on "
            f"each of its {self.ranks} ranks: {', '.join(listed)}. Name more linear layers in a plan, or shard with "
            "FSDP, which divides every weight."
        )

    def _traffic(self, named: dict[str, nn.Module], stacks: _Stacks) -> Iterator[tuple[str, int]]:
        read = set()
        for mixture in self.mixtures.values():
            yield from [("all_reduce", mixture.width)] * 2
        for name, style in self.layers.items():
            kind, layer = KINDS[style], named[name]
            if kind is Kind.EMBEDDING:
                yield "all_gather" if style == "embedding_colwise" else "all_reduce", modules.features(layer)[0]
            elif kind is Kind.EXPERTS:
                yield from [("all_reduce", stacks[layer].width)] * 2
            elif kind is Kind.ROW:
                yield "all_reduce", modules.features(layer)[1]
            elif kind in _COLUMNS:
                inputs, outputs = modules.features(layer)
                if (source := (name.removesuffix(".base_layer").rpartition(".")[0], inputs)) not in read:
                    read.add(source)
                    yield "all_reduce", inputs
                if kind is Kind.GATHERED_COLUMN:
                    yield "all_gather", outputs
        for name, split in self._splits.items():
            if split.note.endswith(SHARED_KV):
                yield "all_reduce", modules.features(named[name])[1]

    def _place(self, named: dict[str, nn.Module], stacks: _Stacks, chosen: dict[str, Split]) -> None:
        # By identity, since tied weights are one tensor. None pins a weight that the plan wants whole.
        shards: dict[int, Shard | None] = {}
        for name, split in chosen.items():
            if split.style == "replicate":
                shards.update(dict.fromkeys(map(id, named[name].parameters())))
        for name, split in chosen.items():
            kind = KINDS[split.style]
            self._splits[name] = split
            if kind is Kind.SEQUENCE:
                self.layers[name] = split.style
            elif kind is Kind.EXPERTS:
                mixture = stacks[modules.base_of(named[name])]
                weights = {key: named[""].get_parameter(key) for key in mixture.weights}
                for key, placement in expert_shards(mixture, weights, self.ranks).items():
                    shards.setdefault(id(weights[key]), placement)
                if mixture.form is Form.ROUTED:
                    self.layers[mixture.holders[0]] = split.style
                else:
                    self.mixtures[mixture.block] = mixture
            elif kind is not Kind.REPLICATE:
                factor = "lora_B" if kind in _COLUMNS else "lora_A" if kind is Kind.ROW else ""
                for part, layer in modules.parts_of(name, named[name], factor):
                    own = split
                    if kind is Kind.ROW and quantised.needs_whole_inputs(layer):
                        own = Split("colwise_gather_output")
                    wanted = _shards(layer, own, self.ranks)
                    if any(shards.get(key, shard) != shard for key, shard in wanted.items()):
                        self._splits[name] = Split("replicate", "follows the weight that it is tied to")
                    else:
                        shards.update(wanted)
                        self.layers[part] = own.style
        for name, module in named.items():
            for key, parameter in module.named_parameters(name, recurse=False, remove_duplicate=False):
                if shard := shards.get(id(parameter)):
                    self.placements[key] = shard
                    if name not in self.layers and modules.is_embedding(module):
                        self.layers[name] = "embedding_colwise" if shard.dim else "embedding_rowwise"
                        self._splits[name] = Split(self.layers[name], "tied")

    def __getitem__(self, name: str) -> str:
        return self._splits[name].style

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def __rich__(self) -> Table:
        rows: dict[tuple[str, ...], list[str]] = {}
        for name, shape in self._shapes.items():
            owner = name.rpartition(".")[0]
            # Only experts have split weights below the module that the plan names.
            style = self.layers.get(owner, "moe_tp_experts" if name in self.placements else "replicate")
            split = self._splits.get(owner) or Split(style)
            parts = "whole"
            if shard := self.placements.get(name):
                lengths = [sum(column) for column in zip(*shard.cut(shape[shard.dim], self.ranks))]
                listed = f"{self.ranks} × {lengths[0]}" if len(set(lengths)) == 1 else " + ".join(map(str, lengths))
                parts = f"dim {shard.dim}: {listed}"
            rows.setdefault((_pattern(name), str(list(shape)), split.style, parts, split.note), []).append(name)
        title = f"Tensor parallelism on {self.ranks} ranks"
        table = Table("parameter", "shape", "style", "split", "", title=title, title_justify="left", box=None)
        table.caption, table.caption_justify = Text(self.notice), "left"
        for (pattern, *cells), names in rows.items():
            table.add_row(*map(Text, (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *cells)))
        return table

    def __repr__(self) -> str:
        return plain_text(self)


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _experts_split(mixture: Mixture) -> Split:
    return Split("moe_tp_experts", f"{mixture.count} experts" + ("" if mixture.form is Form.ROUTED else ", each split"))


def _requested(named: dict[str, nn.Module], stacks: _Stacks, plan: Mapping[str, str]) -> dict[str, str]:
    """The style of each module that the user's plan names. A later pattern overrides an earlier one."""
    asked = {}
    for pattern, style in plan.items():
        if not isinstance(style, str) or style not in KINDS:
            raise ValueError(f"The plan gives {pattern!r} the style {style!r}. Use one of: {', '.join(KINDS)}.")
        names = _matches(named, pattern)
        if not names:
            close = closest(pattern, named)
            raise ValueError(f"The plan's pattern {pattern!r} matches no module. The closest names are {close}.")
        suitable = [name for name in names if _suits(named[name], stacks, style)]
        if not suitable:
            module = named[names[0]]
            if any(isinstance(p, DTensor) for p in module.parameters()):
                raise ValueError(f"{names[0]!r} is sharded already. Call parallelize once, and before FSDP.")
            raise ValueError(
                f"The style {style!r} does not fit {names[0]!r}, a {type(module).__name__}. Name linear layers, "
                "embeddings or stacked experts whose weights are ordinary floating-point parameters."
            )
        asked.update(dict.fromkeys(suitable, style))
    return asked


def _declared(named: dict[str, nn.Module], stacks: _Stacks) -> dict[str, str]:
    """What the model's own `tp_plan` says. It is written for a family of models, so not all of it need apply."""
    asked: dict[str, str] = {}
    for prefix, module in named.items():
        plan = module.tp_plan if hasattr(type(module), "tp_plan") else vars(module).get("tp_plan")
        for pattern, style in plan.items() if isinstance(plan, Mapping) else ():
            if isinstance(style, str) and style in KINDS:
                for name in fnmatch.filter(named, f"{prefix}.{pattern}" if prefix else pattern):
                    if _suits(named[name], stacks, style):
                        asked.setdefault(name, style)
    return asked


def _matches(named: dict[str, nn.Module], pattern: str) -> list[str]:
    """The modules with this name; failing that, whose names end with it; failing that, that own such a parameter."""
    owners = {key: name for name, module in named.items() for key, _ in module.named_parameters(name, recurse=False)}
    return best_matches(pattern, named) or [owners[key] for key in best_matches(pattern, owners)]


def _suits(module: nn.Module, stacks: _Stacks, style: str) -> bool:
    kind, base = KINDS[style], modules.base_of(module)
    if kind in (Kind.SEQUENCE, Kind.REPLICATE):
        return True
    if base in stacks:
        return kind is not Kind.EMBEDDING
    if modules.is_embedding(base):
        return kind is not Kind.EXPERTS
    return modules.is_linear(base) and kind in (*_COLUMNS, Kind.ROW)


def _is_compatible(asked: str, found: str) -> bool:
    kinds = {KINDS[asked], KINDS[found]}
    return (
        asked == found
        or kinds <= set(_COLUMNS)
        or kinds == {Kind.ROW}
        or kinds == {Kind.REPLICATE}
        or (found, asked[-7:]) == ("replicate", "colwise")
    )


def _unaided(named: dict[str, nn.Module], stacks: _Stacks, name: str, style: str, ranks: int) -> Split:
    """The split of a layer that belongs to no known block: by whole heads, if its parent has heads."""
    kind, layer = KINDS[style], modules.base_of(named[name])
    if kind in (Kind.SEQUENCE, Kind.REPLICATE, Kind.EMBEDDING):
        return Split(style)
    if layer in stacks:
        return _experts_split(stacks[layer])
    if modules.is_embedding(layer):
        return Split("embedding_rowwise" if kind is Kind.ROW else "embedding_colwise")
    if style.startswith("packed"):
        return Split(style, segments=(1, 1))
    parent = named[name.rpartition(".")[0]]
    if re.search("attention|attn", type(parent).__name__, re.IGNORECASE):
        heads = modules.head_count(parent, modules.features(layer)[kind is not Kind.ROW])
        if heads and heads > 1:
            return Split(style, f"{heads} heads", by_heads(heads, ranks))
    return Split(style)


def _shards(layer: nn.Module, split: Split, ranks: int) -> dict[int, Shard]:
    kind = KINDS[split.style]
    if kind is Kind.EMBEDDING:
        return {id(layer.weight): Shard(int(split.style == "embedding_colwise"))}
    shard = Shard(int((kind is Kind.ROW) != modules.is_transposed(layer)), split.sizes, split.segments)
    weights = (
        quantised.shards_of_parts(layer, shard, ranks) if quantised.is_quantised(layer) else {id(layer.weight): shard}
    )
    if kind is Kind.ROW or layer.bias is None:
        return weights
    return {**weights, id(layer.bias): shard.moved(0)}


def _nothing_to_split(model: nn.Module, plan: Mapping[str, str] | None) -> str:
    name = type(model).__name__
    if any(isinstance(p, DTensor) for p in model.parameters()):
        return f"This {name} is sharded already. Call parallelize once, and before FSDP."
    if plan is not None:
        return f"The plan leaves nothing to split in this {name}: {dict(plan)}."
    return (
        f"Found nothing to split in this {name}: no attention, no pair of linear layers and no embedding. "
        'Name its layers in a plan, as in {"*.up": "colwise", "*.down": "rowwise"}, or use FSDP.'
    )
