"""The errors that users are meant to read."""


class UsageError(ValueError):
    """Bad input or set-up. The message is one line that names the cause; the command line exits 2."""
