"""Writes a grammar in llguidance's Lark. A caller's text enters it only through `literal`, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable

from edgellm.tasks.responses.cursor import Markers

ANY = "/(?s:.*)/"  # no regex matches a control token


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """Each method returns an expression, for use in later rules."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.tokens: set[int] = set()  # that the grammar names
        self._rules: dict[tuple[str, str], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"r{len(self._rules)}")

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(bodies))

    def markup(self, marker: str) -> str:
        ids, parts = self.markers.tokens, self.markers.split(marker)
        self.tokens.update(ids[part] for part in parts if part in ids)
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        if marker in self.markers.tokens:
            return f"{ANY} {self.markup(marker)}"
        return self.rule(f"{ANY} {literal(marker)}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}{opts}: {body}" for (opts, body), name in self._rules.items())])
