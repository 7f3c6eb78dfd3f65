"""Waiting out the Hub's rate limit, in every request that its client library makes."""

import time
from collections.abc import Callable
from typing import Any

from huggingface_hub import set_client_factory
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._http import hf_request_event_hook

_PAUSES = (2, 4, 8, 15, 30)  # seconds before each further try, where the Hub names no time
_LONGEST_SECONDS = 900  # the Hub counts requests in windows of five minutes
_REMINDER_SECONDS = 10  # the Manager ends a helper that stays silent


def wait_when_limited(say: Callable[[str], None]) -> None:
    """The library itself waits only in some requests, and tells nobody but its log."""

    class PatientClient(httpx.Client):
        def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
            for pause in _PAUSES:
                response = super().send(request, **options)
                if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    return response
                response.close()
                if (seconds := _reset(response.headers) or pause) > _LONGEST_SECONDS:
                    break
                for left in range(seconds, 0, -_REMINDER_SECONDS):
                    say(f"waiting {seconds} s for the Hub's rate limit")
                    time.sleep(min(left, _REMINDER_SECONDS))
            raise RateLimitError(seconds)

    set_client_factory(
        lambda: PatientClient(
            event_hooks={"request": [hf_request_event_hook]}, follow_redirects=True, timeout=None
        )
    )


class RateLimitError(Exception):
    """Waiting did not help, or would take too long. The library would retry an error of its own."""

    def __init__(self, seconds: int) -> None:
        super().__init__(f"HTTP 429, for another {seconds:,} s")


def _reset(headers: httpx.Headers) -> int | None:
    """Seconds until requests are taken again."""
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else None
