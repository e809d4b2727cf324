"""The hook through which `slimstep.migrations`, which the core cannot import, reads old pickles."""

import functools
from typing import Any


@functools.singledispatch
def upgrade_fields(instance: object, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an object that is being unpickled, as this release would pickle them."""
    return fields
