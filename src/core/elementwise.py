"""Check that a user's rule is elementwise where no tracer has shown it.

A rule is run on pieces of a tensor, padded to whole blocks, so a mean or a norm inside one would
be quietly wrong.
"""

from typing import Any

from .formats import parse_states
from .ops import Ops
from .rule import Rule, Settings, hyper_view
from .rules import RULES


def check_elementwise(rule: Rule, settings: Settings, ops: Ops, device: Any = None) -> None:
    if rule in RULES.values():
        return
    h = hyper_view(ops, rule, settings.variant, {**settings.scalars, "step": 2})
    h.norms = dict.fromkeys(rule.norms, 1.0)

    def first_elements(neighbours: list[float]) -> list[Any]:
        x = h.matrix = ops.asarray([[0.5, *neighbours]], dtype=ops.float32, device=device)
        state = dict.fromkeys(parse_states(settings.variant.states), x * x)
        param, new = rule.update(ops, x * 2.0**-20, -x, state, h)
        return [repr(float(ops.broadcast_to(y, x.shape)[0, 0])) for y in (param, *new.values())]

    if first_elements([0.25, 1.0]) != first_elements([-70.0, 9.0]):
        raise ValueError(
            f"rule {rule.name!r} is not elementwise: one element's update depends on the others. "
            "Use the rule's `norms` or `matrix` for what needs a whole tensor"
        )
