"""`edgellm run`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from edgellm.base.options import Options
from edgellm.base.paths import user_path
from edgellm.cli import flags
from edgellm.cli.adapters import with_room
from edgellm.cli.answer import print_answer, user_message
from edgellm.cli.output import progress
from edgellm.cli.text import given_text
from edgellm.errors import EdgeLLMError

if TYPE_CHECKING:
    from edgellm.api.model import Model


def run(
    model: flags.BundleOrSource,
    prompt: Annotated[str | None, Argument(help="- reads standard input. Leave it out for a chat.")] = None,
    device: flags.Device = "cuda",
    max_new_tokens: Annotated[int | None, Option(help="The default is the checkpoint's, or the whole context.")] = None,
    temperature: flags.Temperature = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    image: Annotated[list[str] | None, Option(help="A file to show the model. May be repeated.")] = None,
    target: flags.Target = "auto",
    dtype: flags.DType = None,
    max_context: flags.MaxContext = None,
    kernels: flags.Kernels = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
    quantize: flags.Quantize = None,
    speculate: flags.Speculate = 0,
    quantize_head: flags.QuantizeHead = False,
    activations: flags.Activations = "auto",
    kv_cache: flags.KvCache = None,
    max_image_tokens: flags.MaxImageTokens = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a UTF-8 file.")] = None,
    min_p: Annotated[float | None, Option(help="Skip tokens less likely than this share of the likeliest.")] = None,
    presence_penalty: Annotated[float | None, Option(help="Lowers the logit of each token in the answer.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="The same, for each time that it is there.")] = None,
    min_new_tokens: Annotated[int | None, Option(help="Allow no stop token before this many.")] = None,
    chat_template_kwargs: Annotated[str | None, Option(metavar="JSON", help="Variables for the chat template.")] = None,
    no_prefix_cache: Annotated[bool, Option("--no-prefix-cache", help="Compute each prompt from its start.")] = False,
    draft: flags.Draft = None,
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="Answer in JSON that fits this schema.")] = None,
    regex: Annotated[str | None, Option(help="Answer with text that matches this.")] = None,
    group_size: flags.GroupSize = None,
    quantize_embeddings: flags.QuantizeEmbeddings = False,
    head_format: flags.HeadFormat = None,
    calibration: flags.Calibration = None,
    revision: flags.Revision = None,
    adapter: Annotated[str | None, Option(metavar="PATH", help="Answer with this LoRA adapter.")] = None,
) -> None:
    """Answer a prompt, or hold a chat."""
    options = flags.options_among(locals())
    prompt = given_text(prompt, prompt_file)
    shown = _image_parts(image, raw) if image else []
    variables = None if chat_template_kwargs is None else _template_kwargs(chat_template_kwargs, raw)
    structure = _structure(json_schema, regex)
    adapters = {} if adapter is None else {adapter: adapter}
    loaded = open_model(model, target, options, device, bool(shown), warm_up=prompt is None, adapters=adapters)
    settings: dict[str, Any] = {
        **{"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p},
        **{"repetition_penalty": repetition_penalty, "seed": seed, "stop": stop, "raw": raw},
    }
    more = {
        **{"min_p": min_p, "presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty},
        **{"min_new_tokens": min_new_tokens, "chat_template_kwargs": variables, "adapter": adapter},
        "prefix_cache": False if no_prefix_cache else None,
    }
    settings |= {name: value for name, value in more.items() if value is not None} | structure
    if prompt is None:
        from edgellm.api.text_encoder import TextEncoderModel
        from edgellm.cli.chat import hold_chat

        if isinstance(loaded, TextEncoderModel):  # before anyone types
            raise loaded.cannot_generate()
        hold_chat(loaded, settings, shown)
    else:
        print_answer(loaded, [user_message(prompt, shown)] if shown else prompt, settings)


def _image_parts(paths: list[str], raw: bool) -> list[Any]:
    """Read now, so that a bad file is refused before a long compile."""
    from edgellm.tasks.image_files import read_image

    if raw:
        raise EdgeLLMError("The chat template is what places an image in the prompt. Leave out --raw.")
    return [{"type": "image", "image": read_image(path, path)} for path in paths]


def _structure(schema_file: Path | None, regex: str | None) -> dict[str, Any]:
    """Checked now, so that a bad one is refused before a long compile."""
    given = {"json_schema": schema_file and given_text(None, schema_file), "regex": regex}
    if given := {name: value for name, value in given.items() if value is not None}:
        from edgellm.tasks.responses.structure import Structure

        Structure.of(given)
    return given


def _template_kwargs(text: str, raw: bool) -> dict[str, Any]:
    from edgellm.generation.chat_template import check_template_kwargs

    if raw:
        raise EdgeLLMError("--raw skips the chat template. Leave it out, or --chat-template-kwargs.")
    way_out = "Give a JSON object, such as '{\"enable_thinking\": false}'."
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EdgeLLMError(f"--chat-template-kwargs is not JSON ({error}). {way_out}") from error
    if not isinstance(given, dict):
        raise EdgeLLMError(f"--chat-template-kwargs cannot be {text}. {way_out}")
    return check_template_kwargs(given)


def is_compiled(name: str, target: str, options: Options) -> bool:
    """Whether `name` is a bundle, for which a compile's flags are refused."""
    from edgellm.bundle import MANIFEST

    found = (user_path(name) / MANIFEST).exists()
    if found and (options != Options() or target != "auto"):
        raise EdgeLLMError(f"{name} is compiled already. To change how, run `edgellm export` again.")
    return found


def open_model(
    name: str,
    target: str,
    options: Options,
    device: str,
    vision: bool = False,
    warm_up: bool = False,
    adapters: Mapping[str, str] = {},
) -> Model:
    """`adapters` has the path of each, by name."""
    with progress() as tell:
        from edgellm.api.loading import check_device, compile_model, load_language_model
        from edgellm.lowering.destination import find_destination

        check_device(device)
        if is_compiled(name, target, options):
            tell("Loading")
            model = load_language_model(Path(name), device, warm_up)
        else:
            options = with_room(replace(options, vision=True) if vision else options, adapters.values())
            model = compile_model(name, find_destination(target, None, device), options, tell)
            tell("Loading")
            model.start(warm_up)
        for own, path in adapters.items():
            model.load_adapter(own, path)
        return model
