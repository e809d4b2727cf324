"""The memory that streaming a model takes. It reads only shapes, so meta tensors will do."""

from collections.abc import Collection

from torch import nn

from .blocks import Block, divide, find_layers, size_of

#: Weights go to the device through this many pinned buffers, of at most this size.
UPLOAD_BUFFERS, _MOST_UPLOAD_BYTES = 4, 1 << 25
#: Gradients come back through one pinned buffer, of at most this size.
_MOST_DOWNLOAD_BYTES = 1 << 29


class MemoryPlan:
    """A model's blocks, and the bytes that they need on the device and on the host.

    Args:
        model: The model.
        layers: Its repeated layers. None finds them.
        budget: The device's bytes for weights and their gradients. What is left of it after
            `working_bytes` keeps blocks resident.
    """

    def __init__(
        self, model: nn.Module, layers: Collection[nn.Module] | None = None, budget: float = 0
    ) -> None:
        self.blocks = divide(model, find_layers(model) if layers is None else layers)
        params = list(model.parameters())
        largest_tensor = max((it.nbytes for it in params), default=0)
        largest_block = max((it.size for it in self.blocks), default=0)
        layer = max((it.size for it in self.blocks if it.is_layer), default=largest_block)
        #: The size of the largest repeated layer. If there are none, any block counts as one.
        self.layer_bytes = layer
        #: Blocks too small to be worth a turn of their own, such as a final norm. Once read, they
        #: stay on the device until the pass ends.
        self.small = _fill(sorted(self.blocks, key=lambda it: it.size), layer / 8)

        # Each size is a power of two, as torch's pinned allocator would round it up to one.
        self.upload_bytes = min(_power_of_two(largest_tensor), _MOST_UPLOAD_BYTES)
        self.download_bytes = min(_power_of_two(layer), _MOST_DOWNLOAD_BYTES)
        #: The pinned memory, for a device that is not the CPU.
        self.host_bytes = UPLOAD_BUFFERS * self.upload_bytes + self.download_bytes
        #: The gradients that may be waiting for the host. One tensor of any size always may.
        self.backlog_bytes = min(self.download_bytes, largest_tensor, layer)

        #: Two layers, the gradients of one, and the backlog.
        self.layers_peak = 3 * layer + largest_tensor
        #: The most that the device holds with nothing resident. An output layer that is larger
        #: than the repeated ones is there together with its gradient.
        self.working_bytes = max(self.layers_peak, 2 * largest_block + layer)
        self.working_bytes += sum(it.size for it in self.small)

        #: The blocks that stay on the device between passes.
        self.resident = _fill(self.blocks, budget - self.working_bytes)
        if budget >= (whole := size_of(params) + largest_block + largest_tensor):
            self.resident = set(self.blocks)
        #: The smallest budget that can be kept.
        self.least_budget = min(self.working_bytes, whole)
        self._budget = budget

    def check_budget(self) -> None:
        """Raise if there is a budget, and it cannot be kept."""
        if 0 < self._budget < self.least_budget:
            raise ValueError(
                f"budget={self._budget:,.0f} is too small: the blocks in use and their gradients "
                f"need {self.least_budget:,} bytes; raise it, or choose smaller blocks with blocks="
            )


def _fill(blocks: list[Block], room: float) -> set[Block]:
    """Each block in turn that still fits."""
    chosen: set[Block] = set()
    counted: set[int] = set()
    for block in blocks:
        if (size := size_of(it for it in block.params if id(it) not in counted)) <= room:
            chosen.add(block)
            counted |= block.ids
            room -= size
    return chosen


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 63).bit_length()
