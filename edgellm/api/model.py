"""A compiled model."""

from __future__ import annotations

import logging
import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.api.adapters import Adapters
from edgellm.api.responses import Chat, Responses
from edgellm.api.settings import SETTINGS, Settings
from edgellm.api.tokenizer import load_tokenizer
from edgellm.base.driver import require_gpu
from edgellm.base.options import DEVICES, USE_CPU, check_choice, check_names
from edgellm.bundle import MANIFEST, Bundle
from edgellm.canary import trials
from edgellm.canary.check import check_once
from edgellm.errors import BundleError, EdgeLLMError, NotFiniteError, OutOfMemoryError
from edgellm.generation.detokenizer import TextStream
from edgellm.generation.prompts import Prompt, check_tokens, check_vocabulary, encode, stable_length
from edgellm.generation.request import Conditioning, Request
from edgellm.generation.runner import Runner
from edgellm.generation.session import LOOKAHEAD, Session
from edgellm.generation.traits import Traits
from edgellm.generation.warm_up import capture_graphs
from edgellm.lowering.library import find_tensorrt
from edgellm.passes.memory import amount, snapshot_sizes
from edgellm.passes.plan import Plan
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.machine import GpuMachine
from edgellm.runtime.gpu.partition import partition
from edgellm.runtime.machine import Machine
from edgellm.tasks.generate import Answer, Generation, Piece, generate
from edgellm.tasks.images import encode_images, has_media, is_bare
from edgellm.tasks.tower import ImageConditioning, RecentRows
from edgellm.tasks.transcribe_options import Timestamps
from edgellm.tasks.transcript import Segment, Transcript

log = logging.getLogger("edgellm")


class Model:
    """Made by `edgellm.compile` and `edgellm.load`. Calls from several threads, and streams, run as one batch."""

    def __init__(self, bundle: Bundle, device: str) -> None:
        check_choice("device", device, DEVICES)
        self.bundle, self.device = bundle, device
        self.manifest, self.module = self.bundle.manifest, self.bundle.module()
        self.max_sms: int | None = None  # read when the model goes onto the GPU
        self._session: Session | None = None
        self._starting, self._recent_images = threading.Lock(), RecentRows()
        self._adapters = Adapters(self.module, self.manifest.lora_rank)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle. An earlier bundle at `path` is replaced only once the new one is whole."""
        self.bundle.copy_to(Path(path))

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Read a PEFT LoRA adapter from a folder or the hub, for calls with `adapter=name`. See docs/adapters.md."""
        self._adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Calls and streams that have begun with it still end with it."""
        self._adapters.unload(name)

    @property
    def adapters(self) -> list[str]:
        """The names of those that are loaded."""
        return list(self._adapters.loaded)

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: Any) -> Generation:
        """Answer one prompt: a string, a list of chat messages, or a list of token ids.

        docs/generation.md explains the settings. Those that are left out, or None, are the checkpoint's.
        """
        return self.generate_batch([prompt], max_new_tokens, **settings)[0]

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: Any) -> Iterator[Piece]:
        """As `generate`, but yields a string for each token. No character is ever split."""
        answers = self._prepare([prompt], max_new_tokens, settings)
        answers[0].request.lookahead = LOOKAHEAD
        return generate(self.start(), answers)

    def generate_batch(
        self, prompts: Sequence[Prompt], max_new_tokens: int | None = None, **settings: Any
    ) -> list[Generation]:
        """As `generate`, for any number of prompts of any lengths. Each starts as soon as a slot is free."""
        if isinstance(prompts, str):
            raise EdgeLLMError("generate_batch takes a list of prompts. For one, call generate.")
        answers = self._prepare(prompts, max_new_tokens, settings)
        with self.turn() as session:
            for _ in generate(session, answers):
                pass
        return [answer.result for answer in answers]

    def prepare(self, prompts: Sequence[Prompt], max_new_tokens: int | None = None, **settings: Any) -> list[Answer]:
        """Checks and encodes what `generate_batch` takes, and runs nothing. It is for callers that drive the steps."""
        if isinstance(prompts, str):
            raise EdgeLLMError("prepare takes a list of prompts. For one, pass [prompt].")
        return self._prepare(prompts, max_new_tokens, settings)

    def logits(self, token_ids: Sequence[int], *, adapter: str | None = None) -> NDArray[np.float32]:
        """The logits after each token: [len(token_ids), vocabulary]."""
        request = Request(check_tokens(token_ids, self.vocabulary, self.manifest.context), reuse=False)
        (request.adapter,) = self._adapters.for_each(adapter, 1)
        with self.turn() as session:
            return finite(session.logits([request])[0])

    def transcribe(
        self, audio: Any, language: str | None = None, timestamps: Timestamps = False, **settings: Any
    ) -> Transcript:
        """Turn a file, its bytes or an array of speech into text. docs/speech.md explains the settings."""
        return self.transcribe_batch([audio], language, timestamps, **settings)[0]

    def transcribe_batch(
        self, audio: Any, language: str | None = None, timestamps: Timestamps = False, **settings: Any
    ) -> list[Transcript]:
        raise self._takes_no_speech()

    def transcribe_stream(
        self, chunks: Iterable[Any], language: str | None = None, timestamps: Timestamps = False, **settings: Any
    ) -> Iterator[Segment]:
        raise self._takes_no_speech()

    def _takes_no_speech(self) -> EdgeLLMError:
        return EdgeLLMError(f"{self.manifest.architecture} does not take speech. Use a Whisper checkpoint.")

    def speak(self, text: Any, speaker: str | None = None, language: str | None = None, **settings: Any) -> Any:
        raise EdgeLLMError(f"{self.manifest.architecture} does not speak. Compile a Qwen3-TTS checkpoint.")

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        split_special_tokens: bool = False,
    ) -> NDArray[np.float32]:
        raise EdgeLLMError(
            f"{self.manifest.architecture} gives no embeddings. Compile a bidirectional encoder, such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        split_special_tokens: bool = False,
    ) -> NDArray[np.float32]:
        raise EdgeLLMError(
            f"{self.manifest.architecture} does not rerank. Compile a cross-encoder, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2."
        )

    @cached_property
    def vocabulary(self) -> int:
        return self.module["head"].outputs[0].dim(2)

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer, or None."""
        return load_tokenizer(self.bundle)

    def start(self, warm_up: bool = False) -> Session:
        """Put the model on its device, if it is not there yet. With `warm_up`, no length of prompt then has to wait."""
        with self._starting:
            if self._session is None or self._session.closed:
                session = self._open()
                if warm_up and type(self) is Model:  # the other kinds' requests need more than tokens
                    capture_graphs(session)
                self._session = session
            return self._session

    @contextmanager
    def turn(self) -> Iterator[Session]:
        """The started model, which no other thread can close during the block."""
        while True:
            with (session := self.start()).call() as in_time:
                if in_time:
                    yield session
                    return

    def close(self) -> None:
        """Free the device's memory, once any call in another thread is done. A later call loads the model again."""
        with self._starting:
            session = self._session
        if session is not None:  # outside `_starting`, which the call that this waits for may need
            session.close()

    @cached_property
    def _traits(self) -> Traits:
        return Traits.of(self.module, self.manifest.context, self.manifest.speculate, self.manifest.prefix_cache)

    def _session_on(self, machine: Machine) -> Session:
        return Session(self._runner(machine))

    def _runner(self, machine: Machine) -> Runner:
        """Each kind of model has its own."""
        self._warn_of_ignored_settings()
        return Runner(machine, self._traits, snapshot_sizes(self.module))

    def _warn_of_ignored_settings(self) -> None:
        if ignored := [*self.manifest.task.get("ignored", ()), *_names(self.manifest.generation.get("ignored", ()))]:
            message = (
                "The checkpoint sets %s, which generate does not apply. Its answers may differ from transformers'."
            )
            log.warning(message, ", ".join(ignored))

    def _open(self) -> Session:
        if self.device == "cpu":
            from edgellm.runtime.cpu.machine import ReferenceMachine  # imports torch

            return self._session_on(ReferenceMachine(self.bundle))
        gpu, context = partition(require_gpu(USE_CPU), self.max_sms)
        plan = Plan.of(self.module, gpu.target, self.manifest)
        plan.check_fit(gpu.memory, gpu.name)
        try:
            device = Device(gpu, self.bundle.artifacts(), context)
            with device.closing_on_error():
                machine = GpuMachine(self.bundle, plan, device)
                if self.bundle.canary and trials.is_enabled():
                    platform = f"{gpu.name} with CUDA {gpu.driver} and {find_tensorrt(gpu_present=True).name}"
                    check_once(machine, self.bundle.canary, platform)
                return self._session_on(machine)
        except OutOfMemoryError as error:
            parts = ", ".join(f"{amount(size)} for {part}" for part, size in vars(plan.memory).items() if size)
            raise OutOfMemoryError(
                f"{error} The model needs {amount(plan.memory.total)} in all ({parts}), and {gpu.name} has "
                f"{amount(gpu.memory)}. Close other programs, or compile with a smaller max_context or max_batch."
            ) from error

    def _defaults(self, known: Sequence[str]) -> dict[str, Any]:
        """A fresh seed, and the manifest's settings, which its owner may have edited."""
        defaults = {name: value for name, value in self.manifest.generation.items() if name != "ignored"}
        try:
            check_names("setting", defaults, known)
        except EdgeLLMError as error:
            raise BundleError(f'{error} Mend "generation" in {self.bundle.path / MANIFEST}.') from None
        return {"seed": secrets.randbits(64), **defaults}

    def _settings(self, max_new_tokens: int | None, given: dict[str, Any]) -> Settings:
        check_names("setting", given, SETTINGS)
        given = {
            name: value for name, value in (given | {"max_new_tokens": max_new_tokens}).items() if value is not None
        }
        if "adapter" in given:
            self._adapters.require_room()
        settings = self._defaults([name for name in SETTINGS if name != "adapter"]) | given
        if self.bundle.format < 3 and "stop_tokens" not in given and not settings.get("stop_tokens") and self.tokenizer:
            settings["stop_tokens"] = self.tokenizer.eos_token_id  # later formats have it from the compile
        checked = Settings.of(settings, self.vocabulary, self.manifest.speculate)
        if checked.stop and self.tokenizer is None:
            raise EdgeLLMError("stop takes strings, and so needs a tokenizer. For ids, use stop_tokens.")
        return checked

    def _prepare(self, prompts: Sequence[Prompt], max_new_tokens: int | None, given: dict[str, Any]) -> list[Answer]:
        settings, group, responses = self._settings(max_new_tokens, given), object(), self._responses
        if responses is None and settings.structure.settings:
            raise EdgeLLMError(f"{settings.structure.settings[0]} needs a tokenizer, and this model came with none.")
        if responses and settings.structure.tools:
            stops = {*settings.sampling.stop_tokens, *responses.format.endings()}
            settings = replace(settings, sampling=replace(settings.sampling, stop_tokens=stops))
        answers, prompts = [], list(prompts)
        adapters = self._adapters.for_each(given.get("adapter"), len(prompts))
        for index, prompt in enumerate(prompts):
            chat = self._chat(prompt, settings)
            tokens, conditioning = self._encode(chat, settings)
            limit, reason = settings.limit(self.manifest.context - len(tokens))
            sampling = settings.sampling_of(index, len(tokens))
            request = Request(tokens, sampling, limit, conditioning, settings.prefix_cache, group=group)
            request.speculate, request.adapter = settings.speculate, adapters[index]
            if self.manifest.prefix_cache and settings.prefix_cache and not is_bare(chat.prompt, chat.tokenizer):
                request.stable = stable_length(chat.prompt, tokens, chat.tokenizer, settings.raw, chat.variables)
            if responses:
                answers.append(responses.answer(request, settings, reason))
            else:
                answers.append(Answer(request, self._text_stream(settings), reason))
        return answers

    @cached_property
    def _responses(self) -> Responses | None:
        return None if self.tokenizer is None else Responses(self.tokenizer, self.vocabulary)

    def _chat(self, prompt: Prompt, settings: Settings) -> Chat:
        if self._responses is None:
            return Chat(prompt, None, settings.chat_template_kwargs)
        return self._responses.chat(prompt, settings)

    def _encode(self, chat: Chat, settings: Settings) -> tuple[list[int], Conditioning]:
        context = self.manifest.context
        if has_media(chat.prompt):
            images = encode_images(chat.prompt, chat.tokenizer, self.manifest.task, context, chat.variables)
            if (longest := max(map(len, images.blocks), default=0)) > self._traits.chunk:
                raise EdgeLLMError(
                    f"{longest:,} tokens of this prompt attend to each other, and so must be in one prefill chunk. "
                    f"Compile with a prefill_chunk of at least that, not {self._traits.chunk:,}."
                )
            recent = self._recent_images if self.manifest.prefix_cache and settings.prefix_cache else None
            return check_tokens(images.tokens, self.vocabulary, context), ImageConditioning(images, recent)
        tokens = encode(chat.prompt, chat.tokenizer, settings.raw, context, chat.variables)
        return check_vocabulary(tokens, self.vocabulary), Conditioning()

    def _text_stream(self, settings: Settings) -> TextStream:
        return TextStream(self.tokenizer, settings.stop, settings.skip_special_tokens)


def finite(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """A model may ban a token with minus infinity."""
    if not np.isfinite(logits.max(-1)).all():
        raise NotFiniteError.of()
    return logits


def _names(value: object) -> list[str]:
    """From a manifest, which its owner may have edited."""
    return list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
