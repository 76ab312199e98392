"""The two ways in which a check can fail. Their messages are the report."""


class VerdictError(Exception):
    """The base of both."""

    exit_code: int


class NotExactError(VerdictError):
    """A resumed script does not do what the unbroken one did."""

    exit_code = 1


class UncheckedError(VerdictError):
    """The script fails by itself, differs from itself, or has nothing to resume."""

    exit_code = 2
