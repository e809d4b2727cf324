"""The warning for a format that has fewer bits than one of a rule's states needs."""

from collections.abc import Collection

from .hyperparameters import Hyperparameters, plain_view
from .rule import Rule

#: The formats that some rule or setting makes unsafe.
MAYBE_UNSAFE = ("int4",)


def unsafe_format_warnings(
    rule: Rule, hyper: Hyperparameters, formats: Collection[str]
) -> set[str]:
    """A message for each of `formats` that is unsafe with these hyperparameters."""
    if "int4" in formats and rule.least_bits:
        for bits, cause in rule.least_bits(plain_view(rule, *hyper)).values():
            if bits > 4:
                return {f'int4 state is unsafe for {rule.name}: {cause}. Use state="int8"'}
    return set()
