"""Which weights are on the device: the block in use, the one that comes next, and resident ones."""

import threading
import weakref
from collections.abc import Iterable

import torch
from torch.utils.module_tracker import ModuleTracker

from .blocks import Block
from .downloads import Downloader
from .plan import MemoryPlan
from .uploads import Copy, Uploader

_TRACKER = ModuleTracker()


def in_backward() -> bool:
    """Whether this thread is running a backward pass, which includes recomputing a checkpoint."""
    return bool(_TRACKER.is_bw)


def version_of(tensor: torch.Tensor) -> int:
    """The count of writes in place, by which autograd tells that a saved tensor has changed."""
    return 0 if tensor.is_inference() else tensor._version


class Cache:
    """The device's copies of a model's parameters.

    A pass is one call of the model, with its backward. The blocks' order is learnt from each pass
    for the next, and a wrong guess costs only a wasted copy.
    """

    def __init__(self, plan: MemoryPlan, device: torch.device) -> None:
        self.plan, self._device = plan, device
        self._uploader = Uploader(device, plan.upload_bytes)
        self.downloader = Downloader(device, plan.download_bytes, plan.backlog_bytes)
        #: The first block that has each parameter, by its id.
        self.homes = {key: block for block in reversed(plan.blocks) for key in block.ids}
        self._alone: dict[int, Block] = {}
        self._resident = _ids(plan.resident)
        self._lock = threading.RLock()
        self._copies: dict[int, Copy] = {}
        #: The parameter that each device storage is a copy of.
        self.sources: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]
        self.sources = weakref.WeakKeyDictionary()
        #: The blocks whose modules are being called, outermost first.
        self.open: list[Block] = []
        #: Each alias of a copy that the model has been given since the last change of block.
        self._lent: list[tuple[torch.Tensor, torch.Tensor]] = []
        #: Those that `read` has returned, by the parameter's id.
        self._read: dict[int, torch.Tensor] = {}
        #: Whether to look for writes that leave no trace but in the copy's bytes.
        self.is_watching = False
        #: The direction, the previous block and the current one.
        self._position: tuple[bool, Block | None, Block | None] = (False, None, None)
        self._next: dict[object, Block | None] = {}

    def block_of(self, param: torch.Tensor) -> Block:
        """The block through which a parameter is being used. A tied one is in several."""
        in_use = (self._position[2], *reversed(self.open))
        if block := next((it for it in in_use if it and id(param) in it.ids), None):
            return block
        home = self.homes[id(param)]
        if in_backward() or not home.is_layer or home in self.plan.small:
            return home
        # Something outside a layer reads one of its weights. The others need not come along.
        return self._alone.setdefault(id(param), Block([param], None, is_layer=False))

    def copy_of(self, param: torch.Tensor, block: Block) -> torch.Tensor:
        """The parameter's values on the device, ready to be read."""
        if self._device.type == "cpu":
            if param.untyped_storage().nbytes() == param.nbytes:  # It is not shared with others.
                self.sources[param.untyped_storage()] = param
            return param.data
        if block.size > self.plan.layer_bytes and block is not self._position[2] and in_backward():
            self.downloader.wait_until_idle()  # Its gradient needs their room.
        with self._lock:
            if block not in self.plan.small and block not in self.open[:-1]:
                self._turn_to(block)
            self._request([param])
            copy = self._copies[id(param)]
            try:
                assert copy.upload
                copy.upload.result()
            except BaseException:
                copy.stamp = None
                raise
            return copy.tensor

    def lend(self, param: torch.Tensor, block: Block) -> torch.Tensor:
        """An alias of the parameter's copy, with a gradient that goes to the parameter."""
        alias = self.downloader.attach(param, self.copy_of(param, block))
        self._lent.append((param, alias))
        return alias

    def read(self, param: torch.Tensor) -> torch.Tensor:
        """What `lend` gives, once for each turn of a block.

        Autograd runs its newest nodes first. So an alias that is made just before its first use
        sends its gradient off just after backward has made it.
        """
        self.copy_of(param, block := self.block_of(param))
        alias = self._read.get(id(param))
        if alias is None or alias.requires_grad != param.requires_grad:
            alias = self._read[id(param)] = self.lend(param, block)
        return alias

    def _turn_to(self, block: Block) -> None:
        """Make a block the current one: drop the last, and start to fetch the next."""
        is_backward, (was_backward, _, current) = in_backward(), self._position
        if (block, is_backward) == (current, was_backward):
            return
        self.take_back()
        self._next[self._position] = block if is_backward == was_backward else None
        self._position = is_backward, current, block
        ahead = self._next.get(self._position)
        wanted = [block, ahead] if ahead and self._has_room(block, ahead, is_backward) else [block]
        self._keep_only(self._resident | _ids([*wanted, *self.open, *self.plan.small]))
        for it in wanted:
            self._request(it.params)

    def _has_room(self, block: Block, ahead: Block, is_backward: bool) -> bool:
        if ahead in self.plan.resident:
            return True
        if not is_backward:
            return block.size + ahead.size <= self.plan.layers_peak
        is_small = ahead.size <= self.plan.layer_bytes
        return is_small and 2 * block.size + ahead.size <= self.plan.layers_peak

    def _request(self, params: Iterable[torch.Tensor]) -> None:
        """Start an upload of those that are missing, or may have changed."""
        due = []
        for param in (it for it in params if it.is_cpu):
            stamp, copy = (version_of(param), param.data_ptr()), self._copies.get(id(param))
            if copy is None or copy.stamp != stamp:
                due.append((copy or self._new_copy(param), stamp))
        if due:
            upload = self._uploader.start([copy for copy, _ in due], self.is_watching)
            for copy, stamp in due:
                copy.upload, copy.stamp = upload, stamp

    def _new_copy(self, param: torch.Tensor) -> Copy:
        copy = self._copies[id(param)] = Copy(param, self._device, id(param) in self._resident)
        self.sources[copy.storage] = param
        return copy

    def _keep_only(self, ids: set[int]) -> None:
        for key in self._copies.keys() - ids:
            if upload := self._copies[key].upload:
                self._uploader.wait(upload)  # Or its memory would be freed only later.
            del self._copies[key]

    def take_back(self) -> None:
        """Forget the aliases of closed blocks. Raise if the model has written to a copy."""
        with self._lock:
            lent, in_use = self._lent, _ids(self.open)
            self._lent, self._read = [it for it in lent if id(it[0]) in in_use], {}
            copies = [(self._copies.get(id(param)), alias) for param, alias in lent]
            written = [
                copy
                for copy, alias in copies
                if copy and (version_of(copy.tensor) or alias.data_ptr() != copy.tensor.data_ptr())
            ]
            if self.is_watching:
                written += self._uploader.find_written([copy for copy, _ in copies if copy])
            if written:
                self.clear()
                raise RuntimeError(
                    f"the model wrote to a parameter of shape {tuple(written[0].param.shape)} during "
                    "its forward pass, where a streamed model has only a copy; make it a buffer, "
                    "or change it between passes"
                )

    def end_pass(self, recheck: bool) -> None:
        """Drop all but resident copies. With `recheck`, compare those with the host before use."""
        with self._lock:
            self._lent, self._read = [], {}
            if self._position[2]:
                self._next[self._position], self._position = None, (False, None, None)
            self._keep_only(self._resident)
            for copy in self._copies.values() if recheck else ():
                copy.stamp = None

    def clear(self) -> None:
        """Drop every copy."""
        with self._lock:
            self._lent, self._read = [], {}
            self._keep_only(set())


def _ids(blocks: Iterable[Block]) -> set[int]:
    return set().union(*(it.ids for it in blocks))
