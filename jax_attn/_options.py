"""What is known of a call while tracing."""

import dataclasses

INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    """Query i sees key j when `i + lower <= j <= i + upper`.

    The operands `scales` and `bands`, where present, take the place of these numbers.
    """

    scale: float = 1.0
    lower: int = -INT32_MAX
    upper: int = INT32_MAX
    requires_kernel: bool = False
