"""The error for mistakes that the user can mend."""


class UsageError(ValueError):
    """A wrong key, file or model. The message names the cause, so the command line shows no traceback."""
