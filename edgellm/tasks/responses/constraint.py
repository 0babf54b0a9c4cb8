"""The grammar of a whole answer: its reasoning, and then its calls or its content."""

from __future__ import annotations

from edgellm.tasks.responses.calls import HARMONY, Llama
from edgellm.tasks.responses.formats import Format
from edgellm.tasks.responses.lark import ANY, Lark
from edgellm.tasks.responses.structure import Structure


def answer_grammar(form: Format, structure: Structure) -> tuple[str, set[int]]:
    """Its Lark source, and the tokens that it names."""
    lark = Lark(form.markers)
    choices = [_calls(lark, form, structure)] if form.calls else []
    if not structure.required:
        choices.append(_content(lark, form, structure))
    return lark.source(f"{_reasoning(lark, form)} {lark.either(choices)}"), lark.tokens


def _reasoning(lark: Lark, form: Format) -> str:
    if form.harmony:
        opening = lark.markup("<|channel|>analysis<|message|>")
        return f"({opening} {lark.through('<|end|>')} {lark.markup(HARMONY.turn)})?"
    if (reasoning := form.reasoning) is None or form.closed:
        return ""
    rest = f"{lark.through(reasoning.closing)} {lark.markup(reasoning.gap)}"
    return rest if form.opened else f"({lark.markup(reasoning.opening + reasoning.label)} {rest})?"


def _calls(lark: Lark, form: Format, structure: Structure) -> str:
    assert form.calls
    opening = form.calls.opening
    if isinstance(form.calls, Llama):
        start = f"{lark.markup(opening)}?" if opening in form.markers.tokens else ""
    elif structure.required or structure.answer or form.harmony:
        start = lark.markup(opening)
    else:
        start = lark.through(opening)
    return f"{start} {form.calls.rule(lark, structure.parameters, structure.parallel)}"


def _content(lark: Lark, form: Format, structure: Structure) -> str:
    # Nothing but its brace tells Llama's call from text.
    free = r"/\s*([^\s{](?s:.*))?/" if isinstance(form.calls, Llama) else ANY
    header = lark.markup("<|channel|>final<|message|>") if form.harmony else ""
    return f"{header} {lark.rule(structure.answer or free)}"
