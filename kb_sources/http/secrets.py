"""Secrets such as API keys: read from the environment, and redacted from logs and error messages."""

import logging
import os
from urllib.parse import quote, quote_plus

from kbgate.errors import KbgateError

_secrets: set[str] = set()


def read_secret(variable: str) -> str:
    """Return the value of the environment variable ``variable``, and register it for redaction."""
    secret = os.environ.get(variable, "").strip()
    if not secret or not secret.isascii() or not secret.isprintable():
        raise KbgateError(f"The environment variable {variable} is empty or not printable ASCII. Set it to your key.")
    _secrets.update((secret, quote(secret), quote_plus(secret)))
    # urllib3 logs each URL with its query string.
    for logger_name in ("urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(logger_name).addFilter(_redact_log_record)
    return secret


def redact_secrets(text: str) -> str:
    """Replace every registered secret in ``text`` with ``***``. A server may echo one in a link or an error."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_secrets(record.getMessage()), None
    return True
