"""Reads a tensor of another library's state, plain or quantized, a run of elements at a time.

A reader gives row-major elements [start, stop) of this process's part of a parameter, as float32 or
float64. A tensor that does not fit the parameter raises ValueError.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...core.arrays import ceil_div, pieces, read_run
from ...core.state.convert import PIECE
from ..distributed.sharding import is_dtensor, join_shards, shard_like, to_full, to_local

Reader = Callable[[int, int], torch.Tensor]

_BITSANDBYTES_BLOCKS = (256, 2048)
_FLASHOPTIM_BLOCK = 32


def _check_shape(tensor: Any, param: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.shape != param.shape:
        got = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ValueError(f"it is {got}; expected a tensor of shape {tuple(param.shape)}")


def _read_plain(tensor: Any, param: Any) -> Reader:
    if not tensor.is_floating_point():
        raise ValueError(f"it has dtype {tensor.dtype}; expected floats")
    part = shard_like(tensor.to_dense() if tensor.is_sparse else tensor, param).detach()
    dtype = torch.float64 if part.dtype == torch.float64 else torch.float32
    return lambda start, stop: read_run(torch, part, start, stop).to(dtype)


def _read_codes(
    codes: torch.Tensor, scales: torch.Tensor, table: torch.Tensor, block: int, size: int
) -> Reader:
    """Element i is table[code i] * scales[i // block]. A 16-entry table means two codes a byte."""
    codes, nibbles = codes.reshape(-1), len(table) == 16
    fits = len(codes) == ceil_div(size, 2 if nibbles else 1) and len(table) in (16, 256)
    has_scales = block and scales.shape == (ceil_div(size, block),)
    if not (fits and has_scales and codes.dtype == torch.uint8):
        raise ValueError(f"its codes and scales are not for {size} elements")
    table, scales = table.to(codes.device, torch.float32), scales.to(codes.device)

    def read(start: int, stop: int) -> torch.Tensor:
        at = torch.arange(start, stop, device=codes.device)
        run = (codes[at // 2] >> (4 - at % 2 * 4)) & 15 if nibbles else codes[start:stop]
        return table[run.long()] * scales[at // block].float()

    return read


def _reshard(read: Reader, stored: Any, param: Any) -> Reader:
    """Turn a reader of the local shard of `stored` into one of `param`'s, by decoding it whole."""
    if not (is_dtensor(stored) or is_dtensor(param)):
        return read
    part = to_local(stored)
    decoded = torch.empty(part.shape, dtype=torch.float32, device=part.device)
    for start, stop in pieces(part.numel(), PIECE):
        decoded.view(-1)[start:stop] = read(start, stop)
    return _read_plain(join_shards(decoded, stored, stored.shape), param)


def read_tensor(tensor: Any, param: Any) -> Reader:
    """Return a reader of a plain tensor, or of one of torchao's 8-bit, 4-bit and fp8 subclasses."""
    _check_shape(tensor, param)
    part = to_local(tensor)
    if not hasattr(part, "codes"):
        return _read_plain(tensor, param)
    if hasattr(part, "qmap"):
        codes, table = part.codes, part.qmap
    elif part.codes.dtype == torch.float8_e4m3fn:
        codes, table = part.codes.view(torch.uint8), torch.arange(256).byte().view(part.codes.dtype)
    else:
        raise ValueError(f"{type(part).__name__} is not a format that slimstep reads")
    size = part.numel()
    read = _read_codes(codes, part.scale, table, size // len(part.scale), size)
    return _reshard(read, tensor, param)


def read_bitsandbytes(
    state: Mapping[str, Any], number: int, param: Any, half: int | None = None
) -> Reader:
    """Return a reader of "state1" or "state2". `half` picks one of AdEMAMix's two averages."""
    codes, scales, size = state[f"state{number}"], state.get(f"absmax{number}"), param.numel()
    if half is not None:
        if codes.shape != (2, *param.shape):
            raise ValueError(f"it is {tuple(codes.shape)}; expected {(2, *param.shape)}")
        codes = codes[half]
    _check_shape(codes, param)
    if codes.dtype != torch.uint8:
        return _read_plain(codes, param)
    if is_dtensor(codes) or scales is None:
        raise ValueError("expected unsharded codes with a scale for each block")
    if half is not None:
        # The CUDA kernel starts the second scales at size // 256, so it may leave the last one unused.
        count = scales.shape[-1]
        table, last = state["qmap1"], state["state1"][1].flatten()[size // 256 * 256 :]
        is_early = scales[1, -1] == 0 and bool(table[last.long()].any())
        scales = scales.flatten()[half * (count - int(is_early)) :][:count]
    block = next((b for b in _BITSANDBYTES_BLOCKS if ceil_div(size, b) == len(scales)), 0)
    return _reshard(_read_codes(codes, scales, state[f"qmap{number}"], block, size), codes, param)


def read_flashoptim(state: Mapping[str, Any], key: str, param: Any) -> Reader:
    """Return a reader of a compressed state. An average is companded, and v is stored as its root."""
    stored, scales = state[f"{key}::quantized"], state[f"{key}::scales"]
    _check_shape(stored, param)
    codes, scales = to_local(stored), to_local(scales) if is_dtensor(stored) else to_full(scales)
    if scales.dtype == torch.bfloat16:  # float16's bits, in a dtype that torch's loader keeps.
        scales = scales.view(torch.float16)
    if key == "exp_avg_sq":
        table, scales = (torch.arange(256) / 255).square(), scales.float().square()
        codes = codes.to(torch.uint8)
    else:
        level = torch.arange(256).byte().view(torch.int8) / 127
        table, codes = level / (2 - level.abs()), codes.to(torch.int8).view(torch.uint8)
    read = _read_codes(codes, scales, table, _FLASHOPTIM_BLOCK, codes.numel())
    return _reshard(read, stored, param)


def read_flashoptim_errors(errors: Any, param: Any, master_bytes: int) -> Reader:
    """Return a reader of "error_bits": each master weight minus the weight, in half ulps."""
    _check_shape(errors, param)
    part = shard_like(errors, param)
    codes, peak = (part.view(torch.int16), 32767) if master_bytes == 4 else (part, 127)
    return lambda start, stop: read_run(torch, codes, start, stop).float() / peak
