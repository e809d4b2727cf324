"""The torch optimizer whose state several processes can update, as in Hogwild training."""

from typing import Any

import torch

from ..core.quantization.formats import Sparse
from ..core.quantization.rounding import noise_key
from ..core.runtime.device import device_of
from ..core.state.convert import convert_state, zero_arrays
from ..core.state.param_state import ParamState, new_state
from .optimizer import Optimizer
from .parameters import distinct_parameters


class SharedState(Optimizer):
    """Adds `share_memory`, which torch's Adagrad has."""

    def share_memory(self) -> None:
        """Make all state now, in shared memory. As in torch, each process counts its own steps."""
        with self._engine.lock, torch.inference_mode(False):
            self._gate.wait_for_end()
            configs, old, new = self._group_configs(), self._parameter_states(), {}
            for it in filter(lambda it: it.is_trained, distinct_parameters(self.param_groups)):
                name, param, layout = it.name, it.key, it.layout(configs[it.group])
                offload = configs[it.group].state.offload
                if offload or isinstance(layout.format, Sparse):
                    kind = "offloaded" if offload else "Sparse"
                    raise ValueError(f"parameter {name!r}: {kind} state cannot be shared")
                device = device_of(it.array)
                if param in old:
                    new[param] = convert_state(device, old[param], layout)
                    new[param].update(old[param].extras)
                else:
                    key = noise_key(self.seed, name)
                    new[param] = new_state(layout, zero_arrays(device, layout), key)
            for state in new.values():
                for array in state.arrays.values():
                    array.share_memory_()
            self.state.update(new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A new process gets plain dicts, and importing those would copy their arrays.
        for param, entries in self.state.items():
            if "format" in entries and type(entries) is not ParamState:
                arrays = (own := ParamState(entries)).arrays.values()
                if arrays and all(array.is_shared() for array in arrays):
                    self.state[param] = own
