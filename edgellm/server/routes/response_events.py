"""An answer as the items of a response of /v1/responses, and as the events that build them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence

from edgellm.server.answering import was_cut_off
from edgellm.server.blocks import Block, BlockWriter
from edgellm.server.errors import ApiError
from edgellm.server.served import Served
from edgellm.server.wire import Json, named_event, new_id
from edgellm.tasks.generate import Answer

STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class ResponseWriter(BlockWriter):
    def __init__(self, echoed: Json, served: Served, answers: Sequence[Answer]) -> None:
        super().__init__(served, answers)
        self.sequence = itertools.count()
        self.items: list[Json] = []
        self.head = echoed | {
            **{"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": self.model_name},
            **{"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None},
            "previous_response_id": None,
        }

    def started(self) -> Iterator[str]:
        yield self._event("created", response=self.head)
        yield self._event("in_progress", response=self.head)

    def opened(self, block: Block) -> Iterator[str]:
        yield self._event("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
        if not block.call:
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def extended(self, block: Block, text: str) -> str:
        return self._event(f"{STREAMS[block.kind]}.delta", **_place(block), delta=text, **_logprobs(block))

    def closed(self, block: Block) -> Iterator[str]:
        done = f"{STREAMS[block.kind]}.done"
        if block.call:
            yield self._event(done, **_place(block), name=block.call.name, arguments=block.text)
        else:
            yield self._event(done, **_place(block), text=block.text, **_logprobs(block))
            yield self._event("content_part.done", **_place(block), part=_part(block))
        cut = self.last and self.last.result and was_cut_off(self.last.result) and block is self.blocks[-1]
        self.items.append(_item(block, "incomplete" if cut and not block.call else "completed"))
        yield self._event("output_item.done", output_index=block.index, item=self.items[-1])

    def body(self) -> Json:
        assert self.last
        stats = self.result.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.last.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if was_cut_off(self.result):
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self.head | {"output": self.items, "usage": usage} | ending

    def finish(self) -> Iterator[str]:
        body = self.body()
        yield self._event(body["status"], response=body)

    def fail(self, error: ApiError) -> Iterator[str]:
        if self.last is None:
            yield from self.started()
        failure = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": error.detail}
        yield self._event("failed", response=self.head | {"status": "failed", "output": self.items, "error": failure})

    def _event(self, kind: str, /, **fields: object) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self.sequence), **fields})


def _place(block: Block) -> Json:
    place = {"item_id": ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.call else place | {"content_index": 0}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _part(block: Block) -> Json:
    part = {"type": STREAMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block, status: str) -> Json:
    item = {"id": ID_PREFIXES[block.kind] + block.id, "status": status}
    if block.call:
        call = {"call_id": f"call_{block.id}", "name": block.call.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    return item | own | {"content": [] if status == "in_progress" else [_part(block)]}
