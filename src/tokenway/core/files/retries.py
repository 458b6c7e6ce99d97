"""Which failures of a request are worth another try, whatever library raised them."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

T = TypeVar("T")
Failure = Literal["missing", "denied", "conflict", "refused", "transient"]

ATTEMPTS = 5
FIRST_PAUSE = 0.5  # Seconds. It doubles each time.

_BY_STATUS: dict[int, Failure] = {401: "denied", 403: "denied", 404: "missing", 412: "conflict"}
_TRANSIENT_STATUSES = (408, 409, 429)  # With 409, S3 asks one of two conditional writes to try again.
_jitter = random.SystemRandom()  # The caller may have seeded the shared generator.


def retried(request: Callable[[int], T]) -> T:
    """`request` is given its attempt's number, from 1. The last failure comes through."""
    for attempt in range(1, ATTEMPTS):
        try:
            return request(attempt)
        except Exception as error:
            if failure_of(error) != "transient":
                raise
        time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1.5))
    return request(ATTEMPTS)


def failure_of(error: BaseException) -> Failure:
    """The server's status comes first, since some libraries call every failure a missing file."""
    chain = list(_causes(error))
    if isinstance(error, FileExistsError):
        return "conflict"
    if status := next(filter(None, map(_status, chain)), None):
        if status in _TRANSIENT_STATUSES or (status >= 500 and status != 501) or "RequestTimeout" in str(chain[-1]):
            return "transient"
        return _BY_STATUS.get(status, "refused")
    cause = chain[-1]
    if isinstance(cause, PermissionError) or any("Credential" in type(one).__name__ for one in chain):
        return "denied"
    if str(error).startswith("Forbidden"):  # gcsfs keeps no status for this one.
        return "denied"
    if isinstance(error, FileNotFoundError) and not isinstance(cause, ConnectionError | TimeoutError):
        return "missing"
    if isinstance(error, OSError):
        is_lasting = isinstance(error, IsADirectoryError | NotADirectoryError) or error.errno == errno.EINVAL
        return "refused" if is_lasting else "transient"
    is_mistake = isinstance(error, ValueError | TypeError | LookupError | AttributeError | RuntimeError | ImportError)
    return "refused" if is_mistake or "Validation" in type(error).__name__ else "transient"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Where botocore, huggingface_hub, Azure, aiohttp and gcsfs each keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        found = (getattr(one, name, None) for one in (response, error) for name in ("status_code", "status", "code"))
        status = next((value for value in found if isinstance(value, int)), None)
    return status if isinstance(status, int) and 400 <= status < 600 else None
