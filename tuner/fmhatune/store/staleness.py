"""Whether a stored result still speaks for the kernel that would run today."""

from fmhatune.catalog.families import current_family
from fmhatune.host import machine
from fmhatune.records import Study


def staleness(study: Study) -> str | None:
    """Why a study is stale, or None: the first field that differs from today's, as far as this machine can tell.

    A user's own generator is not at hand to ask.
    """
    if study.family is None and current_family(study.arch, study.source_hash) is None:
        return "source_hash: the kernel has been edited since"
    if (dsl := machine.installed("nvidia-cutlass-dsl")) not in (None, study.dsl_version):
        return f"dsl_version: it was built with {study.dsl_version}, and {dsl} is installed"
    for card in machine.cards():
        if card.name == study.gpu and card.driver != study.driver:
            return f"driver: it was timed under {study.driver}, and this card has {card.driver}"
    return None
