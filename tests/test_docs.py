"""The docs' Python runs, with a tiny model for each named one. Their links lead somewhere."""

import re
from pathlib import Path

import av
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
from emulator.modules import emulating_modules
from PIL import Image

import edgellm
from tests.frontend import test_adapters as adapters

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"
torch.library.define("mylib::cube", "(Tensor x, float shift) -> Tensor")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        assert not anchor or anchor in [
            re.sub("[.,]", "", title).lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", text)
        ]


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


def save_vl(folder):
    tiny_vision.save(tiny_vision.model("qwen2.5-vl"), folder)


def save_detector(folder):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", out_indices=[2]
    )
    widths = dict.fromkeys(("d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 32)
    levels = {"encoder_in_channels": [8], "decoder_in_channels": [32], "feat_strides": [8], "encode_proj_layers": [0]}
    sizes = {"num_feature_levels": 1, "decoder_layers": 1, "num_queries": 4, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.RTDetrConfig(backbone_config=backbone, **widths, **levels, **sizes)
    transformers.RTDetrForObjectDetection(config).save_pretrained(folder)
    transformers.RTDetrImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)


def save_lora(folder):
    folder.parent.mkdir(exist_ok=True)
    adapters.save(folder, "", adapters.adapt(tiny.model("qwen3"), adapters.QUERY))


# A word of a model's name, what saves its stand-in, and the options that keep that quick.
STAND_INS = {
    "whisper": (lambda folder: encoder_decoder.original("whisper").save_pretrained(folder), {"dtype": "float32"}),
    "t5": (save_t5, {"max_context": 80}),
    "VL": (save_vl, {"max_context": 96}),
    "vlm": (save_vl, {"max_context": 96}),
    "all-MiniLM": (lambda folder: tiny_encoders.save("distilbert", folder), {"max_batch": 1}),
    "cross-encoder": (lambda folder: tiny_encoders.save("reranker", folder), {"max_batch": 1}),
    "voice": (lambda folder: tiny_speech.save("custom", folder), {"max_context": 36}),
}


def snippets(page, clients=False):
    """server/test_manual.py runs the server's clients."""
    return [block for block in blocks(page, "python") if ("base_url=" in block) == clients]


@pytest.fixture
def made(checkpoint, tmp_path, monkeypatch, no_builds):
    """The tiny models that were compiled in place of the named ones."""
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
    return made


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p) and p != RECIPES], ids=lambda page: page.name)
def test_python_runs(page, made):
    speech.write_wav("talk.mp3", encoder_decoder.noise(0.5))
    for name in ("before.jpg", "after.jpg"):
        Image.new("RGB", (16, 16)).save(name)
    save_lora(Path("adapters/sql"))
    names = {"edgellm": edgellm, "torch": torch}
    for block in snippets(page):
        exec(block, names)
    assert made or callable(names["cube"])


def test_python_runs_in_the_recipe_for_a_camera(made, monkeypatch):
    def open_pattern(device, format, opens=av.open):
        av.ContainerFormat(format)  # which raises if PyAV lacks it
        return opens("testsrc=size=32x32", format="lavfi")

    monkeypatch.setattr(av, "open", open_pattern)
    exec(snippets(RECIPES)[0], names := {})
    assert names["answer"] in ("yes", "no")


def test_python_runs_in_the_recipe_for_a_detector(tmp_path, monkeypatch):
    def compile_here(module, compile=torch.compile, **given):
        return compile(module, **given | {"options": given["options"] | {"device": "cpu", "target": "sm120"}})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", compile_here)
    save_detector("PekingU/rtdetr_r18vd")
    tiny_vision.image(32, 32).save("before.jpg")
    (_, block), names = snippets(RECIPES), {}
    with emulating_modules():
        exec(block, names)
    expected = names["detector"](**names["processor"](names["image"], return_tensors="pt"))
    for name in ("logits", "pred_boxes"):
        torch.testing.assert_close(names["outputs"][name], expected[name], rtol=1e-3, atol=1e-4)
