"""The page that the report and the service share. The report carries its answers inside, and the service gives them."""

import json
from pathlib import Path
from typing import Any

from fmhatune.errors import require_extra
from fmhatune.report.parts import Section
from fmhatune.report.views import EMPTY, Views

# What one file holds in detail, so that it stays small and quick however large the database is.
_MOST_CARDS, _MOST_PROBLEMS, _MOST_VARIANTS = 20, 40, 5


def _sections(sections: list[Section]) -> dict[str, Any]:
    return {"sections": [section.to_json() for section in sections]}


def answer(views: Views, route: str) -> dict[str, Any]:
    """The data that the page gets for a route. Raises KeyError for a route that names nothing."""
    match route.split("/"):
        case ["cards"]:
            cards = [card.to_json() for card in views.cards.values()]
            return {"stamp": views.stamp, "cards": cards, **_sections([] if cards else [EMPTY])}
        case ["card", card]:
            return _sections(views.overview(card))
        case ["problem", key]:
            return {"variants": list(views.variants(key).items()), **_sections(views.problem(key))}
        case ["problem", key, result]:
            return _sections(views.variant(key, result))
    raise KeyError(route)


def _every_answer(views: Views) -> dict[str, Any]:
    cards = list(views.cards.values())[:_MOST_CARDS]
    room, listed, answers = _MOST_PROBLEMS, [], {"cards": answer(views, "cards")}
    for number, card in enumerate(cards):
        listed.append(card.to_json(max(room - (len(cards) - number - 1), 1)))
        room -= len(listed[-1]["problems"])
        answers[f"card/{card.id}"] = answer(views, f"card/{card.id}")
        for key, _ in listed[-1]["problems"]:
            answers[f"problem/{key}"] = problem = answer(views, f"problem/{key}")
            del problem["variants"][_MOST_VARIANTS:]
            answers |= {(route := f"problem/{key}/{each}"): answer(views, route) for each, _ in problem["variants"]}
    answers["cards"] |= {"cards": listed, "left_out": len(views.cards) - len(cards)}
    return answers


def page(views: Views | None) -> str:
    """The page's HTML. With no `views` to embed, it asks the server that it came from."""
    require_extra("report", "plotly")
    from plotly.offline import get_plotlyjs

    data = json.dumps(views and _every_answer(views), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    here = Path(__file__)
    scripts = [get_plotlyjs(), f"const CARRIED = {data};", here.with_name("page.js").read_text(encoding="utf-8")]
    before, after = here.with_name("page.html").read_text(encoding="utf-8").split("<!-- scripts -->")
    return before + "".join(f"<script>{script}</script>\n" for script in scripts) + after
