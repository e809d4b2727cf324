"""What `.grad` holds once the gradient has been freed: a tensor that forwards each use to its source.

With None there, `clip_grad_norm_` would quietly do nothing, and `zero_grad` would leave no trace.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from ..distributed.sharding import is_dtensor, join_shards

_ALIASES = ("alias", "detach")


class GradientSource:
    """The gradient behind a placeholder and its views. This base refuses every use of its values."""

    #: The message of that refusal.
    refusal: str

    def __init__(self, blank: torch.Tensor) -> None:
        #: A tensor with the gradient's shape, strides, dtype and device, and no memory.
        self.blank = blank

    def decoded(
        self, writes: bool, beside: Sequence["GradientSource"]
    ) -> AbstractContextManager[Any]:
        """Gives the values as a tensor like `blank`, for an operator on these sources."""
        raise RuntimeError(self.refusal)

    def share(self) -> torch.Tensor:
        """The values as a tensor that stays the gradient's memory for as long as anyone holds it."""
        raise RuntimeError(self.refusal)

    def replacement(self, values: torch.Tensor) -> "GradientSource":
        """A new source for the same parameter, with `values` as its memory."""
        raise RuntimeError(self.refusal)

    def for_step(self) -> Any:
        """What a step reads: a `GradientSum` or a tensor."""
        raise RuntimeError(self.refusal)

    def add(self, addend: torch.Tensor, weight: float) -> None:
        """Add `weight` times a tensor of the same shape."""
        raise RuntimeError(self.refusal)

    def scale(self, factor: Any) -> None:
        """Multiply by a number or a 0-d tensor."""
        raise RuntimeError(self.refusal)

    def unscale(self, factor: torch.Tensor) -> torch.Tensor:
        """Multiply by a `GradScaler`'s factor, and return whether all elements are finite."""
        raise RuntimeError(self.refusal)

    def norm(self, dtype: torch.dtype) -> torch.Tensor:
        """The L2 norm."""
        raise RuntimeError(self.refusal)

    def zero(self) -> None:
        """Set every element to zero."""
        raise RuntimeError(self.refusal)


class Placeholder(torch.Tensor):
    """A gradient, or a view of one, that has the real shape and strides and no memory."""

    source: GradientSource
    #: A plain tensor with this view's shape, strides and offset, and no memory.
    blank: torch.Tensor

    @classmethod
    def of(cls, source: GradientSource, blank: torch.Tensor) -> "Placeholder":
        """The view of `source` that `blank` describes."""
        with outside_inference_mode():
            placeholder = blank.data.as_subclass(cls)
        placeholder.source, placeholder.blank = source, blank
        return placeholder

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args)
        if name.startswith("_foreach_"):
            return _run_on_each(func, name.removeprefix("_foreach_"), args, kwargs)
        if func.is_view and (views := _view(func, name, args, kwargs)) is not None:
            return views
        result = _run_encoded(name, args, kwargs)
        return _run_decoded(func, name, args, kwargs) if result is None else result

    @property
    def is_whole(self) -> bool:
        """Whether this view is the gradient itself, element for element."""
        view, whole = self.blank, self.source.blank
        return view is whole or (view.shape, view.stride()) == (whole.shape, whole.stride())

    def window(self, values: torch.Tensor) -> torch.Tensor:
        """The same view of a tensor that is laid out like the whole gradient."""
        view = self.blank
        if view is self.source.blank:
            return values.detach()
        offset = values.storage_offset() + view.storage_offset()
        return values.as_strided(view.shape, view.stride(), offset)

    # torch implements what follows on a tensor's memory, with no operator to dispatch.

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not isinstance(values, Placeholder):
            if values.layout is not torch.strided or is_dtensor(values):
                _refuse("assigning a sparse or a sharded tensor to the .data")
            source = self.source.replacement(values.detach())
            values = Placeholder.of(source, source.blank)
        torch.Tensor.data.__set__(self, values.blank)  # type: ignore[attr-defined]
        self.source, self.blank = values.source, values.blank

    def numpy(self, *, force: bool = False) -> Any:
        if not self.is_cpu:
            return self.clone().numpy(force=force)
        return self.window(self.source.share()).numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.window(self.source.share()).__dlpack__(**options)

    def apply_(self, function: Any) -> "Placeholder":
        self.window(self.source.share()).apply_(function)
        return self

    def data_ptr(self) -> NoReturn:
        _refuse("taking the address")

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if type(self.source).decoded is GradientSource.decoded:
            return "<a gradient that slimstep consumed during backward>"
        return repr(self.clone())


class _LocalPlaceholder(Placeholder):
    """What `DTensor.from_local` is given. The DTensor keeps a view of it, a plain `Placeholder`."""

    def to(self, *_: Any, **__: Any) -> "_LocalPlaceholder":
        """Stay on the host, where `CPUOffloadPolicy` keeps gradients, and off the mesh's device."""
        return self


def outside_inference_mode() -> AbstractContextManager[Any]:
    """For making tensors that are written later: one made in inference mode could not be."""
    is_inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inside else contextlib.nullcontext()


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    with outside_inference_mode():
        return tensor.new_empty_strided(tensor.shape, tensor.stride())


def blank_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor with no memory that is like this one, or with a `dtype` like its gradient."""
    with outside_inference_mode():
        blank = _empty_like(tensor) if dtype is None else torch.empty_like(tensor, dtype=dtype)
    blank.untyped_storage().resize_(0)
    return blank


def placeholder_for(param: torch.Tensor, source: GradientSource) -> torch.Tensor:
    """A value for `param.grad`, sharded like the parameter."""
    with outside_inference_mode(), torch.no_grad():
        if is_dtensor(param):
            local = _LocalPlaceholder.of(source, source.blank)
            whole: torch.Tensor = join_shards(local, param, param.shape)
            return whole
        # `as_subclass` gives a view, which `zero_grad(set_to_none=False)` could not detach in place.
        return Placeholder.of(source, source.blank).detach()


def gradients_for_step(grads: list[Any]) -> list[Any]:
    """The gradients, with each placeholder replaced by the sum or the tensor behind it."""
    if Placeholder not in set(map(type, grads)):
        return grads
    return [
        (it.source.for_step() if it.is_whole else it.clone()) if type(it) is Placeholder else it
        for it in grads
    ]


def _refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"{action} of a gradient that slimstep has compressed or freed is not supported; "
        "assign param.grad = param.grad.clone() first"
    )


def _placeholders_in(*values: Any) -> Iterator[Placeholder]:
    for value in values:
        if isinstance(value, Placeholder):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _placeholders_in(*value)


def _replace(value: Any, by_id: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_replace(it, by_id) for it in value]
    return by_id.get(id(value), value)


def _view(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The placeholders for a view operator's results. None if it copies, as `reshape` may."""
    first, *rest = args
    if not isinstance(first, Placeholder):
        return None
    if name in _ALIASES or (name == "view" and rest == [list(first.shape)]):
        return Placeholder.of(first.source, first.blank)
    # torch checks a view against its storage's size, so this has memory until the views are made.
    scratch = _empty_like(first.source.blank)
    with outside_inference_mode():
        result = func(first.window(scratch), *rest, **kwargs)
    storage, views = scratch.untyped_storage(), [result] if torch.is_tensor(result) else result
    if any(it.untyped_storage() is not storage for it in views):
        return None
    if any(it.dtype != first.dtype or it.is_neg() for it in views):
        _refuse("reinterpreting the bits")
    storage.resize_(0)
    placeholders = [Placeholder.of(first.source, it) for it in views]
    return placeholders[0] if torch.is_tensor(result) else placeholders


def _is_scalar(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.ndim == 0 and value.is_floating_point()
    return isinstance(value, (int, float))


def _run_encoded(name: str, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Run an operator that needs no decoded copy: all of backward, clipping and `zero_grad`.

    Returns None, having done nothing, for any other.
    """
    first, *rest = args
    if not isinstance(first, Placeholder):
        return None
    source, blank = first.source, first.blank
    is_flat = blank.numel() == source.blank.numel() and blank.is_contiguous()
    if not (is_flat or first.is_whole):
        return None
    match name, rest:
        case ("linalg_vector_norm" | "norm", [] | [2]) if kwargs.keys() <= {"dtype"}:
            return source.norm(kwargs.get("dtype") or blank.dtype)
        case "zero_", []:
            source.zero()
        case "mul_", [factor] if _is_scalar(factor):
            source.scale(factor)
        case "div_", [divisor] if _is_scalar(divisor) and not kwargs:
            source.scale(torch.as_tensor(divisor, dtype=_wide_dtype(divisor)).reciprocal())
        case "add_", [addend] if type(addend) is torch.Tensor and first.is_whole:
            if any(
                getattr(addend, it) != getattr(blank, it) for it in ("shape", "dtype", "device")
            ):
                return None
            source.add(addend, float(kwargs.get("alpha", 1.0)))
        case _:
            return None
    return first


def _wide_dtype(scalar: Any) -> torch.dtype:
    is_tensor = torch.is_tensor(scalar)
    return torch.promote_types(scalar.dtype, torch.float32) if is_tensor else torch.float64


def _run_decoded(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Run any operator on decoded gradients."""
    is_in_place = name.endswith("_")
    if torch.Tag.inplace_view in func.tags:
        _refuse(f"{name}, which changes the shape or the memory,")
    if is_in_place and "c10d_functional" in func.namespace:
        _refuse("an asynchronous collective on the memory")
    operands = list(_placeholders_in(*args, *kwargs.values()))
    # torch's own operators write their first argument or their outputs. Others may write anything.
    outputs = (args[0] if is_in_place else None, *kwargs.values())
    written = list(_placeholders_in(*outputs)) if func.namespace == "aten" else operands
    sources = list(dict.fromkeys(it.source for it in operands))
    with contextlib.ExitStack() as stack:
        values = {
            source: stack.enter_context(
                source.decoded(any(it.source is source for it in written), sources)
            )
            for source in sources
        }
        windows = {id(it): it.window(values[it.source]) for it in operands}
        named = {key: _replace(value, windows) for key, value in kwargs.items()}
        result = func(*_replace(args, windows), **named)
        if func.namespace == "c10d":  # It returns while another thread is at work on the tensors.
            work = result[-1] if isinstance(result, tuple) else result
            if work is not None:
                torch.distributed.Work.unbox(work).wait()
    if any(windows[id(it)].shape != it.shape for it in written):
        _refuse("an out= that changes the shape")
    return next((it for it in written if windows[id(it)] is result), result)


def _run_on_each(func: Any, name: str, args: Any, kwargs: Any) -> list[Any] | None:
    """Run a `_foreach` operator a tensor at a time, so that only one is decoded."""
    lengths = {len(it) for it in (*args, *kwargs.values()) if isinstance(it, list)}
    if len(lengths) > 1:
        raise RuntimeError(
            f"the lists of _foreach_{name} have different lengths: {sorted(lengths)}"
        )

    def is_column(value: Any) -> bool:
        """`addcmul` and `addcdiv` take their scalars as a vector too."""
        return isinstance(value, list) or (name.startswith("addc") and torch.is_tensor(value))

    results = []
    for index in range(lengths.pop()):
        items = [it[index] if isinstance(it, list) else it for it in args]
        if (result := _run_encoded(name, items, kwargs)) is None:
            row = [it[index : index + 1] if is_column(it) else it for it in args]
            named = {k: it[index : index + 1] if is_column(it) else it for k, it in kwargs.items()}
            (result,) = _run_decoded(func, name, row, named) or [None]
        results.append(result)
    return None if name.endswith("_") or "out" in kwargs else results


def _unscale(func: Any, grads: list[Any], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    """`GradScaler.unscale_`, with no pass over stored gradients and no wait for their device."""
    if factor.is_cpu and factor.is_pinned():
        # A scaler on a GPU has sent the factor and the flag to the host, and has not waited for them.
        torch.accelerator.synchronize()
    whole = [it for it in grads if isinstance(it, Placeholder) and it.is_whole]
    if finite := [it.source.unscale(factor.reshape(())) for it in whole]:
        found_inf.masked_fill_(~torch.stack(finite).all(), 1.0)
    done = set(map(id, whole))
    for other in (it for it in grads if id(it) not in done):
        _run_decoded(func, "unscale_", ([other], found_inf, factor), {})
