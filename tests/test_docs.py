"""The docs' Python runs, with a tiny model for each named one. Their links lead somewhere."""

import re
from pathlib import Path

import breadth
import pytest
import speech
import survey
import tiny
import tiny_encoder_decoder as encoder_decoder
import tiny_encoders
import tiny_speech
import tiny_vision
import torch
import transformers
from PIL import Image

import edgellm
from tests.frontend import test_adapters as adapters

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
torch.library.define("mylib::cube", "(Tensor x, float shift) -> Tensor")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", text)]


@pytest.mark.parametrize("title", [*breadth.TITLES.values(), "Operators"])
def test_a_survey_rewrites_its_own_tables_alone(title, tmp_path):
    before = (ROOT / "docs/surveys.md").read_text()
    (page := tmp_path / "surveys.md").write_text(before)
    tables = before.split(f"\n## {title}\n")[1].split("\n## ")[0].split("-->\n\n")[1]
    survey.update_docs(title, ["| new |"], page)
    assert page.read_text() == before.replace(tables, "| new |\n")


def save_t5(folder):
    config = encoder_decoder.CONFIGS["t5"].to_dict() | {"vocab_size": 256, "num_layers": 1, "num_decoder_layers": 1}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**config)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def save_lora(folder):
    folder.parent.mkdir(exist_ok=True)
    adapters.save(folder, "", adapters.adapt(tiny.model("qwen3"), adapters.QUERY))


# A word of a model's name, what saves its stand-in, and the options that keep that quick.
STAND_INS = {
    "whisper": (lambda folder: encoder_decoder.original("whisper").save_pretrained(folder), {"dtype": "float32"}),
    "t5": (save_t5, {"max_context": 80}),
    "VL": (lambda folder: tiny_vision.save(tiny_vision.model("qwen2.5-vl"), folder), {"max_context": 96}),
    "all-MiniLM": (lambda folder: tiny_encoders.save("distilbert", folder), {"max_batch": 1}),
    "cross-encoder": (lambda folder: tiny_encoders.save("reranker", folder), {"max_batch": 1}),
    "voice": (lambda folder: tiny_speech.save("custom", folder), {"max_context": 36}),
}
SNIPPETS = [page for page in PAGES if blocks(page, "python") and page.name != "serving.md"]  # see test_manual.py


@pytest.mark.parametrize("page", SNIPPETS, ids=lambda page: page.name)
def test_python_runs(page, checkpoint, tmp_path, monkeypatch, no_builds):
    compile, load, made = edgellm.compile, edgellm.load, []

    def compile_tiny(model, **options):
        if isinstance(model, str):
            save, small = next((each for word, each in STAND_INS.items() if word in model), (None, {"max_context": 96}))
            model, options = tmp_path / str(len(made)) if save else checkpoint, options | small
            if save:
                model.mkdir()
                save(model)
        made.append(compile(model, **options | {"target": "sm120", "device": "cpu"}))
        return made[-1]

    def load_tiny(path, **options):
        return load(path, "cpu", **options) if Path(path).exists() else compile_tiny(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(edgellm, "compile", compile_tiny)
    monkeypatch.setattr(edgellm, "load", load_tiny)
    speech.write_wav("talk.mp3", encoder_decoder.noise(0.5))
    for name in ("before.jpg", "after.jpg"):
        Image.new("RGB", (16, 16)).save(name)
    save_lora(Path("adapters/sql"))
    names = {"edgellm": edgellm, "torch": torch}
    for block in blocks(page, "python"):
        exec(block, names)
    assert made or callable(names["cube"])
