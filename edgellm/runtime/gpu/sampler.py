"""Sampling on the GPU. A picked token feeds the next step directly; the host only reads a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.base.options import MAX_DRAFTS
from edgellm.ir.sizes import ceil_div
from edgellm.kernels import sampling as layout
from edgellm.kernels.loader import pack
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.machine import Cursor, Round
from edgellm.runtime.sampling import NOT_FINITE, Pick, Sampling


class GpuSampler:
    """`edgellm.runtime.machine.Sampler` explains each method."""

    def __init__(self, device: Device, vocabulary: int, slots: int, drafts: int = 0) -> None:
        self.device, self.vocabulary = device, vocabulary
        self.kernels = layout.sampling_kernels(vocabulary, drafts > 0)
        self.settings = device.allocate(slots * layout.SETTINGS.itemsize)
        self.marks = device.allocate(slots * vocabulary * layout.MARK.itemsize)
        rows = max(slots, MAX_DRAFTS + 1 if drafts else 0)
        self.scratch = device.allocate(rows * layout.scratch_bytes(vocabulary))
        self.masks = device.allocate(rows * layout.mask_bytes(vocabulary))
        pinned, _ = device.allocate_shared(rows * layout.mask_bytes(vocabulary) // 4)
        self._pinned_masks, self._uploaded = pinned.view(np.uint8).reshape(rows, -1), device.event()
        self._pinned_masks.fill(0)
        words, self.picks_address = device.allocate_shared(slots * layout.RING * layout.PICK.itemsize // 4)
        picks = words.view(layout.PICK).reshape(slots, layout.RING)
        self.picks: dict[str, NDArray[Any]] = {name: picks[name] for name in layout.PICK.names or ()}
        self.logprobs = [-1] * slots

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], new: Sequence[int], first: int, masked: bool = False
    ) -> None:
        self.logprobs[slot] = -1 if sampling.logprobs is None else min(sampling.logprobs, self.vocabulary)
        derived = {
            "seed": sampling.key,
            "first_position": first,
            "stop_position": first + sampling.min_new_tokens,
            "logprobs": self.logprobs[slot],
            "marked": sampling.adjusts_logits,
            "masked": masked,
        }
        values = tuple(
            derived[name] if name in derived else getattr(sampling, name) for name in layout.SETTINGS.names or ()
        )
        self.device.upload(self.settings + slot * layout.SETTINGS.itemsize, np.array([values], layout.SETTINGS))
        if sampling.adjusts_logits:
            marks = self._marks(sampling, prompt, new)
            self.device.upload(self.marks + slot * marks.nbytes, marks)

    def mask(self, allowed: Mapping[int, NDArray[np.uint8]]) -> None:
        """In one upload, since each would stand between the forward pass and sampling.

        It is from pinned memory. From pageable memory, a copy of over 64 KiB may hold the host until the forward pass
        ends, and the GPU would then idle while the host hands out the last step's tokens.
        """
        if allowed:
            self.device.wait(self._uploaded)
            for row, bits in allowed.items():
                self._pinned_masks[row].data[: len(bits)] = bits.data  # unlike NumPy's copy, it keeps the GIL
            rows = self._pinned_masks[(first := min(allowed)) : max(allowed) + 1]
            self.device.upload(self.masks + first * rows.shape[1], rows)
            self.device.record(self._uploaded)

    def sample(self, rows: int, logits: int, cursor: Cursor) -> None:
        self._pick(rows, logits, cursor, [cursor.tokens, 0, self.picks_address], [-1, 1, 1])

    def draft(self, n: int, logits: int, cursor: Cursor, round: Round, tokens: int) -> None:
        drafting = cursor._replace(tokens=round.proposed)
        self._pick(round.rows, logits, drafting, [tokens, round.past, 0], [n, 1, round.width])

    def verify(self, logits: int, cursor: Cursor, round: Round) -> None:
        drafting, (rows, width, *buffers) = cursor._replace(tokens=round.proposed), round
        self._pick(rows * width, logits, drafting, [round.picked, 0, self.picks_address], [0, width, width])
        addresses = [self.marks, *cursor, *buffers, self.picks_address]
        self.device.launch(self.kernels[2], (1,), pack(addresses, [rows, width]))

    def read(self, slot: int, position: int) -> list[Pick]:
        count = self.picks["count"].item(slot, position % layout.RING)
        return [self._read(slot, (position + n) % layout.RING) for n in range(count)]

    def _read(self, slot: int, place: int) -> Pick:
        token, wanted = self.picks["token"].item(slot, place), self.logprobs[slot]
        if wanted < 0 or token == NOT_FINITE:
            return Pick(token)
        tokens, logprobs = (self.picks[name][slot, place, :wanted].tolist() for name in ("top_tokens", "top_logprobs"))
        return Pick(token, self.picks["logprob"].item(slot, place), list(zip(tokens, logprobs, strict=True)))

    def _marks(self, sampling: Sampling, prompt: Sequence[int], new: Sequence[int]) -> NDArray[Any]:
        marks = np.zeros(self.vocabulary, layout.MARK)
        with np.errstate(over="ignore"):  # a very negative bias is a ban
            marks["bias"][list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        marks["state"][list(prompt)] |= layout.IN_PROMPT
        marks["state"][list(sampling.stop_tokens)] |= layout.STOPS
        marks["state"][list(sampling.begin_suppress_tokens)] |= layout.NOT_FIRST
        np.add.at(marks["state"], np.array(new, int), layout.GENERATED)
        return marks

    def _pick(self, rows: int, logits: int, cursor: Cursor, results: Sequence[int], place: Sequence[int]) -> None:
        """`results` are pick.cu's last three addresses, and `place` its integers."""
        (score, pick, *_), shared = self.kernels, [logits, self.settings, self.marks, self.scratch]
        blocks = ceil_div(self.vocabulary, layout.GROUP * score.threads // 32)
        masks = self.masks if results[-1] else 0  # a draft has no pick, and the host cannot know its mask
        self.device.launch(score, (blocks, rows), pack([*shared, masks, *cursor[:3]], place))
        self.device.launch(pick, (rows,), pack([*shared, *cursor, *results], place))
