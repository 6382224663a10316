"""Questions about a tensor that its values do not decide, and those that bring its values to Python."""

from dataclasses import dataclass
from typing import Any

from shardmesh._nested import map_tensors
from shardmesh._torch import tensor as private
from shardmesh.tensor.dtensor import DTensor
from shardmesh.tensor.registry import fact, handler

fact("torch.numel nelement is_same_size result_type")(private.on_wrapper)
fact([private.HAS_COMPATIBLE_TYPE])(private.on_wrapper)


@fact("ndimension element_size is_complex is_floating_point is_signed is_conj is_neg is_inference")
@fact("is_pinned is_shared get_device untyped_storage storage storage_offset is_set_to")
@fact([private.VERSION])
def on_shard(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:  # Optimizers ask this of every parameter in every step.
        return func(args[0]._local)
    args, kwargs = map_tensors(lambda x: x._local if type(x) is DTensor else x, (args, kwargs))
    return func(*args, **kwargs)


@dataclass(frozen=True)
class _Address:
    """Tells whether two DTensors are tied. Whoever wants the number is about to read `numel()` elements there."""

    storage: int
    offset: int

    def __index__(self, *_: Any) -> int:
        raise RuntimeError(
            "This DTensor has no one address, because its values are spread over ranks. To write a model to files, use "
            "sm.export or sm.save. Elsewhere, pass x.full_tensor(), or this rank's shard, x.to_local()."
        )

    __add__ = __radd__ = __index__
    _as_parameter_ = property(__index__)  # ctypes asks for this


@fact("data_ptr")
def address(func: Any, x: DTensor) -> int | _Address:
    local = x._local
    if x.sharding.is_replicated:
        return local.data_ptr()
    return _Address(private.storage_id(local), int(local.storage_offset()))


@fact("dim_order")
def on_stand_in(func: Any, x: DTensor, **kwargs: Any) -> Any:
    return func(x.stand_in(), **kwargs)


@handler("share_memory_ record_stream")
def on_memory(func: Any, x: DTensor, *args: Any) -> Any:
    return None if func(x._local, *args) is None else x


@handler("numpy __array__")
def to_numpy(func: Any, x: DTensor, *args: Any, **kwargs: Any) -> Any:
    whole = x.full_tensor()
    array = func(whole.detach().requires_grad_(x.requires_grad), *args, **kwargs)
    if array.__array_interface__["data"][0] == whole.data_ptr():
        array.flags.writeable = False  # In one process, a write would reach the tensor.
    return array
