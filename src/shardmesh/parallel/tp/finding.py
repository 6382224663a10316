"""Finds a model's attention blocks, MLPs, recurrent layers and vocabulary from names and shapes.

A wrong guess here costs speed and never correctness, since what lies between split layers is DTensor arithmetic.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardmesh.layout import Shard
from shardmesh.parallel.tp.modules import DOWN, base_of, features, head_count, is_depthwise, is_embedding, is_linear

_DECORATION = re.compile(r"^(to_|w_?|linear_|proj_|in_proj_)|_?(proj|projection|lin|linear|attn|net|layer)$")
_ROLES = {
    **dict.fromkeys(("q", "query", "queries"), "q"),
    **dict.fromkeys(("k", "key", "keys"), "k"),
    **dict.fromkeys(("v", "value", "values"), "v"),
    **dict.fromkeys(("kv", "key_value"), "kv"),
    **dict.fromkeys(("qkv", "query_key_value"), "qkv"),
}
SHARED_KV = "ranks share KV heads"


@dataclass(frozen=True)
class Split:
    """A layer's style, and the `sizes` and `segments` of its `Shard`."""

    style: str
    note: str = ""
    sizes: Any = None
    segments: tuple[int, ...] | None = None


# Layers that work together, by name.
Block = dict[str, Split]


@dataclass(eq=False)
class _Projection:
    name: str
    module: nn.Module
    owner: nn.Module

    def __post_init__(self) -> None:
        self.inputs, self.outputs = features(self.module)
        self.leaf = self.name.rpartition(".")[2].lower()
        self.role = "qkv" if self.leaf == "c_attn" else _ROLES.get(_DECORATION.sub("", self.leaf))


def find_blocks(model: nn.Module, ranks: int) -> list[Block]:
    blocks = list(_vocabulary(model))
    taken = {name for block in blocks for name in block}

    def visit(prefix: str, module: nn.Module) -> list[_Projection]:
        """Matches the module's projections and those that its children have left over, and leaves its own."""
        if isinstance(module, nn.MultiheadAttention):  # it reads its weights itself, and calls no layer
            return []
        free = []
        for name, child in _children(prefix, module):
            if not is_linear(base_of(child)):
                count, left = len(blocks), visit(f"{name}.", child)
                # What one whole layer of a model has left over does not belong with what the next one has.
                if len(blocks) == count or not isinstance(module, nn.ModuleList):
                    free += left
            elif name not in taken:
                free.append(_Projection(name, child, module))
        if block := _recurrent([p for p in free if p.owner is module], module):
            blocks.append(block)
            return []
        while block := _block(free, module, ranks):
            blocks.append(block)
            free = [p for p in free if p.name not in block]
        return [p for p in free if p.owner is module]

    visit("", model)
    return blocks


def _block(free: list[_Projection], module: nn.Module, ranks: int) -> Block | None:
    return _latent_attention(free, module, ranks) or _attention(free, module, ranks) or _mlp(free, module, ranks)


def by_heads(heads: int, ranks: int) -> tuple[int, ...]:
    return Shard(0).cut(heads, ranks)[0]


def _children(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        if key.startswith("lora_"):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and all(is_linear(base_of(c)) for c in child.children()):
            yield from _children(f"{prefix}{key}.", child)
        else:
            yield prefix + key, child


def _recurrent(own: list[_Projection], module: nn.Module) -> Block | None:
    """The projections around a scan along the sequence, as in Mamba, RWKV and linear attention.

    The scan itself runs whole on every rank. It is a loop, in which a sharded state would cost collectives at every
    step, or a kernel that takes only plain tensors.
    """
    shapes = {p.role: (p.inputs, p.outputs) for p in own}
    has_decay = next(module.parameters(recurse=False), None) is not None
    if any(map(is_depthwise, module.children())):
        is_recurrent = has_decay or "q" in shapes
    else:  # Keys and values that no query looks up.
        is_recurrent = has_decay and "q" not in shapes and "k" in shapes and shapes["k"] == shapes.get("v")
    if not (is_recurrent and own):
        return None
    width = own[0].inputs
    out = next((p for p in reversed(own[1:]) if p.outputs == width), None)
    if out is None:
        return None
    # Narrow projections, such as a gate for each head, would cost more to gather than to compute.
    wide = [p for p in own if p is not out and p.inputs == width and 2 * p.outputs >= width]
    note = "around a recurrence"
    return {**{p.name: Split("colwise_gather_output", note) for p in wide}, out.name: Split("rowwise", note)}


def _latent_attention(free: list[_Projection], module: nn.Module, ranks: int) -> Block | None:
    """Attention whose keys and values, and perhaps queries, are expanded from a narrow vector that all heads share."""
    layers = {_DECORATION.sub("", p.leaf): p for p in free}
    query, key_value, out = layers.get("q_b") or layers.get("q"), layers.get("kv_b"), layers.get("o")
    if not (query and key_value and out and (heads := head_count(module, out.inputs))):
        return None
    note, sizes = f"{heads} heads", by_heads(heads, ranks)
    block = {p.name: Split("colwise", note, sizes) for p in (query, key_value)}
    # Or the two halves of the queries' projection would pass for an MLP.
    shared = {p.name: Split("replicate", "shared by all heads") for p in free if p.leaf.startswith(("q_a_", "kv_a_"))}
    return {**shared, **block, out.name: Split("rowwise", note, sizes)}


def _attention(free: list[_Projection], module: nn.Module, ranks: int) -> Block | None:
    roles = {p.role: p for p in reversed(free) if p.role}
    if (
        not roles
        and len(free) >= 2
        and free[0].outputs == 3 * free[0].inputs == 3 * free[1].inputs == 3 * free[1].outputs
    ):
        roles = {"qkv": free[0]}
    elif not roles and len(free) >= 4 and len({p.inputs for p in free[:3]}) == 1:
        roles = dict(zip("qkv", free)) if head_count(module, free[0].outputs) else {}
    if "q" in roles and "qkv" in roles:  # GPT-2's cross-attention keeps the name of the fused layer
        roles["kv"] = roles.pop("qkv")
    if set(roles) not in ({"q", "k", "v"}, {"q", "kv"}, {"qkv"}):
        return None
    first = roles.get("q") or roles["qkv"]
    rest = [p for p in free if p not in roles.values() and not p.role and p.inputs <= first.outputs]
    rest = [p for p in rest if p.inputs == first.outputs or p.outputs == first.inputs]
    if not rest:
        return None
    out = max(rest, key=lambda p: (p.outputs == first.inputs, "gate" not in p.leaf))
    width = out.inputs
    kv_width = roles["v"].outputs if "v" in roles else (sum(p.outputs for p in roles.values()) - width) // 2
    heads = head_count(first.owner, width) or head_count(module, width)
    if kv_width <= 0:
        return None
    if heads == 1 and ranks > 1:
        return dict.fromkeys((p.name for p in (*roles.values(), out)), Split("replicate", "one head"))

    note, sizes, kv_sizes, shared = "", None, None, False
    if heads and heads * kv_width % width == 0:
        kv_heads = heads * kv_width // width
        kv_sizes, shared = by_heads(kv_heads, ranks), kv_heads < min(ranks, heads)
        # Query heads stay with their KV head, unless that would leave ranks idle.
        sizes = by_heads(heads, ranks) if shared else tuple(n * heads // kv_heads for n in kv_sizes)
        note = f"{heads} heads" + (f", {kv_heads} KV heads" if kv_heads != heads else "")
    block = {}
    for role, p in roles.items():
        if shared and "q" not in role:
            block[p.name] = Split("replicate", f"{note}: {SHARED_KV}")
        elif len(role) == 1:
            block[p.name] = Split("colwise", note, sizes if role == "q" else kv_sizes)
        elif _is_interleaved(p):
            sizes = kv_sizes
            block[p.name] = Split("colwise", f"{note}, fused by head", sizes)
        else:
            parts = sizes and (sizes, kv_sizes, kv_sizes)[-len(role) :]
            block[p.name] = Split("packed_colwise", note, parts, (width, kv_width, kv_width)[-len(role) :])
    for p in free:  # a gate on the attention's output, for each feature or each head
        if p is not out and re.fullmatch("g|.*gate", _DECORATION.sub("", p.leaf)) and p.outputs in (width, heads):
            block[p.name] = Split("colwise", note, sizes)
    return {**block, out.name: Split("rowwise", note, sizes)}


def _is_interleaved(fused: _Projection) -> bool:
    """Whether the rows go q, k, v for each head in turn (GPT-NeoX, BLOOM, Falcon), and not all q, all k, all v."""
    multi_query = getattr(fused.owner, "multi_query", None)
    if getattr(fused.owner, "new_decoder_architecture", False) or multi_query is False:
        return True
    return fused.leaf == "query_key_value" and not multi_query


def _mlp(free: list[_Projection], module: nn.Module, ranks: int) -> Block | None:
    roles = {p.role: p for p in free if p.role}
    # RWKV calls the two layers of its MLP key and value.
    if not (set(roles) == {"k", "v"} and roles["k"].inputs != roles["k"].outputs == roles["v"].inputs):
        free = [p for p in free if not p.role]
    chain = isinstance(module, nn.Sequential)
    if len(free) > 2 and DOWN.fullmatch(free[0].leaf):  # declared before its gate and up
        free.insert(2, free.pop(0))
    for index, up in enumerate(free):
        bottleneck = len(free) == 2 and up.outputs < up.inputs
        if (DOWN.fullmatch(up.leaf) and not bottleneck) or up.outputs < ranks:
            continue
        later = free[index + 1 : index + (2 if chain else 3)]
        # It leads back to the input's width, perhaps from half of a fused gate and up, or it is simply the next layer.
        downs = [p for p in later if p.outputs == up.inputs and up.outputs in (p.inputs, 2 * p.inputs)]
        downs = downs or [p for p in later[:1] if p.inputs == up.outputs and p.owner is up.owner]
        if not downs:
            continue
        down = max(downs, key=lambda p: bool(DOWN.fullmatch(p.leaf)))
        if down.inputs != up.outputs:
            return {up.name: Split("packed_colwise", "gate and up", None, (1, 1)), down.name: Split("rowwise")}
        twins = [p for p in later if p is not down and (p.inputs, p.outputs) == (up.inputs, up.outputs)]
        gates = [p for p in twins if down.outputs == up.inputs and (p is later[0] or p is free[-1])]
        block = {**{p.name: Split("colwise") for p in (up, *gates)}, down.name: Split("rowwise")}
        between = later[0]
        if between.name not in block and between.inputs == between.outputs == up.inputs:
            block[between.name] = Split("colwise_gather_output", "a gate on the output")
        return block
    return None


def _vocabulary(model: nn.Module) -> Iterator[Block]:
    """The token embeddings, and the heads that are tied to one or have its shape and stand last."""
    layers = {}
    for name, module in model.named_modules():
        if not re.search(r"(^|\.)(base_layer|original_module|modules_to_save|lora_\w+)(\.|$)", name):
            layers[name] = base_of(module)
    tables = {
        name: layer.get_parameter("weight")
        for name, layer in layers.items()
        if isinstance(layer, nn.Embedding)
        and is_embedding(layer)
        and not (layer.max_norm or layer.sparse or layer.scale_grad_by_freq)
        and not re.search(r"pos|wpe|relative|type", name.rpartition(".")[2])
    }
    if not tables:
        return
    count = max(map(len, tables.values()))
    tables = {name: table for name, table in tables.items() if len(table) == count}
    block = dict.fromkeys(tables, Split("embedding_rowwise", "vocabulary"))
    linears = {name: layer for name, layer in layers.items() if is_linear(layer)}
    last = next(reversed(linears), None)
    for name, layer in linears.items():
        named = re.fullmatch(r"(lm_)?head|decoder|embed_out|output(_projection)?", name.rpartition(".")[2])
        outside_blocks = not re.search(r"\.\d+\.", f".{name}")
        if any(layer.weight is table for table in tables.values()) or (
            features(layer)[1] == count and outside_blocks and (named or name == last)
        ):
            block[name] = Split("colwise", "vocabulary")
    yield block
