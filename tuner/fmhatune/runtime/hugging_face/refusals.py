"""The errors with which a model is refused."""

from fmhatune.errors import UsageError


class Refusal(UsageError):
    """The kernels cannot compute what a model asks for. Its argument is the cause."""

    def __str__(self) -> str:
        return f"fmhatune cannot run this model's attention: {self.args[0]}"


class OwnAttention(Refusal):
    """A model does some of attention's work in its own code, where the kernels cannot take it over."""
