"""Every failure as OpenAI's error object, under the status that its clients expect."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from dlmengine.errors import Error, FaultError
from dlmengine.serve.service import BusyError

HANDLED = (Error, RequestValidationError, HTTPException)
TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Error):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = TYPES.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        # In ASCII, since a message may quote half of a surrogate pair.
        text = json.dumps(self.body)
        return Response(text, self.status, HEADERS.get(self.status), "application/json")


def as_api_error(failure: Exception) -> ApiError:
    match failure:
        case ApiError():
            return failure
        case RequestValidationError():
            return _invalid(failure.errors()[0])
        case HTTPException():
            return ApiError(failure.status_code, failure.detail)
        case BusyError():
            return ApiError(429, str(failure), code="queue_full")
    return ApiError(500 if isinstance(failure, FaultError) else 400, str(failure))


async def handle_error(request: Request, failure: Exception) -> Response:
    response = as_api_error(failure).response()
    response.headers.update(getattr(failure, "headers", None) or {})  # a 405's Allow
    return response


def _invalid(error: dict[str, Any]) -> ApiError:
    field = ".".join(map(str, error["loc"][1:]))
    if error["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {error['ctx']['error']} at character {field}.")
    if not field:
        return ApiError(400, "The body must be a JSON object, sent as application/json.")
    if error["type"] == "missing":
        return ApiError(400, f"{field} is missing.", field)
    reason = error["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{field} is {error['input']!r:.80}. {reason}.", field)
