"""Makes code that was written for a GPU run on meta tensors, and allocate what it would there."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

#: The most elements of a tensor whose values are kept.
_MAX_VALUES = 1 << 22
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an operator's arguments or results, or in a model's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for it in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(it)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, it) for it in value)
    return value


class Operators:
    """Runs operators on meta tensors, and keeps the values of small masks, positions and indices.

    Models branch on those values, which meta tensors lack. Whatever is computed from the weights
    counts as random noise, so the router of a mixture of experts spreads its tokens evenly.
    """

    def __init__(self) -> None:
        self._values: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        self._generator = torch.Generator().manual_seed(0)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The operator's result, on the meta device unless it asks for the CPU."""
        inputs = list(tensors_in([args, kwargs]))
        if kwargs.get("device") == torch.device("cpu") and any(it.is_meta for it in inputs):
            return self._run_on_cpu(op, args, kwargs)
        if op.overloadpacket.__name__ == "_grouped_mm":  # Its meta kernel takes only bfloat16.
            narrow = [it.bfloat16() for it in args[:2]]
            return op(*narrow, *args[2:], **kwargs).to(args[0].dtype)
        if op is torch.ops.aten.embedding.default:
            self._check_rows(*args[:2])
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            if _READS_VALUES.isdisjoint(op.tags):
                raise
            return _map_tensors(self._to_meta, self._run_on_cpu(op, args, kwargs))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            outputs = [it for it in tensors_in(result) if it.is_meta]
            values = self._compute(op, args, kwargs) if self._follows(op, inputs, outputs) else []
            for it, computed in itertools.zip_longest(outputs, values):
                self._keep(it, computed)
        return result

    def _follows(self, op: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        """Whether to compute an operator's values: for integers, and floats made from constants."""
        if not outputs or any(it.numel() > _MAX_VALUES for it in inputs + outputs):
            return False
        if torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__:
            return False
        return any(not (it.is_floating_point() or it.is_complex()) for it in outputs) or all(
            not it.is_meta or it.untyped_storage() in self._values for it in inputs
        )

    def _compute(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
        try:
            return list(tensors_in(self._run_on_cpu(op, args, on_cpu)))
        except NotImplementedError:  # Only GPUs have a kernel for this dtype.
            return []

    def _run_on_cpu(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = {name: _map_tensors(self._values_of, it) for name, it in kwargs.items()}
        return op(*_map_tensors(self._values_of, args), **named)

    def _check_rows(self, table: torch.Tensor, indices: torch.Tensor) -> None:
        if indices.numel() and (last := int(self._values_of(indices).max())) >= len(table):
            raise IndexError(f"an embedding has {len(table):,} rows, and needs {last + 1:,}")

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if (flat := self._values.get(tensor.untyped_storage())) is not None:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return flat.view(tensor.dtype).as_strided(*layout)
        if tensor.numel() > _MAX_VALUES:
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        if tensor.is_floating_point():
            return torch.rand(tensor.shape, generator=self._generator).to(tensor.dtype)
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def _keep(self, tensor: torch.Tensor, values: torch.Tensor | None) -> None:
        storage = tensor.untyped_storage()
        if values is None:
            self._values.pop(storage, None)
        elif 0 < storage.nbytes() <= 8 * _MAX_VALUES:
            if storage not in self._values:
                self._values[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8)
            self._values_of(tensor).copy_(values.clone())

    def _to_meta(self, values: torch.Tensor) -> torch.Tensor:
        self._keep(tensor := torch.empty_like(values, device="meta"), values)
        return tensor


class _FusedAttention(torch.autograd.Function):
    """Allocates what flash attention does: for backward, its output and one number a query."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        # The kernels put the heads last, so that joining them again needs no copy.
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-2, -3)
        log_sums = query.new_empty(math.prod(query.shape[:-1]), dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        query, key, value, mask, *_ = ctx.saved_tensors
        gradients = [torch.empty_like(it) for it in (query, key, value)]
        if not ctx.needs_input_grad[3]:
            return *gradients, None
        scores = query.new_empty(*query.shape[:-1], key.shape[-2])
        return *gradients, scores.sum_to_size(mask.shape)


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any
) -> torch.Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    if query.ndim < 4:
        return _attention(query[None], key[None], value[None], attn_mask)[0]
    return _FusedAttention.apply(query, key, value, attn_mask)  # type: ignore[no-any-return, no-untyped-call]


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


class GpuKernels(TorchFunctionMode):
    """Replaces the functions that keep less for backward on a GPU than on other devices."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = _attention
        elif func is torch.nn.functional.dropout:
            func = _dropout
        elif func is torch.Tensor.__format__ and args[0].ndim == 0:  # As in f"expert_{index}".
            return format(args[0].item(), *args[1:])
        return func(*args, **(kwargs or {}))
