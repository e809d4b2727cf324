"""What runs between kernels for rules that are not elementwise: norms, and matrix functions."""

from collections.abc import Sequence

from .arrays import dtype_name
from .execute import by_tensor, run, run_one
from .kernel import Batch, Totals
from .norms import norm_from, real_dtype
from .plan import Launch, Plan
from .rule import Rule, hyper_view
from .step_kernel import step_kernel, terms_kernel
from .work import Work


def add_norms(rule: Rule, plan: Plan, work: Work, batches: Sequence[Batch]) -> None:
    """Measure the rule's norms, over all shards, and give each tensor its own as scalars."""
    sums = {index: [0.0] * 3 * len(rule.norms) for index in plan.sites}
    for launch, batch in zip(plan.launches, batches):
        totals = run(launch.site, terms_kernel(launch.spec), batch, launch.direct)
        assert totals
        sums.update(zip(launch.members, by_tensor(totals)))
    for ranks in plan.ranks:
        assert work.shards
        members = [i for i in sums if (shard := work.shards[i]) and shard.ranks == ranks]
        joint = iter(ranks.sum([value for index in members for value in sums[index]]))
        sums.update({index: [next(joint) for _ in sums[index]] for index in members})

    def norms(index: int) -> dict[str, float]:
        real = real_dtype(dtype_name(work.params[index]))
        return {
            f"norms.{name}": norm_from(sums[index][3 * at : 3 * at + 3], real)
            for at, name in enumerate(rule.norms)
        }

    for launch, batch in zip(plan.launches, batches):
        pairs = zip(launch.members, batch.rows)
        batch.scalars = [{**batch.scalars[row], **norms(index)} for index, row in pairs]
        batch.rows = range(len(launch.members))


def step_matrix(launch: Launch, batch: Batch, position: int) -> Totals | None:
    """Step one tensor of a batch. Its matrix is the only temporary, and is freed after."""
    site, spec = launch.site, launch.spec
    assert spec.rule.matrix
    size, scalars = batch.sizes[position], batch.scalars[batch.rows[position]]
    arrays = {name: column[position] for name, column in batch.arrays.items()}
    arrays["matrix"] = site.zeros(tuple(arrays["param"].shape), spec.real)
    run_one(site, terms_kernel(spec), arrays, size, scalars)
    h = hyper_view(site.ops(), spec.rule, spec.variant, scalars)
    result = spec.rule.matrix[1](site.ops(), arrays["matrix"], h)
    if result.shape != arrays["matrix"].shape:
        raise ValueError(
            f"the matrix function of {spec.rule.name!r} returned shape {tuple(result.shape)}; "
            f"wanted {tuple(arrays['matrix'].shape)}"
        )
    # Under torch.autocast, products come back narrower than the kernel reads them.
    arrays["matrix"] = site.xp.astype(result, arrays["matrix"].dtype, copy=False)
    totals = run_one(site, step_kernel(spec), arrays, size, scalars, batch.keys[position])
    for name, column in batch.arrays.items():
        column[position] = arrays[name]
    return totals
