"""Errors in the shape of OpenAI's."""

from typing import Any

from fastapi.responses import JSONResponse

_LONGEST = 500  # characters; a message may quote the request


class ApiError(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400, code: str | None = None) -> None:
        """`param` is the field at fault, and begins the message."""
        super().__init__((f"{param}: {message}" if param else message)[:_LONGEST])
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        return error if isinstance(error, cls) else cls(None, f"the server failed with {type(error).__name__}", 500)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return dict(error=dict(message=str(self), type=kind, param=self.param, code=self.code))

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 429 else None)
