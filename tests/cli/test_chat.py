"""The chat and the flags of `edgellm run`, over a model that only records what it is asked."""

import io
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import tiny
import tiny_vision

from edgellm.cli.answer import stats_line
from edgellm.generation.prompts import encode
from edgellm.tasks.generate import Generation, Piece, Stats
from edgellm.tasks.images import encode_images, has_media

CONTEXT = 200


class Recorder:
    """Answers with `length` dots, or as many as there is room for. A character is a token."""

    def __init__(self):
        self.manifest = SimpleNamespace(context=CONTEXT, task={}, generation={})
        self.tokenizer, self.length = tiny.tokenizer(), 3
        self.prompts, self.settings = [], []

    def stream(self, prompt, **settings):
        variables = settings.get("chat_template_kwargs")
        if has_media(prompt):
            tokens = encode_images(prompt, self.tokenizer, self.manifest.task, CONTEXT, variables).tokens
        else:
            tokens = encode(prompt, self.tokenizer, settings["raw"], CONTEXT, variables)
        self.prompts.append(self.tokenizer.decode(tokens))
        self.settings.append(settings)
        piece = Piece("." * min(self.length, CONTEXT - len(tokens)))
        reason = "stop_token" if len(piece) == self.length else "context"
        piece.generation = Generation(Stats(len(tokens), stop_reason=reason), str(piece))
        return [piece]


@pytest.fixture
def model(monkeypatch):
    made = Recorder()
    monkeypatch.setattr(sys.modules["edgellm.cli.run"], "open_model", lambda *_, **__: made)
    return made


@pytest.fixture(params=["pipe", "terminal"])
def chat(cli, model, monkeypatch, request):
    def call(lines, *flags):
        stdin = io.StringIO("\n".join(lines))
        stdin.isatty = lambda: request.param == "terminal"
        monkeypatch.setattr("sys.stdin", stdin)
        return cli("run", "model", *flags).err

    return call


def test_a_long_chat_drops_many_turns_at_a_time_and_says_so(chat, model):
    lines = [f"q{n:02}" for n in range(30)]
    said = chat(lines)
    assert len(model.prompts) == 30
    assert max(map(len, model.prompts)) <= CONTEXT * 3 // 4
    for n, prompt in enumerate(model.prompts[1:], 1):
        assert prompt.endswith(f"<user>{lines[n - 1]}<assistant>...<user>{lines[n]}<assistant>")
    restarts = sum(not later.startswith(earlier) for earlier, later in pairwise(model.prompts))
    assert said.count("is full. Dropped the 3 oldest turns, and kept 3.") == restarts == 8


def test_a_short_limit_on_the_answer_leaves_more_room_for_the_chat(chat, model):
    assert "Dropped" not in chat(["abc"] * 8, "--max-new-tokens", 3)
    assert len(model.prompts[-1]) > CONTEXT * 3 // 4


def test_the_newest_turn_is_kept_where_it_fits(chat, model):
    assert "Dropped the oldest turn, and kept 1." in chat(["a" * 20, "b" * 70, "c" * 30])
    assert model.prompts[-1].startswith("<user>b")


def test_an_answer_that_is_cut_drops_older_turns_and_is_kept(chat, model):
    model.length = 90
    said = chat(["a", "b", "go on"])
    assert (
        "Stopped at the end of the context, 200 tokens.\nThe context, 200 tokens, is full. Dropped the oldest" in said
    )
    assert model.prompts[-1] == f"<user>b<assistant>{'.' * 74}<user>go on<assistant>"


@pytest.mark.parametrize("length", [CONTEXT - len("<user><assistant>"), 100_000])
def test_a_message_that_cannot_fit_is_refused_and_drops_nothing(chat, model, length):
    assert "does not fit in the context, 200 tokens" in chat(["a", "x" * length, "b"])
    assert model.prompts == ["<user>a<assistant>", "<user>a<assistant>...<user>b<assistant>"]


def test_a_message_that_fits_only_alone_is_answered(chat, model):
    assert "Dropped the oldest turn, and kept 0." in chat(["a", "x" * 175])
    assert model.prompts[-1] == f"<user>{'x' * 175}<assistant>"


def test_images_and_template_variables_count_and_outlast_the_first_turn(chat, model, tmp_path):
    model.manifest.task = tiny_vision.settings(tmp_path)
    model.tokenizer = tiny_vision.tokenizer()
    model.tokenizer.chat_template = "{{ opening }}" + tiny_vision.TEMPLATE
    tiny_vision.image(40, 48).save(tmp_path / "a.png")
    flags = ["--image", tmp_path / "a.png", "--chat-template-kwargs", '{"opening": "Be brief."}']
    assert "Dropped" in chat([f"q{n}" for n in range(8)], *flags)
    assert {prompt.count("<|image_pad|>") for prompt in model.prompts} == {30}
    assert all(prompt.startswith("Be brief.<user><|vision_start|>") for prompt in model.prompts)
    assert max(len(model.tokenizer.encode(prompt)) for prompt in model.prompts) <= CONTEXT * 3 // 4


def test_raw_lines_stand_alone_and_outlast_a_long_one(chat, model):
    assert "201 tokens" in chat(["a", "x" * 201, "b"], "--raw")
    assert model.prompts == ["a", "b"]


def test_new_starts_again(chat, model):
    chat(["a", "/new", "b"])
    assert model.prompts[-1] == "<user>b<assistant>"


def test_the_optional_settings_are_passed_only_when_given(cli, model):
    cli("run", "model", "hi")
    flags = ["--min-p", 0.1, "--presence-penalty", 0, "--frequency-penalty", -1, "--min-new-tokens", 2]
    cli("run", "model", "hi", *flags, "--chat-template-kwargs", '{"think": false}', "--no-prefix-cache")
    plain, given = model.settings
    assert {name: given[name] for name in given.keys() - plain.keys()} == {
        **{"min_p": 0.1, "presence_penalty": 0, "frequency_penalty": -1, "min_new_tokens": 2},
        **{"chat_template_kwargs": {"think": False}, "prefix_cache": False},
    }


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["{a: 1}"], "is not JSON"),
        (["null"], "cannot be null"),
        (['{"tokenize": 1}'], "cannot set"),
        (["{}", "--raw"], "--raw"),
    ],
)
def test_bad_template_variables_are_refused_before_the_model_is_looked_for(cli, given, cause):
    assert cause in cli("run", "/no/model", "hi", "--chat-template-kwargs", *given, status=2).err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_with_no_byte_order_mark_is_refused(cli, model, encoding, tmp_path, monkeypatch):
    (file := tmp_path / "prompt.txt").write_text("hi\n", encoding)
    for given in (["--prompt-file", file], ["-"], []):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
        assert "NUL bytes, as UTF-16" in cli("run", "model", *given, status=2).err


def test_a_huge_prompt_is_not_read_to_its_end(cli, monkeypatch):
    monkeypatch.setattr("edgellm.base.text_files.MAX_BYTES", 2**20)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(data := io.BytesIO(b"a" * 2**22)))
    assert "over 1 MiB in standard input" in cli("run", "/no/model", "-", status=2).err
    assert data.tell() == 2**20 + 1


def test_the_stats_line_shows_cached_tokens_if_there_are_any():
    assert stats_line(Stats(4064, 11, decode_seconds=0.1)) == "[11 tokens, 100 a second]"
    assert stats_line(Stats(4064, cached_tokens=4032)).endswith("; 4,032 of 4,064 prompt tokens cached]")
