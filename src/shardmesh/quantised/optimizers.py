"""Lets the 8-bit optimizers of bitsandbytes and torchao step sharded parameters, with their state sharded.

The library's own code updates plain copies of whole blocks (see blocks.py), one parameter at a time, and so rounds as
in one process. Between steps the codes lie as their parameter does, and the scales are sharded by block.

To get there, `step` is handed a shallow copy of the optimizer, which leaves the sharded parameters to this file.
"""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardmesh._nested import flatten
from shardmesh._torch.optim import step_adapters
from shardmesh.layout import Layout
from shardmesh.quantised.blocks import Blocks
from shardmesh.tensor import DTensor, local_of, shard_as, wrap
from shardmesh.tensor.dtensor import record_assignment

Options = dict[str, Any]

_BITSANDBYTES_BLOCK = 256
# torchao leaves the state of a smaller parameter unquantised.
_TORCHAO_SMALLEST = 4096


def _adapt(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    is_bitsandbytes = _is_a(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit")
    if not (is_bitsandbytes or _is_a(optimizer, "torchao.optim.adam", "_AdamBase")) or "update_step" in vars(optimizer):
        return args
    groups = optimizer.param_groups
    if not any(isinstance(p, DTensor) for group in groups for p in group["params"]):
        return args
    if is_bitsandbytes:
        twin = _copy_with(
            optimizer,
            update_step=partial(_update_bitsandbytes, optimizer),
            get_state_buffer=partial(_state_buffer, optimizer),
        )
        optimizer.initialized = True
        return twin, *args[1:]
    # A step begins with its closure, after every hook has run.
    kwargs["closure"] = partial(_step_torchao, optimizer, args[1] if len(args) > 1 else kwargs.get("closure"))
    plain = [group | {"params": [p for p in group["params"] if not isinstance(p, DTensor)]} for group in groups]
    return (_copy_with(optimizer, param_groups=plain),)


step_adapters.append(_adapt)


def _is_a(optimizer: Optimizer, module: str, name: str) -> bool:
    return isinstance(optimizer, getattr(sys.modules.get(module), name, ()))


def _copy_with(optimizer: Optimizer, **changes: object) -> Any:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **changes)
    return twin


@contextlib.contextmanager
def _pieces(
    p: DTensor, options: Options, states: dict[str, DTensor], blocks: Blocks | None
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """A plain piece of a parameter, with its gradient, and the same piece of each state. Changes are written back.

    The piece is this rank's blocks, or without `blocks` its shard.
    """

    def take(x: Tensor) -> Tensor:
        return blocks.take(x) if blocks else shard_as(x.detach(), p.sharding, "an optimizer's step").flatten().clone()

    assert p.grad is not None
    piece, pieces = take(p), {key: take(x) for key, x in states.items()}
    piece.grad = take(p.grad)
    yield piece, pieces
    if p._provenance is not None:  # So that ranks with different learning rates are found out.
        settings = flatten([value for key, value in options.items() if key != "params"])
        numbers = [float(x) for x in settings if isinstance(x, int | float) or (isinstance(x, Tensor) and x.is_cpu)]
        record_assignment(p._provenance, torch.tensor(numbers, device="cpu"))
    for x, values in ((p, piece), *zip(states.values(), pieces.values())):
        if blocks:
            blocks.give(x, values)
        else:
            x.copy_(wrap(values.view(p.sharding.local_shape), p.sharding))


def _laid_out(x: Tensor, layout: Layout) -> DTensor:
    """Scales are whole when they are new, or come from a checkpoint of another mesh."""
    if isinstance(x, DTensor) and x.sharding is layout:
        return x
    return wrap(shard_as(x, layout, "an optimizer's scales").clone(), layout)


def _state_buffer(optimizer: Any, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if not isinstance(p, DTensor):
        return optimizer.get_state_buffer(p, dtype)
    if optimizer.is_paged and p.is_cuda:
        warnings.warn("A sharded parameter's state is not paged. To keep it on the host, use offload.", stacklevel=1)
    return torch.zeros_like(p, dtype=dtype)


def _update_bitsandbytes(optimizer: Any, options: Options, p: Tensor, *indices: int) -> None:
    if not isinstance(p, DTensor):
        return optimizer.update_step(options, p, *indices)
    state = optimizer.state[p]
    if "unorm_vec" in state or state["state1"].shape != p.shape:  # LAMB, LARS and AdEMAMix: DTensor gathers for them.
        return optimizer.update_step(options, p, *indices)
    blocks = Blocks.of(p.sharding, _BITSANDBYTES_BLOCK) if "absmax1" in state else None
    if blocks:
        state.update({key: _laid_out(x, blocks.scales) for key, x in state.items() if key.startswith("absmax")})
    states = {key: x for key, x in state.items() if key.startswith("state")}
    with _pieces(p, options, states, blocks) as (piece, pieces):
        if piece.numel():
            own = {key: local_of(x) for key, x in state.items()} | pieces
            _copy_with(optimizer, state={piece: own}).update_step(options, piece, *indices)
    state["step"] += 1
    return None


def _step_torchao(optimizer: Any, closure: Callable[[], object] | None) -> object:
    loss = closure() if closure else None
    with torch.no_grad():
        for options in optimizer.param_groups:
            for p in options["params"]:
                if isinstance(p, DTensor) and p.grad is not None:
                    _update_torchao(optimizer, options, p)
    return loss


def _update_torchao(optimizer: Any, options: Options, p: DTensor) -> None:
    from torchao.optim import Adam8bit, AdamW8bit

    is_quantised = p.numel() >= _TORCHAO_SMALLEST and p.numel() % optimizer.block_size == 0
    if is_quantised and not isinstance(optimizer, Adam8bit | AdamW8bit):
        raise TypeError(f"torchao's {type(optimizer).__name__} cannot step a sharded model. Use its AdamW8bit.")
    if optimizer.bf16_stochastic_round and p.dtype is torch.bfloat16 and _has_copies(p):
        raise ValueError(
            "With bf16_stochastic_round, ranks that hold copies of one weight would round it differently. Turn it "
            'off, or shard over "dp" alone, with the strategy "full".'
        )
    blocks = Blocks.of(p.sharding, optimizer.block_size) if is_quantised else None
    state, keys = optimizer.state[p], ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if options["amsgrad"] else [])]
    if not state:
        state["step"] = torch.tensor(0.0, device="cpu")
        state.update({key: torch.zeros_like(p, dtype=torch.uint8 if blocks else None) for key in keys})
    if blocks:
        _prepare_codes(state, keys, blocks)
    with _pieces(p, options, {key: state[key] for key in keys}, blocks) as (piece, pieces):
        if piece.numel():
            own = {"step": state["step"].clone(), **pieces}
            for key in keys if blocks else ():
                own[key] = optimizer._subclass_zeros(piece, key == "exp_avg", optimizer.block_size)
                own[key].codes, own[key].scale = pieces[key], local_of(state[f"{key}_scale"]).view(torch.float32)[:, 0]
            alone = _copy_with(optimizer, state={piece: own}, param_groups=[options | {"params": [piece]}])
            inspect.unwrap(AdamW8bit.step)(alone)  # the step that all of them inherit, without its hooks
    state["step"] += 1


def _prepare_codes(state: dict[str, Any], keys: list[str], blocks: Blocks) -> None:
    """`load_state_dict` casts all state to the parameter's dtype. Bytes survive that, so a scale is kept as four."""
    layout = Layout(blocks.scales.mesh, blocks.scales.placements, (*blocks.scales.shape, 4))
    for key in keys:
        codes = state[key] = state[key].to(torch.uint8)
        if (scale := state.get(f"{key}_scale")) is None:
            scale = torch.zeros(layout.shape, dtype=torch.uint8, device=codes.device)
        state[f"{key}_scale"] = _laid_out(scale.to(torch.uint8), layout)


def _has_copies(p: DTensor) -> bool:
    """Whether other ranks hold the same elements of this parameter, or under tensor parallelism of some other."""
    axes = zip(p.mesh.names, p.mesh.shape, p.placements)
    return any(size > 1 and (name == "tp" or placement.is_replicate()) for name, size, placement in axes)
