"""Any exception as an error in OpenAI's shape."""

import json
import re
import traceback
from contextvars import Context
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.runtime.memory import is_out_of_memory
from lmkit.serving.limits import Refusal
from lmkit.serving.settings import OPENAI_NAMES

_FLAG = re.compile(r"(?<![\w'`-])--([a-z][\w-]*)")
_LONGEST_MESSAGE = 1000
_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: Exception, route: str) -> Response:
    refusal, own = _as_refusal(error, route), getattr(error, "headers", None)
    problem = {
        "message": str(refusal)[:_LONGEST_MESSAGE],
        "type": _TYPES.get(refusal.status, "invalid_request_error"),
        "param": refusal.field and refusal.field[:_LONGEST_MESSAGE],
        "code": refusal.code,
    }
    headers = own or _HEADERS.get(refusal.status)
    return Response(json.dumps({"error": problem}), refusal.status, headers, "application/json")


def in_field_names(message: str, route: str) -> str:
    """The library's messages name flags, where a client has fields."""
    return _FLAG.sub(lambda found: _field(found[1], route), message)


def _field(flag: str, route: str) -> str:
    name = flag.replace("-", "_")
    return OPENAI_NAMES.get(name, name) if route.endswith("/completions") else name


def _as_refusal(error: Exception, route: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, LmkitError):
        first = _FLAG.search(str(error))
        return Refusal(
            in_field_names(str(error), route), _field(first[1], route) if first else None
        )
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors())
    if isinstance(error, HTTPException):
        return Refusal(f"{error.detail}; see /docs", status=error.status_code)
    if is_out_of_memory(error):
        return Refusal("the server has too little memory for this request", status=503)
    # The log gets the place but not the message, which may quote the client's text.
    place = "".join(traceback.format_tb(error.__traceback__))
    Context().run(log.error, "%s failed with %s at\n%s", route, type(error).__name__, place)
    return Refusal("the server failed on this request; its log says where", status=500)


def _invalid(faults: Any) -> Refusal:
    (_, *path), kind = faults[0]["loc"], faults[0]["type"]
    if kind == "json_invalid":
        return Refusal(f"the body is not valid JSON, at character {path[0]}")
    if not path:
        return Refusal("the body must be a JSON object, with Content-Type: application/json")
    field = str(path[0])
    if kind == "extra_forbidden":
        problem = f"lmkit does not support the field {'.'.join(map(str, path))!r}"
        return Refusal(problem, field, code="unsupported_parameter")
    # A field that takes several types has a fault for each.
    reasons = dict.fromkeys(each["msg"] for each in faults[:10] if each["loc"][1] == path[0])
    return Refusal(f"{field}: {', or: '.join(reasons)}", field)
