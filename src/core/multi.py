"""Gradients from several devices, summed on each parameter's home device."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from . import tree
from .accumulator import accumulate, check_alike
from .arrays import Array, bytes_of, dtype_name
from .backend import DeviceId
from .gradients import located
from .indexing import dense
from .norms import real_dtype
from .rule import as_float
from .site import Site, entered, site_of
from .tree import Tree


def assign_homes(
    sizes: Mapping[str, int], devices: Iterable[DeviceId], homes: dict[str, DeviceId]
) -> None:
    """Give each name that has no home the least loaded device, largest first.

    The result depends on no order of arguments and on nothing in the process.
    """
    loads = dict.fromkeys(sorted(set(devices)), 0)
    for name in sizes.keys() & homes.keys():
        if homes[name] in loads:
            loads[homes[name]] += sizes[name]
    for name in sorted(sizes.keys() - homes.keys(), key=lambda name: (-sizes[name], name)):
        homes[name] = min(loads, key=loads.__getitem__)
        loads[homes[name]] += sizes[name]


def _move(site: Site, array: Array, device: DeviceId) -> Array:
    """The array on another device of its own library."""
    if site.id == device:
        return array
    if site.backend.transfer:
        return site.backend.transfer(array, device)
    return site.backend.from_host(site.backend.to_host(array), device)


class _Part(NamedTuple):
    device: DeviceId
    weight: float
    site: Site
    array: Array


class MultiGradients:
    """Collects gradients from several sources and sums each on its parameter's home device.

    A home never changes. Homes are balanced by bytes over the devices of `replicas`, the model's
    copies, and are then the same in every process. Without `replicas` they are balanced over the
    sources present at the first `remove`.
    """

    def __init__(self, replicas: Sequence[Tree] | None = None) -> None:
        self._parts: dict[str, list[_Part]] = {}
        self._sizes: dict[str, int] = {}
        self._sites: dict[DeviceId, Site | None] = {}
        self._homes: dict[str, DeviceId] = {}
        if replicas is not None:
            for replica in as_replicas(replicas):
                for name, (site, param) in located(replica).items():
                    self._sizes[name], self._sites[site.id] = bytes_of(param), site
            assign_homes(self._sizes, self._sites, self._homes)

    def add(self, grads: Tree, device: DeviceId | str | None = None, weight: float = 1.0) -> None:
        """Add a copy of one source's gradients, on `device` or else where they are."""
        weight = as_float(weight, "weight")
        found = located(grads)
        for name in found.keys() & self._parts.keys():
            check_alike(name, found[name][1], self._parts[name][0].array)
        parts = {}
        with entered(site for site, _ in found.values()):
            for name, (site, grad) in found.items():
                target = site.id if device is None else DeviceId.parse(device)
                if target != site.id and target not in site.backend.devices():
                    known = ", ".join(map(str, site.backend.devices()))
                    raise ValueError(f"{site.backend.name} has no device {target}; it has {known}")
                kept = _move(site, dense(site, grad), target)
                kept = site.copy(kept) if kept is grad and site.writable(grad) else kept
                parts[name] = _Part(target, weight, site_of(kept), kept)
        for name, part in parts.items():
            self._parts.setdefault(name, []).append(part)
            self._sizes.setdefault(name, bytes_of(part.array))
            self._sites.setdefault(part.device, part.site)

    def remove(self, name: str) -> tuple[Array, DeviceId] | None:
        """The weighted sum for one parameter and the device that it is on; None if there is none.

        The sum is in float32 or wider, and is the same whatever order the sources came in.
        """
        if name not in self._parts:
            return None
        assign_homes(self._sizes, self._sites, self._homes)
        home = self._homes[name]
        site = self._sites[home]
        assert site
        total = self._sum(name, site)
        del self._parts[name]
        return total, home

    def _sum(self, name: str, home: Site) -> Array:
        xp = home.xp
        by_device = collections.defaultdict(list)
        for part in self._parts[name]:
            by_device[part.device].append(part)
        totals: dict[str, Array] = {}
        with home.entered():
            for _, parts in sorted(by_device.items()):
                terms = [(home.adopt(part.array), part.weight) for part in parts]
                if len(terms) > 1:  # Nothing orders sources on one device, so their values do.
                    real = getattr(xp, real_dtype(dtype_name(parts[0].array)))
                    ranked = xp.sort(xp.stack([xp.astype(x, real) * w for x, w in terms]), axis=0)
                    terms = [(ranked[row, ...], 1.0) for row in range(len(terms))]
                for array, weight in terms:
                    accumulate(totals, {name: (home, array)}, weight)
        return totals[name]


def as_replicas(replicas: Sequence[Tree]) -> list[dict[str, Array]]:
    """Each replica's leaves by name, checked to be copies of one model."""
    if not isinstance(replicas, (list, tuple)) or not replicas:
        raise TypeError("replicas must be a list with one tree of parameters for each device")
    first, *others = flat = [tree.flatten(replica) for replica in replicas]
    for number, leaves in enumerate(others, 1):
        if odd := leaves.keys() ^ first.keys():
            raise ValueError(f"parameter {min(odd)!r} is in only one of replicas 0 and {number}")
    for number, leaves in enumerate(flat):
        for name, leaf in leaves.items():
            site_of(leaf, None, f"parameter {name!r} of replica {number}")
            got, wanted = ((tuple(x.shape), dtype_name(x)) for x in (leaf, first[name]))
            if got != wanted:
                raise ValueError(
                    f"parameter {name!r} is {got} in replica {number}; wanted {wanted}"
                )
    return flat


class Spread:
    """One step over replicas: picks each parameter's home copy, and passes the result on."""

    def __init__(
        self, replicas: Sequence[Tree], multi: MultiGradients, known: Mapping[str, DeviceId]
    ) -> None:
        """`known` holds the homes where state already is."""
        self._replicas, self._multi = replicas, multi
        self._leaves = as_replicas(replicas)
        names = self._leaves[0].keys()
        if extra := multi._parts.keys() - names:
            raise ValueError(f"gradient {min(extra)!r} has no parameter of that name")
        self._sites = {name: [site_of(leaves[name]) for leaves in self._leaves] for name in names}
        devices = {name: [site.id for site in sites] for name, sites in self._sites.items()}
        self.homes = {
            name: home
            for name, home in {**multi._homes, **known}.items()
            if home in devices.get(name, ())
        }
        # A replica may itself span devices, so each parameter chooses among those that hold it.
        for choice in sorted({tuple(sorted(ids)) for ids in devices.values()}):
            sizes = {
                n: bytes_of(self._leaves[0][n])
                for n in names
                if tuple(sorted(devices[n])) == choice
            }
            assign_homes(sizes, choice, self.homes)
        self._at = {name: devices[name].index(self.homes[name]) for name in names}
        self.params = {name: self._leaves[at][name] for name, at in self._at.items()}
        self.grads = {
            name: multi._sum(name, self._sites[name][at]) if name in multi._parts else None
            for name, at in self._at.items()
        }

    def finish(self, params: Mapping[str, Array], changed: bool) -> Sequence[Tree]:
        """Copy the stepped parameters to every replica, and empty the gradients."""
        results = []
        with entered(sites[self._at[name]] for name, sites in self._sites.items()):
            for number, (replica, leaves) in enumerate(zip(self._replicas, self._leaves)):
                new = dict(leaves)
                for name, leaf in leaves.items():
                    site = self._sites[name][number]
                    if not changed or self.grads[name] is None or leaf is params[name]:
                        continue
                    if site.writable(leaf):
                        with site.entered():
                            leaf[...] = site.adopt(params[name])
                    else:
                        new[name] = site.adopt(params[name])
                results.append(tree.updated(replica, list(leaves.values()), list(new.values())))
        multi = self._multi
        multi._parts.clear()
        multi._homes.update(self.homes)
        for name, at in self._at.items():
            multi._sites.setdefault(self.homes[name], self._sites[name][at])
        return results
