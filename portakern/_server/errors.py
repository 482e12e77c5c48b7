"""Errors in OpenAI's format."""

from typing import Any

from starlette.responses import JSONResponse

_CODES = {401: "invalid_api_key", 404: "not_found", 429: "rate_limit_exceeded"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        code = "model_not_found" if (self.status, self.param) == (404, "model") else None
        error = {"message": f"{self!s:.1000}", "type": kind, "param": self.param}
        return {"error": error | {"code": code or _CODES.get(self.status)}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(
            self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None
        )
