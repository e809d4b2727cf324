"""The global norm and the count of non-finite elements, from one read of the gradients."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .arrays import Array, Scalar, size_of
from .execute import by_tensor, overall, run
from .kernel import Batch, Kernel, Totals
from .norms import norm_from, norm_kernel, real_dtype
from .ops import SCALARS
from .site import Site, to_host
from .work import Ranks


class Bundle(NamedTuple):
    """Non-empty arrays of one dtype on one site."""

    site: Site
    dtype: str
    direct: bool
    names: Sequence[str]
    arrays: list[Array]
    sizes: Sequence[int]
    addresses: list[int] | None = None
    ranks: Ranks | None = None

    def batch(self, scalars: Mapping[str, Scalar], **others: list[Array]) -> Batch:
        """A batch with these arrays as its buffer "x"."""
        zeros = [0] * len(self.sizes)
        addresses = {"x": self.addresses} if self.addresses else {}
        return Batch(self.sizes, {"x": self.arrays, **others}, [scalars], zeros, zeros, addresses)

    def run(
        self, kernel: Kernel, scalars: Mapping[str, Scalar], **others: list[Array]
    ) -> Totals | None:
        return run(self.site, kernel, self.batch(scalars, **others), self.direct)

    def stored_values(self) -> "Bundle":
        """The bundle with each sparse array replaced by the values that it stores."""
        found = [self.site.entries(array) for array in self.arrays]
        values = [entries[1] if entries else array for entries, array in zip(found, self.arrays)]
        kept = [(name, x) for name, x in zip(self.names, values) if size_of(x)]
        arrays = [x for _, x in kept]
        return self._replace(
            names=[name for name, _ in kept],
            arrays=arrays,
            sizes=list(map(size_of, arrays)),
            direct=all(map(self.site.direct, arrays)),
        )


class Survey(NamedTuple):
    norm: Scalar
    nonfinite: Scalar
    totals: list[tuple[Sequence[str], Totals]]


def culprits(totals: Iterable[tuple[Sequence[str], Totals]]) -> list[str]:
    """The tensors whose last total, the count of non-finite elements, is not zero."""
    return [name for names, part in totals for name, row in zip(names, by_tensor(part)) if row[-1]]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more if names else "another process's shard"


def survey(
    bundles: Iterable[Bundle],
    ranks: Sequence[Ranks] = (),
    squared_with: Scalar | None = None,
    on_device: bool = False,
) -> Survey:
    """With `squared_with`, an element is non-finite if the square of it times that is.

    With `on_device` the results are 0-d arrays, and nothing waits for them.
    """
    norms: dict[Ranks | None, Scalar] = dict.fromkeys([None, *ranks], 0.0)
    counts = dict(norms)
    kept = []
    for bundle in bundles:
        bundle = bundle if bundle.direct else bundle.stored_values()
        if not bundle.arrays:
            continue
        kernel = norm_kernel(bundle.dtype, squared_with is not None)
        totals = bundle.run(kernel, {"factor": squared_with})
        assert totals
        kept.append((bundle.names, totals))
        if on_device:
            xp = bundle.site.xp
            *sums, count = xp.unstack(xp.astype(overall(totals), xp.float64))
        else:
            *sums, count = to_host(overall(totals)).tolist()
        norm = norm_from(sums, real_dtype(bundle.dtype))
        norms[bundle.ranks] = SCALARS.hypot(norms[bundle.ranks], norm)
        counts[bundle.ranks] = counts[bundle.ranks] + count
    norm, count = norms[None], counts[None]
    for group in ranks:
        square, more = group.sum([norms[group] * norms[group], counts[group]])
        norm, count = SCALARS.hypot(norm, SCALARS.sqrt(square)), count + more
    return Survey(norm, count, kept)


def clip_factor(norm: Scalar, limit: float) -> Scalar:
    """What brings a finite norm within the limit."""
    over = norm > limit
    return SCALARS.where(over, limit / SCALARS.where(over, norm, 1.0), 1.0)
