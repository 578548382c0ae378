"""A refusal, before a dialect has given it its own shape."""

import os

from pydantic import ValidationError

from rollstream.schemas.errors import InputError, one_line


class ApiError(InputError):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class LogDown(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "the gateway cannot reach its log: try again", code="log_unavailable")


class StoreDown(ApiError):
    def __init__(self) -> None:
        problem = "the gateway cannot store images: try again"
        super().__init__(503, problem, code="store_unavailable")


def as_api_error(error: InputError) -> ApiError:
    return error if isinstance(error, ApiError) else ApiError(400, str(error))


def invalid_field(error: ValidationError, status: int = 400) -> ApiError:
    """The refusal of a body. Of a union's complaints it takes the one that got furthest."""
    errors = error.errors(include_url=False, include_input=False)
    first = max(
        (e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"])
    )
    named = [
        str(p) for p in first["loc"] if p not in ("str", "constrained-str") and "[" not in str(p)
    ]
    param = one_line(".".join(part for part in named if not part.startswith("_")), 200)
    rule = first["msg"].removeprefix("Value error, ")
    return ApiError(status, f"{param or 'the body'}: {rule}", param=param or None)


def cannot_listen(host: str, port: int, error: Exception) -> InputError:
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else error
    return InputError(
        f"the gateway cannot listen on {host}:{port} ({cause}): set gateway.port, or 0 for any"
    )
