"""Where tensor parallelism cuts the weights of a mixture of experts."""

from collections.abc import Mapping

from torch import Tensor

from shardmesh.layout import Shard
from shardmesh.parallel.experts_finding import Form, Mixture
from shardmesh.parallel.experts_running import by_experts
from shardmesh.parallel.tp.modules import DOWN


def expert_shards(mixture: Mixture, parameters: Mapping[str, Tensor], ranks: int) -> dict[str, Shard]:
    """Routed experts go whole to a rank each. Other stacks are cut like MLPs, which suits any code that uses them."""
    weights = {name: parameters[name] for name in mixture.weights}
    if mixture.form is Form.ROUTED:
        return {name: by_experts(len(weight), mixture.count, ranks) for name, weight in weights.items()}
    dims = _hidden_dims({name: weight for name, weight in weights.items() if weight.ndim == 3}, mixture.width)
    lengths = {weights[name].shape[dim] for name, dim in dims.items()}
    biases = [name for name, bias in weights.items() if bias.ndim == 2 and bias.shape[1] in lengths - {mixture.width}]
    shards = {}
    for name, dim in (dims | dict.fromkeys(biases, 1)).items():
        is_gate_and_up = weights[name].shape[dim] == 2 * min(lengths)
        shards[name] = Shard(dim, segments=(1, 1) if is_gate_and_up else None)
    return shards


def _hidden_dims(stacks: Mapping[str, Tensor], width: int) -> dict[str, int]:
    """The dimension of each stack of matrices that holds the hidden features, and not the token's."""
    down = next((name for name in stacks if DOWN.fullmatch(name.rpartition(".")[2])), list(stacks)[-1])
    # A square matrix does not show whether it is [out, in] or [in, out], but the others may.
    transposed = any(x.shape[2 if name != down else 1] != width for name, x in stacks.items())
    return {
        name: 1 + ((name == down) != transposed if x.shape[1] == x.shape[2] else x.shape[1] == width)
        for name, x in stacks.items()
    }
