"""The page that the report and the service share. The report carries its answers inside, and the service gives them."""

import json
from pathlib import Path
from typing import Any

from fmhatune.errors import require_extra
from fmhatune.report.parts import Section
from fmhatune.report.views import Views

# What one file holds in detail, so that it stays small and quick however large the database is.
_MOST_CARDS, _MOST_PROBLEMS, _MOST_VARIANTS = 20, 60, 1200


def _sections(sections: list[Section]) -> dict[str, Any]:
    return {"sections": [section.to_json() for section in sections]}


def answer(views: Views, route: str) -> dict[str, Any]:
    """The data that the page gets for a route. Raises KeyError for a route that names nothing."""
    match route.split("/"):
        case ["cards"]:
            cards = [card.to_json() for card in views.cards.values()]
            return {"stamp": views.stamp, "cards": cards, **_sections([] if cards else [views.empty])}
        case ["card", card]:
            return _sections(views.overview(card))
        case ["problem", key]:
            return {"variants": list(views.variants(key).items()), **_sections(views.problem(key))}
        case ["problem", key, result]:
            return _sections(views.variant(key, result))
    raise KeyError(route)


def _shared_out(room: int, needs: dict[str, int]) -> dict[str, int]:
    """How much of the room each gets. What one does not need of an even share goes to the others."""
    shares = {}
    for served, name in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[name] = min(needs[name], room // (len(needs) - served))
        room -= shares[name]
    return shares


def _every_answer(views: Views) -> dict[str, Any]:
    cards = list(views.cards.values())[:_MOST_CARDS]
    room = _shared_out(_MOST_PROBLEMS, {card.id: len(card.studies) for card in cards})
    listed = [card.to_json(room[card.id]) for card in cards]
    answers = {"cards": answer(views, "cards") | {"cards": listed, "left_out": len(views.cards) - len(cards)}}
    keys = [key for card in listed for key, _ in card["problems"]]
    routes = [*(f"card/{card.id}" for card in cards), *(f"problem/{key}" for key in keys)]
    answers |= {route: answer(views, route) for route in routes}
    variants = {key: list(views.variants(key)) for key in keys}
    for key, count in _shared_out(_MOST_VARIANTS, {key: len(ids) for key, ids in variants.items()}).items():
        details = views.each_variant(key, variants[key][:count])
        answers |= {f"problem/{key}/{each}": _sections(sections) for each, sections in details.items()}
    return answers


def page(views: Views | None) -> str:
    """The page's HTML. With no `views` to embed, it asks the server that it came from."""
    require_extra("report", "plotly")
    from plotly.offline import get_plotlyjs

    def text_of(name: str) -> str:
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    data = json.dumps(views and _every_answer(views), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    scripts = [get_plotlyjs(), f"const CARRIED = {data};", text_of("sections.js"), text_of("page.js")]
    before, after = text_of("page.html").replace("/* style */", text_of("page.css")).split("<!-- scripts -->")
    return before + "".join(f"<script>{script}</script>\n" for script in scripts) + after
