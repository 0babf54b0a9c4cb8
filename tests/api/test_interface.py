"""Outside programs are written against interface.txt. It may grow, but no line of it may stop being true.

`PYTHONPATH=tests/support python -m tests.api.test_interface` adds what is new.
"""

import dataclasses
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer.main

import edgellm
from edgellm import errors
from edgellm.api import backend, encoder_decoder, model, speech, text_encoder
from edgellm.api.modules.compiled import CompiledModule
from edgellm.cli import app
from edgellm.tasks.generate import Generation, Logprob, Piece, Stats
from edgellm.tasks.responses.structure import ToolCall
from edgellm.tasks.transcribe_options import StreamOptions, TranscribeOptions
from edgellm.tasks.transcript import Segment, Transcript, Word

PINNED = Path(__file__).with_name("interface.txt")
MODELS = (model.Model, *encoder_decoder.MODELS.values(), speech.SpeechModel, CompiledModule)
MODELS += (text_encoder.TextEncoderModel, *text_encoder.ENCODERS.values())
RESULTS = (Generation, Logprob, Piece, Stats, ToolCall, Transcript, Segment, Word, speech.Speech)
INTERNAL = ("turn", "loop", "count", "cannot_generate")


def arguments(name, function):
    """A line for each, with its place and its default, and one that names those that must be given."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} needs ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, p in enumerate(named):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name} takes {p.name}{default}" + ("" if p.kind is p.KEYWORD_ONLY else f" at {place}")
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        yield f"{name} takes keywords"


def describe(name, member):
    return arguments(name, member) if inspect.isfunction(member) else [name]


def members(kind):
    """Only its own, so each model lists what it adds to `Model`."""
    for name in sorted({*vars(kind), *inspect.get_annotations(kind)} - set(INTERNAL)):
        if not name.startswith("_") or name == "__call__":
            yield from describe(f"{kind.__name__}.{name}", getattr(kind, name, None))


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        needed = (
            p.opts[0] if p.param_type_name == "option" else str(n) for n, p in enumerate(command.params) if p.required
        )
        yield f"edgellm {name} needs ({', '.join(needed)})"
        for place in range(sum(p.param_type_name == "argument" for p in command.params)):
            yield f"edgellm {name} takes an argument at {place}"
        for p in (p for p in command.params if p.param_type_name == "option"):
            yield from (
                f"edgellm {name} takes {flag}{' VALUE' * (not p.is_flag)}" for flag in p.opts + p.secondary_opts
            )


def interface():
    for name in edgellm.__all__:
        yield from describe(f"edgellm.{name}", getattr(edgellm, name))
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, edgellm.EdgeLLMError):
            yield f"edgellm.errors.{name} is an EdgeLLMError"
    for kind in (*MODELS, *RESULTS):
        yield from members(kind)
    yield from (f"{kind.__name__} is a Model" for kind in MODELS[1:] if issubclass(kind, model.Model))
    settings = {
        "generate": model.SETTINGS,
        "speak": speech.SETTINGS,
        "transcribe": [field.name for field in dataclasses.fields(TranscribeOptions)],
        "transcribe_stream": [field.name for field in dataclasses.fields(StreamOptions)],
        "torch.compile": backend.OPTIONS,
    }
    yield from (f"{call} has the setting {name}" for call, names in settings.items() for name in names)
    for group in ("console_scripts", "torch_dynamo_backends"):
        yield from (f"{group} has {point.name}" for point in entry_points(group=group, name="edgellm"))
    yield from commands()


def holds(line, facts):
    """What had to be given may become optional."""
    subject, needs, given = line.partition(" needs ")
    if needs:
        names = set(given.strip("()").split(", ")) | {""}
        now = (fact.partition(needs)[2] for fact in facts if fact.startswith(subject + needs))
        return any(set(each.strip("()").split(", ")) <= names for each in now)
    return line in facts or ("=" not in line and line in {re.sub(r"=\S+", "", fact) for fact in facts})


def test_the_public_interface_has_lost_nothing():
    facts = set(interface())
    assert [line for line in PINNED.read_text().splitlines() if not holds(line, facts)] == []


@pytest.mark.parametrize(
    ("load", "kept"),
    [
        (lambda path, device="cuda", more=1: None, True),
        (lambda path=".", device="cuda": None, True),
        (lambda path: None, False),
        (lambda folder, device="cuda": None, False),
        (lambda path, more=1, device="cuda": None, False),
        (lambda path, device="cpu": None, False),
        (lambda path, device="cuda", *, more: None, False),
    ],
)
def test_an_addition_passes_and_any_other_change_fails(load, kept):
    lines = list(arguments("edgellm.load", lambda path, device="cuda": None))
    assert all(holds(line, set(arguments("edgellm.load", load))) for line in lines) == kept


if __name__ == "__main__":
    old = PINNED.read_text().splitlines()
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys([*old, *interface()])))
