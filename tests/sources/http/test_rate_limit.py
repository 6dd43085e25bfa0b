import os
from types import SimpleNamespace

import pytest

from kbgate.kb_sources.http import rate_limit
from kbgate.kb_sources.http.rate_limit import RateLimiter, get_host


class FakeClock:
    """Replaces the cancellation event, so that waiting advances ``now``."""

    now = 100.0

    def is_set(self):
        return False

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(rate_limit, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def test_rate_limiter_waits_for_interval_and_pause(clock):
    limiter, start_times = RateLimiter(clock), []
    for pause_seconds in (0, 0, 10):
        limiter.pause_requests(pause_seconds)
        limiter.wait_for_rate_limit(2)
        start_times.append(clock.now)
    assert start_times == [100, 102, 112]


@pytest.mark.parametrize(
    ("mtime", "expected_start"), [(90, 100), (99, 101), (5000, 102)], ids=["old", "recent", "future"]
)
def test_rate_limiter_waits_for_timestamp_of_another_process(clock, tmp_path, mtime, expected_start):
    timestamp_path = tmp_path / "service.latest"
    RateLimiter(clock, timestamp_path).wait_for_rate_limit(2)
    os.utime(timestamp_path, (mtime, mtime))
    RateLimiter(clock, timestamp_path).wait_for_rate_limit(2)
    assert clock.now == expected_start
    assert timestamp_path.stat().st_mtime != mtime


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("https://Example.org:443/a", "example.org"),
        ("http://example.org:8080", "example.org:8080"),
        ("http://me:pw@example.org", ""),
        ("http://example.org:port", ""),
        ("mailto:me@example.org", ""),
    ],
)
def test_get_host_normalizes_url(url, host):
    assert get_host(url) == host
