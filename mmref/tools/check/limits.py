"""How much `mmref check` will read. Past any of these it refuses the file."""

from mmref.errors import UserError

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 100  # of shell constructs, function calls, expansions and YAML collections
MAX_STEPS = 300_000  # a step is about one statement, one word or 64 characters of expanded text
TOO_DEEP = f"is nested more than {MAX_NESTING} deep, which is the limit"


class Budget:
    """The work spent on one file. As a context manager, it goes one level deeper."""

    def __init__(self) -> None:
        self.steps = 0
        self.depth = 0

    @property
    def low(self) -> bool:
        """It is time to stop unrolling loops and trying other branches."""
        return self.steps > MAX_STEPS // 20

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise UserError(f"takes more than {MAX_STEPS:,} steps to follow, which is the limit")

    def __enter__(self) -> None:
        self.spend()
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise UserError(TOO_DEEP)

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
