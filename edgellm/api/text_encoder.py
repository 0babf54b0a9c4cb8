"""Compiled text encoders: those that embed texts, and cross-encoders that rerank them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from edgellm.api.model import Model
from edgellm.api.tokenizer import load_tokenizer
from edgellm.base.options import check_flag
from edgellm.errors import EdgeLLMError, NotFiniteError
from edgellm.generation.control_tokens import keep_as_text
from edgellm.runtime.machine import Machine
from edgellm.tasks.embed import EncoderSession
from edgellm.tasks.encoder_texts import TextTokenizer, Tokens, check_string, check_texts

Counted = tuple[NDArray[np.float32], int]  # a row for each text, and the tokens of them all


class TextEncoderModel(Model):
    @property
    def prompts(self) -> dict[str, str]:
        """The checkpoint's, by name."""
        return dict(self.manifest.task["prompts"])

    @cached_property
    def vocabulary(self) -> int:
        return int(self.manifest.task["vocabulary"])

    def logits(self, token_ids: Sequence[int], **_: Any) -> NoReturn:
        raise self.cannot_generate()

    def cannot_generate(self) -> EdgeLLMError:
        return EdgeLLMError(
            f"{self.manifest.architecture} is a text encoder, and generates nothing. "
            f"Call {self.manifest.task['kind']} from Python."
        )

    def _prepare(self, *_: Any, **__: Any) -> NoReturn:
        raise self.cannot_generate()

    def _session_on(self, machine: Machine) -> EncoderSession:  # type: ignore[override]
        return EncoderSession(machine, self.manifest.task["pad_token"])

    @cached_property
    def _texts(self) -> TextTokenizer:
        return TextTokenizer(self._new_tokenizer(), self.manifest.task, self.manifest.context)

    @cached_property
    def _plain_texts(self) -> TextTokenizer:
        return TextTokenizer(keep_as_text(self._new_tokenizer()), self.manifest.task, self.manifest.context)

    def _texts_for(self, split_special_tokens: bool) -> TextTokenizer:
        check_flag("split_special_tokens", split_special_tokens)
        return self._plain_texts if split_special_tokens else self._texts

    def _new_tokenizer(self) -> Any:
        if (tokenizer := load_tokenizer(self.bundle)) is None:
            raise EdgeLLMError("This model came with no tokenizer. Compile it from a folder that holds one.")
        return tokenizer

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise EdgeLLMError("Give prompt or prompt_name, not both.")
            return check_string("prompt", prompt)
        if name is not None and check_string("prompt_name", name) not in self.prompts:
            known = f"Its prompts are {', '.join(self.prompts)}" if self.prompts else "It has none"
            raise EdgeLLMError(f"The checkpoint has no prompt named {name!r}. {known}; prompt takes the text itself.")
        return self.prompts.get(self.manifest.task["default_prompt"] if name is None else name, "")

    def _run(self, texts: Sequence[Tokens], what: str, prompt_length: int = 0) -> NDArray[np.float32]:
        with self.turn() as session:
            results = cast(EncoderSession, session).encode(texts, prompt_length)
        if not np.isfinite(results).all():
            raise NotFiniteError(
                f'The model\'s {what} are not finite. If it overflows float16, compile it with dtype="bfloat16" or '
                '"float32". Otherwise the checkpoint may be corrupt: download it again.'
            )
        return results


class EmbeddingModel(TextEncoderModel):
    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        split_special_tokens: bool = False,
    ) -> NDArray[np.float32]:
        """[len(texts), width], pooled and normalised as the checkpoint says. docs/embeddings.md explains prompts."""
        return self.embed_and_count(texts, prompt_name, prompt, split_special_tokens)[0]

    def embed_and_count(
        self, texts: Iterable[str], prompt_name: str | None, prompt: str | None, split_special_tokens: bool
    ) -> Counted:
        prompt, tokenizer = self._prompt(prompt_name, prompt), self._texts_for(split_special_tokens)
        tokens = tokenizer.texts([prompt + text for text in check_texts("texts", texts)])
        return self._run(tokens, "embeddings", tokenizer.prompt_length(prompt)), sum(len(row.ids) for row in tokens)


class RerankingModel(TextEncoderModel):
    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        split_special_tokens: bool = False,
    ) -> NDArray[np.float32]:
        """[len(documents)]: the model's logit for each, in the order given. A higher one is a better match."""
        return self.rerank_and_count(query, documents, prompt_name, prompt, split_special_tokens)[0]

    def rerank_and_count(
        self,
        query: str,
        documents: Iterable[str],
        prompt_name: str | None,
        prompt: str | None,
        split_special_tokens: bool,
    ) -> Counted:
        query = self._prompt(prompt_name, prompt) + check_string("query", query)
        pairs = self._texts_for(split_special_tokens).pairs(query, check_texts("documents", documents))
        return self._run(pairs, "scores")[:, 0], sum(len(row.ids) for row in pairs)


ENCODERS: dict[str, type[Model]] = {"embed": EmbeddingModel, "rerank": RerankingModel}
