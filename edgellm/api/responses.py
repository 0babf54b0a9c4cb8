"""Puts a call's tools into its prompt, and gives its answer a grammar and a parser."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import Any, NamedTuple

from edgellm.api.settings import Settings
from edgellm.errors import BundleError, EdgeLLMError, first_line
from edgellm.generation.chat_template import TemplateKwargs, check_messages, check_template_kwargs
from edgellm.generation.control_tokens import EscapingTokenizer
from edgellm.generation.detokenizer import TextStream
from edgellm.generation.grammar import GrammarCompiler
from edgellm.generation.prompts import chat_messages, needs_tokenizer
from edgellm.generation.request import Request
from edgellm.tasks.generate import Answer
from edgellm.tasks.images import image_parts, is_bare
from edgellm.tasks.responses import history
from edgellm.tasks.responses.constraint import answer_grammar
from edgellm.tasks.responses.formats import ChatFormat, Format
from edgellm.tasks.responses.parser import FormatParser, Parser
from edgellm.tasks.responses.structure import Structure
from edgellm.tasks.responses.template_parser import ResponseTemplate, TemplateParser


class Chat(NamedTuple):
    """A prompt as it goes to the chat template, and the tokenizer for the template's output."""

    prompt: Any
    tokenizer: Any
    variables: TemplateKwargs


class Responses:
    """Of one model that has a tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self.tokenizer, self.vocabulary, self.format = tokenizer, vocabulary, ChatFormat(tokenizer)
        self._compiler: GrammarCompiler | None = None
        self._making = threading.Lock()

    def chat(self, prompt: Any, settings: Settings) -> Chat:
        structure, variables = settings.structure, check_template_kwargs(settings.chat_template_kwargs)
        bare, tools = is_bare(prompt, self.tokenizer) and not structure.tools, list(structure.tools)
        messages = list(prompt) if bare else chat_messages(prompt, self.tokenizer, settings.raw)
        escapes = settings.split_special_tokens and needs_tokenizer(prompt)
        tokenizer = self._escaping if escapes else self.tokenizer
        if messages is None:
            if tools:
                raise EdgeLLMError(
                    "tools are shown to the model by its chat template, so they do not go with token ids, with raw "
                    "text, or with a model that has none."
                )
            return Chat(tokenizer.escape(prompt) if escapes else prompt, tokenizer, variables)
        check_messages(messages)
        if (by_hand := "tools" in variables) and "tools" in structure.settings:
            raise EdgeLLMError("Give tools as a setting or in chat_template_kwargs, not both.")
        messages = messages if by_hand else history.normalized(messages)
        try:
            if escapes:  # before any markup of ours is added
                messages, tools, variables = tokenizer.escape((messages, tools, variables))
        except RecursionError:
            raise EdgeLLMError("The messages or chat_template_kwargs are nested too deeply.") from None
        if tools or (not by_hand and any("tool_calls" in message for message in messages)):
            if self._describes(structure) if tools else not self.format.shows_calls:
                messages = history.described(messages, tools, self.format.shows_system)
            else:
                messages = history.for_template(messages, self.format.native)
                variables |= {"tools": tools} if tools else {}
        for part in image_parts(messages) if escapes else ():  # its path is opened, and never tokenized
            part.update(tokenizer.unescape(part))
        return Chat(messages, tokenizer, variables)

    def answer(self, request: Request, settings: Settings, limit_reason: str) -> Answer:
        structure = settings.structure
        form = self.format.of_answer(request.prompt, bool(structure.tools))
        if structure.enforced:
            self._enforce(request, form, structure)
        parser = self._parser(request, form, settings)
        marked = parser.cursor.markers.tokens.values() if parser else ()
        text = TextStream(self.tokenizer, settings.stop, settings.skip_special_tokens, marked)
        if structure.answer:
            text.keep_first_space()
        return Answer(request, text, limit_reason, parser=parser, content_only=bool(structure.settings))

    @cached_property
    def _escaping(self) -> EscapingTokenizer:
        return EscapingTokenizer(self.tokenizer)

    def _describes(self, structure: Structure) -> bool:
        """Whether the tools go in the system message. A form that only a response template knows has no grammar."""
        own = self._template is not None and any(field.name == "tool_calls" for field in self._template.fields)
        return not (self.format.native or (own and self.format.shows_tools and not structure.enforced))

    def _parser(self, request: Request, form: Format, settings: Settings) -> Parser | None:
        """What a grammar enforces is read in that grammar's form."""
        structure, template = settings.structure, self._template
        if template and not structure.enforced and not (structure.tools and self._describes(structure)):
            calls = any(field.name == "tool_calls" for field in template.fields) or not structure.tools
            if calls and (begun := template.begun(self.format.tail(request.prompt))) is not None:
                return TemplateParser(template, structure, begun)
        if not (form.reasoning or form.calls or form.harmony):
            return None
        hidden = [name for name in form.markers.tokens if settings.skip_special_tokens and self.format.added[name][1]]
        return FormatParser(form, structure, hidden)

    def _enforce(self, request: Request, form: Format, structure: Structure) -> None:
        source, tokens = answer_grammar(form, structure)
        names = " with ".join(structure.settings)
        if clash := tokens & set(request.sampling.stop_tokens):
            name = self.tokenizer.convert_ids_to_tokens(min(clash))
            raise EdgeLLMError(f"stop_tokens holds {name}, which {names} needs inside the answer. Take it out.")
        try:
            with self._making:
                self._compiler = self._compiler or GrammarCompiler(self.tokenizer, self.vocabulary)
            request.grammar = self._compiler.compile(source, request.sampling)
        except EdgeLLMError as error:
            raise EdgeLLMError(f"{names}: {error}") from error

    @cached_property
    def _template(self) -> ResponseTemplate | None:
        if (spec := self.format.response_template) is None:
            return None
        try:
            self.tokenizer.get_response_parser(prefix="")  # checks it
        except (ValueError, TypeError) as error:
            raise BundleError(
                f"The tokenizer's response_template is not valid ({first_line(error)}). Mend it or remove it in the "
                "checkpoint's tokenizer_config.json, and export again."
            ) from error
        added = {name: token for name, (token, _) in self.format.added.items()}
        return ResponseTemplate(spec, added, self.tokenizer.parse_response)
