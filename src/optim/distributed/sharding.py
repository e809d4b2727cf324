"""DTensor parameters, as FSDP2 and tensor parallelism make them: each process steps its shard."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.quantization.formats import FACTOR_AXES, factor_shape
from ...core.runtime.sharding import PartialSum, Shard


def dtensors() -> Any:
    """Return the DTensor module, or None if it is not imported, in which case no DTensor exists."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed() -> bool:
    """Whether this process has joined a process group."""
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def is_dtensor(tensor: object) -> bool:
    """Whether it is a DTensor. This does not import torch's distributed package."""
    module = dtensors()
    return module is not None and isinstance(tensor, module.DTensor)


def any_dtensor(tensors: Sequence[object]) -> bool:
    """Whether any is a DTensor. Each type is tested once."""
    module = dtensors()
    return module is not None and any(
        issubclass(it, module.DTensor) for it in set(map(type, tensors))
    )


@dataclass(frozen=True)
class _MeshGroup:
    mesh: Any
    dimensions: tuple[int, ...]

    def sum(self, values: Any) -> Any:
        """Add up a float64 matrix over the processes that share a tensor."""
        joint = torch.as_tensor(values, dtype=torch.float64, device=self.mesh.device_type)
        for dimension in self.dimensions:
            torch.distributed.all_reduce(joint, group=self.mesh.get_group(dimension))
        return joint.to(values.device) if torch.is_tensor(values) else joint.tolist()

    def complete_sums(self, sums: Sequence[PartialSum]) -> None:
        """Finish partial sums, with one all-reduce for each mesh dimension that shards a summed axis."""
        for dimension in self.dimensions:
            partial = [
                it.values
                for it in sums
                if it.whole.placements[dimension].dim - it.whole.ndim in it.axes
            ]
            if partial:
                joint = torch.cat(partial).to(self.mesh.device_type)
                torch.distributed.all_reduce(joint, group=self.mesh.get_group(dimension))
                torch.split_with_sizes_copy(
                    joint.to(partial[0].device), list(map(len, partial)), out=partial
                )

    @property
    def size(self) -> int:
        return int(math.prod(map(self.mesh.size, self.dimensions)))

    def sharding_of(self, whole: Any) -> Hashable:
        return tuple(whole.placements)

    def sharded_axes(self, whole: Any) -> set[int]:
        return {whole.placements[dimension].dim for dimension in self.dimensions}

    def map_whole(self, function: Callable[[Any], Any], parts: Any, like: Any) -> Any:
        """Gather each stacked tensor on one rank, apply the function there, and shard the results."""
        # With the stack's axis last, the parameter's placements describe the stack too.
        last = parts.movedim(0, -1).to(self.mesh.device_type).contiguous()
        stack = join_shards(last, like, (*like.shape, len(parts)))
        by_owner = [
            dtensors().Shard(like.ndim) if dimension in self.dimensions else placement
            for dimension, placement in enumerate(like.placements)
        ]
        with torch.no_grad():
            gathered = stack.redistribute(placements=by_owner)
            own = to_local(gathered)
            own.copy_(function(own.movedim(-1, 0).contiguous()).movedim(0, -1))
        return shard_like(gathered, like).movedim(-1, 0).to(parts.device).contiguous()


def shard_of(param: Any) -> Shard | None:
    """Describe this process's shard of a DTensor. Returns None for a plain tensor."""
    if not is_dtensor(param):
        return None
    mesh = param.device_mesh
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"a parameter of shape {tuple(param.shape)} is a partial sum")
    split = tuple(
        dimension
        for dimension, placement in enumerate(param.placements)
        if not placement.is_replicate() and mesh.size(dimension) > 1
    )
    part = 0
    for dimension in split:
        part = part * mesh.size(dimension) + mesh.get_local_rank(dimension)
    return Shard(param, param.numel(), part, _MeshGroup(mesh, split) if split else None)


def _unwrap(tensor: Any) -> Any:
    """Return the full-precision weights inside one of torchao's training wrappers, or the tensor."""
    if not (
        type(tensor).__module__.startswith("torchao.") and hasattr(tensor, "__tensor_flatten__")
    ):
        return tensor
    inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else tensor


def to_local(tensor: Any) -> Any:
    """Return this process's shard of a DTensor, or any other tensor itself."""
    if not is_dtensor(tensor):
        return _unwrap(tensor)
    with torch.no_grad():
        part = tensor.to_local()
        return part.wait() if hasattr(part, "wait") else _unwrap(part)


def to_full(tensor: Any) -> Any:
    """Return a DTensor gathered from every process, or any other tensor itself."""
    if not is_dtensor(tensor):
        return _unwrap(tensor)
    with torch.no_grad():
        return tensor.full_tensor()


def shard_like(tensor: Any, like: Any) -> Any:
    """Shard a tensor like the parameter `like`, and return this process's shard."""
    if tensor is None or not is_dtensor(like):
        return to_full(tensor)
    with torch.no_grad():
        if not is_dtensor(tensor):
            mesh, placements = like.device_mesh, like.placements
            # Each rank slices its own shard. torch 2.6 can only scatter rank 0's tensor.
            source = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
            tensor = dtensors().distribute_tensor(tensor, mesh, placements, **source)
        elif tensor.placements != like.placements:
            tensor = tensor.redistribute(placements=like.placements)
    return to_local(tensor)


def join_shards(part: torch.Tensor, like: Any, shape: Sequence[int]) -> Any:
    """Return a DTensor of this shape, sharded like `like`, whose local shard is `part`."""
    if not is_dtensor(like):
        return part
    strides = torch.empty(tuple(shape), device="meta").stride()
    # `from_local` would move an offloaded part to the mesh's device.
    is_elsewhere = type(part) is torch.Tensor and part.device.type != like.device_mesh.device_type
    whole = dtensors().DTensor.from_local(
        torch.empty(part.shape, dtype=part.dtype, device="meta") if is_elsewhere else part,
        like.device_mesh,
        like.placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=strides,
    )
    if is_elsewhere:
        with torch.no_grad():
            whole = torch.empty_like(whole, device=part.device)
            to_local(whole).set_(part)
    return whole


def factor_like(param: Any, per: str) -> Any:
    """Return a meta tensor with the shape and sharding of this parameter's row or column factor."""
    shape = factor_shape(per, param.shape)
    if not is_dtensor(param):
        return torch.empty(shape, device="meta")
    placements = [
        dtensors().Replicate()
        if it.is_replicate() or it.dim - param.ndim in FACTOR_AXES[per]
        else it
        for it in param.placements
    ]
    part = torch.empty(factor_shape(per, to_local(param).shape), device="meta")
    strides = torch.empty(shape, device="meta").stride()
    return dtensors().DTensor.from_local(
        part,
        param.device_mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=strides,
    )


def splits_rows_only(param: Any) -> bool:
    """Whether the parameter is sharded along no dimension but the first."""
    return (
        all(p.is_replicate() or p.dim == 0 for p in param.placements) if is_dtensor(param) else True
    )
