"""Keeps a caller's text that spells a control token, such as <|im_end|>, from becoming that token.

Such a spelling is escaped before the chat template sees it, so that those left in the template's output are the
template's own. A second tokenizer then encodes the text. It shares the first one's model, but knows each control token
only by a secret name, and the template's own are given those names.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from edgellm.errors import EdgeLLMError

# Some vocabularies have these as added tokens, for web pages.
_HTML = re.compile(r"</?(table|caption|t[hdr]|thead|tbody|tfoot|h[1-6]|blockquote|strong|em|[biu]|s|su[bp]|code)>")


class EscapingTokenizer:
    """Stands in for a tokenizer, for text that has been through `escape`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        self._ids = {token.content: n for n, token in self._added.items() if _is_control(token, tokenizer)}
        self._control = frozenset(self._ids.values())
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        self._escape, self._secret = (str(10**19 + secrets.randbelow(9 * 10**19)) for _ in range(2))
        self._escaped = re.compile(rf"{self._escape}(\d{{7}})")
        self._spelled = re.compile(_any_of(self._ids))
        # Text that ends in the start of a spelling is escaped too, since a template may join it to the rest.
        starts = _any_of((name for name in self._ids if not name[0].isalnum()), r"\s*\Z")
        self._unsafe = re.compile(f"(?={self._spelled.pattern}|{starts}).", re.DOTALL)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def escape(self, value: Any) -> Any:
        """A copy of a string, or of dicts and lists of them."""
        return map_text(value, partial(self._unsafe.sub, lambda found: f"{self._escape}{ord(found[0]):07}"))

    def unescape(self, value: Any) -> Any:
        return map_text(value, partial(self._escaped.sub, lambda found: chr(int(found[1]))))

    def apply_chat_template(self, *arguments: Any, **variables: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(*arguments, **variables)
        except Exception as error:  # a template may raise anything, and may quote a message
            raise EdgeLLMError(self.unescape(str(error))) from None

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        ids = list(self._tokenizer.encode(self.unescape(text), add_special_tokens=add_special_tokens, verbose=verbose))
        own = [self._ids[name] for name in self._spelled.findall(text)]
        added = self._tokenizer.num_special_tokens_to_add() if add_special_tokens else 0
        found = [token for token in ids if token in self._control]
        if len(found) == len(own) + added and (added or found == own):
            return ids
        renamed, originals = self._renamed
        text = self.unescape(self._spelled.sub(lambda found: self._name(self._ids[found[0]]), text))
        encoding = renamed.encode(text, add_special_tokens=add_special_tokens)
        ids = []
        for token, (start, end), framing in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if framing or token in originals:
                ids.append(token if framing else originals[token])
            elif token in self._control and self._added[token].content in text[start:end]:
                # A Unigram model has its control tokens among its pieces.
                ids += [piece.id for part in self._added[token].content for piece in renamed.model.tokenize(part)]
            else:
                ids.append(token)
        return ids

    def _name(self, token: int) -> str:
        return f"{self._secret}{token:08}"

    @cached_property
    def _renamed(self) -> tuple[Any, dict[int, int]]:
        """The second tokenizer, and the true id of each of its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            raise EdgeLLMError(
                "The prompt spells a control token, and split_special_tokens needs a tokenizer.json to keep it as "
                "text. Take it out of the prompt."
            )
        renamed = Tokenizer(backend.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, part) is not None:
                setattr(renamed, part, getattr(backend, part))
        names = {n: self._name(n) if n in self._control else token.content for n, token in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        renamed.add_tokens([AddedToken(names[n], **{f: getattr(t, f) for f in flags}) for n, t in self._added.items()])
        ids = renamed.get_vocab()
        return renamed, {ids[name]: n for n, name in names.items()}


def keep_as_text(tokenizer: Any) -> Any:
    """Changes a tokenizer so that no text gives a special token. It is for one that has no template's text to read."""
    from tokenizers import Regex, pre_tokenizers

    tokenizer.split_special_tokens = True
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        # A Unigram model has them among its pieces, so a word is also cut after the first character of each.
        names = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        cut = pre_tokenizers.Split(Regex(f"(?={_any_of(names)})."), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in (backend.pre_tokenizer, cut) if s is not None])
    return tokenizer


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_text(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, str) else value


def _is_control(token: Any, tokenizer: Any) -> bool:
    """Other added tokens are words, or runs of spaces."""
    name = token.content
    bracketed = len(name) > 2 and name[0] + name[-1] in ("<>", "[]", "◁▷")
    return bool(token.special) or (bracketed and (not _HTML.fullmatch(name) or name in str(tokenizer.chat_template)))


def _any_of(names: Iterable[str], early_end: str = "") -> str:
    """A regex for the longest of them, as a trie: a vocabulary may have thousands. `early_end` may cut one short."""

    def below(rests: list[str], root: bool) -> str:
        groups: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            groups.setdefault(rest[0], []).append(rest[1:])
        choices = [re.escape(first) + below(group, False) for first, group in groups.items()]
        choices += [""] if "" in rests else [early_end] if early_end and not root else []
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices) or '(?!)'})"

    return below(list(names), True)
