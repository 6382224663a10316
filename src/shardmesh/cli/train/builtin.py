"""The model that `shardmesh train` uses when none is named: a small transformer over bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEAD_DIM, DEPTH = 96, 24, 3


class Attention(nn.Module):
    head_dim = HEAD_DIM

    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        heads = (*x.shape[:2], -1, HEAD_DIM)
        q, k, v = (project(x).view(heads).transpose(1, 2) for project in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(
            F.scaled_dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True).transpose(1, 2).flatten(2)
        )


def _rotate(x: Tensor) -> Tensor:
    """Rotary positions."""
    speeds = torch.logspace(0, -3, HEAD_DIM // 2, device=x.device)
    angles = torch.outer(torch.arange(x.shape[2], device=x.device), speeds)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    real, imaginary = x.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(DEPTH)])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(input_ids))))
