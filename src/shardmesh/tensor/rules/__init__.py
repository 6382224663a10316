"""How each family of functions is sharded. Importing a family enters it in the registry."""

from shardmesh.tensor.rules import (  # noqa: F401
    attention,
    autograd,
    creation,
    facts,
    foreach,
    indexing,
    joining,
    layers,
    losses,
    matmul,
    pointwise,
    random,
    reductions,
    reshapes,
    slicing,
    views,
)
