"""The bytes that a token stands for, which log-probabilities are reported with."""

from __future__ import annotations

from typing import Any

from edgellm.generation.detokenizer import BROKEN, BYTE_TOKEN

# Byte-level BPE writes a byte that is printable in Latin-1 as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class TokenBytes(dict[int, bytes]):
    """By token id. Each is worked out when it is first asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def text(self, token: int) -> str:
        """A part of a character is escaped, so that different tokens read differently."""
        return self[token].decode(errors="backslashreplace")

    def __missing__(self, token: int) -> bytes:
        name = self.tokenizer.convert_ids_to_tokens(token) or ""
        # SentencePiece drops the space that opens a text, so the token is decoded behind itself.
        once, twice = (self.tokenizer.decode([token] * n, clean_up_tokenization_spaces=False) for n in (1, 2))
        if BROKEN in once and (byte := BYTE_TOKEN.fullmatch(name)):
            self[token] = bytes.fromhex(byte[1])
        elif BROKEN in once and _BYTES.keys() >= set(name):
            self[token] = bytes(_BYTES[character] for character in name)
        else:
            self[token] = twice[len(once) :].encode()
        return self[token]
