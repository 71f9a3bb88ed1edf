"""What every part of a result is made from."""

from typing import Annotated

from msgspec import Meta, Struct

# The bounds keep every sum, ratio and logarithm of a stored figure finite, however the file was damaged.
Positive = Annotated[float, Meta(gt=1e-30, lt=1e30)]
NotNegative = Annotated[float, Meta(ge=0, lt=1e30)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Samples = Annotated[list[Positive], Meta(min_length=1)]


class Record(Struct, omit_defaults=True):
    """A JSON object. A field that still has its default is left out.

    So the only defaults are None, an empty list, and UNSET for a field that can also be null. A field has one if
    only some runs have it, or if other tools do not record it.
    """
