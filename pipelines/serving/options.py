"""Server options. The CLI imports its defaults from here at start-up, so this module has no third-party imports."""

from dataclasses import dataclass
from ipaddress import ip_address

from kbgate.errors import KbgateError

API_KEY_VARIABLE = "KBGATE_API_KEY"
METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it on import
UTTERANCE_LOGGER = "kbgate.utterances"


@dataclass(frozen=True)
class ServerOptions:
    """``allowed_hosts`` lists additional accepted Host headers. ``max_queue`` is a number of texts, for each worker."""

    host: str = "127.0.0.1"
    port: int = 8000
    allowed_hosts: tuple[str, ...] = ()
    language: str | None = None
    task: str | None = None
    max_queue: int = 20_000
    log_utterances: bool = False
    workers: int = 1

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise KbgateError(f"workers must be at least 1, got {self.workers}.")


DEFAULTS = ServerOptions()


def is_loopback(host: str) -> bool:
    """Return whether ``host`` is a loopback address or localhost."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
