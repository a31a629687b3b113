"""When a failed request is tried again, and when it is given up."""

from __future__ import annotations

import random
import time

from stoker.core.errors import ConfigError, DataError, warn
from stoker.storage.remote.client import (
    Expired,
    NoCredentials,
    Throttled,
    Transient,
    Unreachable,
    denied,
)
from stoker.storage.remote.in_flight import in_flight

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0
#: Rate limits commonly count in windows of up to a quarter of an hour. A longer wait would look like a hang.
_LONGEST_WAIT = 15 * 60
# The user's own generator must not be drawn from. It is also seeded alike on every rank, so it is no jitter.
_jitter = random.SystemRandom()


class Retries:
    """The retry policy of one host, shared by all of its requests."""

    def __init__(self, location: str, most: int) -> None:
        self._location, self._most = location, most
        #: Whether any request has succeeded.
        self.reached = False
        self._quiet_until = 0.0

    def wait_if_told(self) -> None:
        """Holds a request back for as long as the server has asked, in its reply to this or another."""
        while (left := self._quiet_until - time.monotonic()) > 0:
            time.sleep(left)

    def final_error(self, failure: Transient, tries: int) -> Exception | None:
        """The error to raise, if a request that has failed `tries` times is not to be tried again."""
        if isinstance(failure, NoCredentials) and not self.reached:
            return ConfigError(
                f"No credentials were found in storage_options or the environment, and {failure}. "
                'Sign in, or for a public bucket, pass storage_options={"anon": True}.'
            )
        if isinstance(failure, Expired) and tries > (self._most if self.reached else 1):
            return denied(f"{failure}, and no newer credentials were found")
        if isinstance(failure, Throttled) and failure.wait > _LONGEST_WAIT:
            return DataError(
                f"{failure} and asks for a pause of {failure.wait / 60:,.0f} minutes. Try again then, sign "
                "in for a higher limit, or download the data."
            )
        # A host that has never answered is more likely misspelled than down.
        if tries > self._most or (isinstance(failure, Unreachable) and not self.reached and tries > 3):
            return DataError(
                f"{failure}, on the last of {tries} tries. Check the URL, the server and the network; "
                "max_retries and read_timeout in storage_options allow for more."
            )
        return None

    def pause(self, failure: Transient, tries: int) -> None:
        if isinstance(failure, Throttled):
            in_flight.note_throttling()
            now = time.monotonic()
            is_news = failure.wait and self._quiet_until < now
            self._quiet_until = max(self._quiet_until, now + failure.wait)
            if is_news:
                warn(
                    f"{self._location} limits the rate of requests, so reading pauses for "
                    f"{failure.wait:.0f} s. With cache_dir=, later epochs need no requests."
                )
        time.sleep(min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1))
