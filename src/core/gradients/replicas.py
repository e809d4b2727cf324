"""Gradients from several devices, summed on each parameter's home device."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import tree
from ..arrays import Array, bytes_of, dtype_name
from ..checks import as_float
from ..kernels.norms import compute_dtype
from ..pickling import upgrade_fields
from ..runtime.backend import DeviceId
from ..runtime.device import Device, device_of, guard_all
from ..runtime.sparse import dense
from ..tree import Tree
from .accumulator import accumulate, check_addable
from .transforms import locate_gradients


def assign_homes(
    sizes: Mapping[str, int], device_ids: Iterable[DeviceId], homes: dict[str, DeviceId]
) -> None:
    """Give each name that has no home the least loaded device, largest first.

    The result does not depend on the order of the arguments, so every process gets the same.
    """
    loads = dict.fromkeys(sorted(set(device_ids)), 0)
    for name in sizes.keys() & homes.keys():
        if homes[name] in loads:
            loads[homes[name]] += sizes[name]
    for name in sorted(sizes.keys() - homes.keys(), key=lambda name: (-sizes[name], name)):
        homes[name] = min(loads, key=loads.__getitem__)
        loads[homes[name]] += sizes[name]


def _move(device: Device, array: Array, target: DeviceId) -> Array:
    """Return the array on the device `target` of its own library."""
    if device.id == target:
        return array
    if device.backend.transfer:
        return device.backend.transfer(array, target)
    return device.backend.from_host(device.backend.to_host(array), target)


def _place(array: Array, target: DeviceId) -> tuple[Device, Array]:
    """Put an unpickled array back on its device. JAX, for one, restores it to its default device."""
    array = _move(device_of(array), array, target)
    return device_of(array), array


class _Part(NamedTuple):
    device_id: DeviceId
    weight: float
    device: Device
    array: Array


class MultiGradients:
    """Collects gradients from several sources and sums each on its parameter's home device.

    A home never changes. Homes are balanced by bytes over the devices of `replicas`, the model's
    copies, and are then the same in every process. Without `replicas` they are balanced over the
    sources present at the first `remove`.

    Args:
        replicas: One tree of parameters for each device, or None.

    Example:
        >>> import numpy as np, slimstep
        >>> multi = slimstep.MultiGradients()
        >>> multi.add({"w": np.float32([1, 2])}, weight=0.5)
        >>> multi.add({"w": np.float32([3, 4])}, weight=0.5)
        >>> total, home = multi.remove("w")
        >>> total.tolist(), str(home)
        ([2.0, 3.0], 'cpu:0')
    """

    def __init__(self, replicas: Sequence[Tree] | None = None) -> None:
        self._parts: dict[str, list[_Part]] = {}
        self._sizes: dict[str, int] = {}
        self._devices: dict[DeviceId, Device] = {}
        self._homes: dict[str, DeviceId] = {}
        if replicas is not None:
            for replica in flatten_replicas(replicas):
                for name, (device, param) in locate_gradients(replica).items():
                    self._sizes[name], self._devices[device.id] = bytes_of(param), device
            assign_homes(self._sizes, self._devices, self._homes)

    def __getstate__(self) -> dict[str, Any]:
        """A `Device` holds compiled code, so an empty array of its library stands in for it."""
        parts = {
            name: [(part.device_id, part.weight, part.array) for part in parts]
            for name, parts in self._parts.items()
        }
        samples = {where: device.zeros(0, "float32") for where, device in self._devices.items()}
        return {**vars(self), "_parts": parts, "_devices": samples}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state := upgrade_fields(self, state))
        self._devices = {where: _place(x, where)[0] for where, x in state["_devices"].items()}
        self._parts = {
            name: [_Part(where, weight, *_place(x, where)) for where, weight, x in parts]
            for name, parts in state["_parts"].items()
        }

    def add(self, grads: Tree, device: DeviceId | str | None = None, weight: float = 1.0) -> None:
        """Add a copy of one source's gradients.

        Args:
            grads: An array, or a tree of arrays. A None leaf adds nothing.
            device: Where to store the copy, such as "cuda:1". None leaves it where the arrays are.
            weight: The factor of these gradients in the sum.
        """
        weight = as_float(weight, "weight")
        arrays = locate_gradients(grads)
        for name in arrays.keys() & self._parts.keys():
            check_addable(name, arrays[name][1], self._parts[name][0].array)
        parts = {}
        with guard_all(source for source, _ in arrays.values()):
            for name, (source, grad) in arrays.items():
                target = source.id if device is None else DeviceId.parse(device)
                if target != source.id and target not in source.backend.devices():
                    known = ", ".join(map(str, source.backend.devices()))
                    raise ValueError(
                        f"{source.backend.name} has no device {target}; it has {known}"
                    )
                copy = _move(source, dense(source, grad), target)
                copy = source.copy(copy) if copy is grad and source.writable(grad) else copy
                parts[name] = _Part(target, weight, device_of(copy), copy)
        for name, part in parts.items():
            self._parts.setdefault(name, []).append(part)
            self._sizes.setdefault(name, bytes_of(part.array))
            self._devices.setdefault(part.device_id, part.device)

    def remove(self, name: str) -> tuple[Array, DeviceId] | None:
        """Take out the weighted sum of one parameter's gradients.

        The sum is in float32 or wider, and is the same whatever order the sources came in.

        Args:
            name: The parameter's dotted path in the tree. A lone array is "param".

        Returns:
            The sum and the device that it is on, or None if the parameter has no gradient.
        """
        if name not in self._parts:
            return None
        assign_homes(self._sizes, self._devices, self._homes)
        home = self._homes[name]
        total = self._sum(name, self._devices[home])
        del self._parts[name]
        return total, home

    def _sum(self, name: str, home: Device) -> Array:
        xp = home.xp
        by_device = collections.defaultdict(list)
        for part in self._parts[name]:
            by_device[part.device_id].append(part)
        totals: dict[str, Array] = {}
        with home.guard():
            for _, parts in sorted(by_device.items()):
                terms = [(home.to_device(part.array), part.weight) for part in parts]
                # Sources on one device have no order, so the terms are sorted by value to make the
                # sum repeatable.
                if len(terms) > 1:
                    dtype = getattr(xp, compute_dtype(dtype_name(parts[0].array)))
                    ranked = xp.sort(xp.stack([xp.astype(x, dtype) * w for x, w in terms]), axis=0)
                    terms = [(ranked[row, ...], 1.0) for row in range(len(terms))]
                for array, weight in terms:
                    accumulate(totals, {name: (home, array)}, weight)
        return totals[name]


def flatten_replicas(replicas: Sequence[Tree]) -> list[dict[str, Array]]:
    """Return each replica's leaves by name. Raise unless they are copies of one model."""
    if not isinstance(replicas, (list, tuple)) or not replicas:
        raise TypeError("replicas must be a list with one tree of parameters for each device")
    first, *others = flat = [tree.flatten(replica) for replica in replicas]
    for number, leaves in enumerate(others, 1):
        if unmatched := leaves.keys() ^ first.keys():
            raise ValueError(
                f"parameter {min(unmatched)!r} is in only one of replicas 0 and {number}"
            )
    for number, leaves in enumerate(flat):
        for name, leaf in leaves.items():
            device_of(leaf, None, f"parameter {name!r} of replica {number}")
            got, expected = ((tuple(x.shape), dtype_name(x)) for x in (leaf, first[name]))
            if got != expected:
                raise ValueError(
                    f"parameter {name!r} is {got} in replica {number}; expected {expected}"
                )
    return flat


class ReplicaStep:
    """One step over replicas: picks each parameter's home copy, and passes the result on."""

    def __init__(
        self, replicas: Sequence[Tree], multi: MultiGradients, state_homes: Mapping[str, DeviceId]
    ) -> None:
        """`state_homes` has the device of each parameter whose state already exists."""
        self._replicas, self._multi = replicas, multi
        self._leaves = flatten_replicas(replicas)
        names = self._leaves[0].keys()
        if extra := multi._parts.keys() - names:
            raise ValueError(f"gradient {min(extra)!r} has no parameter of that name")
        self._devices = {
            name: [device_of(leaves[name]) for leaves in self._leaves] for name in names
        }
        device_ids = {
            name: [device.id for device in devices] for name, devices in self._devices.items()
        }
        self.homes = {
            name: home
            for name, home in {**multi._homes, **state_homes}.items()
            if home in device_ids.get(name, ())
        }
        # A replica may itself span devices, so each parameter chooses among those that hold it.
        for choice in sorted({tuple(sorted(ids)) for ids in device_ids.values()}):
            sizes = {
                n: bytes_of(self._leaves[0][n])
                for n in names
                if tuple(sorted(device_ids[n])) == choice
            }
            assign_homes(sizes, choice, self.homes)
        self._home_replica = {name: device_ids[name].index(self.homes[name]) for name in names}
        self.params = {name: self._leaves[at][name] for name, at in self._home_replica.items()}
        self.grads = {
            name: multi._sum(name, self._devices[name][at]) if name in multi._parts else None
            for name, at in self._home_replica.items()
        }

    @property
    def writes_in_place(self) -> bool:
        """Whether the step changes any of the caller's arrays."""
        return any(self._devices[n][0].writable(x) for n, x in self._leaves[0].items())

    def finish(self, params: Mapping[str, Array], changed: bool) -> Sequence[Tree]:
        """Copy the stepped parameters to every replica, and empty the gradients."""
        results = []
        with guard_all(
            devices[self._home_replica[name]] for name, devices in self._devices.items()
        ):
            for number, (replica, leaves) in enumerate(zip(self._replicas, self._leaves)):
                new = dict(leaves)
                for name, leaf in leaves.items():
                    device = self._devices[name][number]
                    if not changed or self.grads[name] is None or leaf is params[name]:
                        continue
                    if device.writable(leaf):
                        with device.guard():
                            leaf[...] = device.to_device(params[name])
                    else:
                        new[name] = device.to_device(params[name])
                results.append(tree.updated(replica, list(leaves.values()), list(new.values())))
        multi = self._multi
        multi._parts.clear()
        multi._homes.update(self.homes)
        for name, at in self._home_replica.items():
            multi._devices.setdefault(self.homes[name], self._devices[name][at])
        return results
