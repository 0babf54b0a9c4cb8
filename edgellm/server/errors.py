"""Any exception as a status and an error body, in OpenAI's form or Anthropic's."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import FormData, Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from edgellm.errors import BundleError, CompilerError, ContextLengthError, DeviceError, EdgeLLMError, NotFiniteError
from edgellm.server.wire import Json, json_response

log = logging.getLogger("edgellm")

SERVER_FAULTS = (BundleError, CompilerError, DeviceError, NotFiniteError)  # every other refusal is of the request
LONGEST_MESSAGE = 1000  # characters, since a refusal may quote what it was sent
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:LONGEST_MESSAGE], headers)
        self.param, self.code = param and param[:LONGEST_MESSAGE], code

    def openai_body(self) -> Json:
        status = self.status_code
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(
            self.status_code, "api_error" if self.status_code >= 500 else "invalid_request_error"
        )
        return {"type": "error", "error": {"type": kind, "message": self.detail}}

    def response(self, scope: Scope) -> Response:
        body = self.anthropic_body() if speaks_anthropic(scope) else self.openai_body()
        return json_response(body, self.status_code, self.headers)


def bad_field(field: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{field}: {reason}", field, code)


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, EdgeLLMError) and not isinstance(error, SERVER_FAULTS)


def api_error(error: Exception, field: str | None = None) -> ApiError:
    """`field` is the one that a refusal is about. A fault of the server's own is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if is_refusal(error):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return bad_field(field, str(error), code) if field else ApiError(400, str(error), code=code)
    # Another library's message may quote a prompt, so only its type and its stack are kept.
    message = str(error) if isinstance(error, EdgeLLMError) else f"The server failed with {type(error).__name__}."
    log.error("%s\n%s", message, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(500, message)


def _invalid(error: RequestValidationError) -> ApiError:
    """Each member of a union reports a fault. That of the member which got furthest is the one that helps."""
    body = dict(error.body) if isinstance(error.body, FormData) else error.body
    if queried := {fault["loc"][1]: None for fault in error.errors() if fault["loc"][0] == "query"}:
        body = queried
    if not isinstance(body, dict):
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    faults = ((_path(fault["loc"][1:], body, fault["type"] == "missing"), fault) for fault in error.errors())
    path, fault = max(faults, key=lambda found: len(found[0]))
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".") or "body"
    if fault["type"] == "extra_forbidden":
        return bad_field(field, "This server does not support the field. Leave it out.", "unsupported_parameter")
    if fault["type"] == "literal_error":
        return bad_field(field, f"This server supports only {fault['ctx']['expected']}.", "unsupported_value")
    if fault["type"] == "union_tag_invalid":
        tag, known = fault["ctx"]["tag"], fault["ctx"]["expected_tags"]
        return bad_field(field, f"This server does not support {tag!r} here, only {known}.", "unsupported_value")
    return bad_field(field, f"{fault['msg'].removeprefix('Value error, ').rstrip('.')}.")


def _path(location: Sequence[str | int], node: Any, missing: bool) -> list[str | int]:
    """pydantic's location without the names that it gives to a union's members, which are not in the body."""
    path: list[str | int] = []
    tagged = None
    for number, part in enumerate(location, 1):
        last = number == len(location)
        if isinstance(node, dict) and node is not tagged and not last and part in (node.get("type"), node.get("role")):
            tagged = node
        elif (isinstance(node, dict) and part in node) or (isinstance(node, list) and isinstance(part, int)):
            path.append(part)
            node = node[part]  # type: ignore[index]
        elif last and missing:
            path.append(part)
    return path
