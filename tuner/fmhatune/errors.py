"""The errors that users are meant to read."""

from importlib.util import find_spec


class UsageError(ValueError):
    """Bad input or set-up. The message is one line that names the cause; the command line exits 2."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(f"{missing[0]} is not installed: install 'fmhatune[{extra}]'")
