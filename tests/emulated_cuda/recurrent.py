"""The fused cells that LSTM and GRU layers call on CUDA, which have no CPU kernel to borrow."""

import torch

_kernels = torch.library.Library("aten", "IMPL")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    ours, theirs = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    candidate = (ours[2] + reset * theirs[2]).tanh()
    return candidate + keep * (hidden - candidate), keep


def install():
    """Each cell's last result is a workspace for its own backward. Autograd differentiates ours, so none reads it."""
    for key in ("AutogradCUDA", "CUDA"):
        _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
