"""Formatting of counts, lists and validation errors in messages."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_VALIDATION_MESSAGES = 50
_MAX_LISTED_ERRORS = 5_000  # pydantic lists all errors or none, at about a microsecond each
_MAX_KEY_LENGTH = 100


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows", for a ``noun`` whose plural ends in s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[str], limit: int = 10, *, separator: str = ", ") -> str:
    """Join the first ``limit`` of ``items``, followed by the count of the rest: "a, b and 3 more"."""
    values = list(items)
    return separator.join(values[:limit]) + (f" and {len(values) - limit:,} more" if len(values) > limit else "")


def format_validation_error(error: ValidationError, known_keys: Iterable[str] = ()) -> list[str]:
    """Return one message for each of the first invalid fields. Input values are omitted, since one may be a secret."""
    from difflib import get_close_matches

    if error.error_count() > _MAX_LISTED_ERRORS:
        return [f"{error.error_count():,} fields are unknown or invalid. Check the format."]
    messages, known_keys = [], sorted(known_keys)
    for details in error.errors(include_input=False, include_url=False)[:_MAX_VALIDATION_MESSAGES]:
        key = ".".join(str(part) for part in details["loc"] if part != "[key]")[:_MAX_KEY_LENGTH]
        if details["type"] == "missing":
            messages.append(f"{key} is missing. Add it.")
        elif details["type"] != "extra_forbidden":
            messages.append(f"{key}: {details['msg'].removeprefix('Value error, ').rstrip('.')}.".removeprefix(": "))
        elif known_keys and (similar_keys := get_close_matches(key, known_keys, 1)):
            messages.append(f"{key} is not a known key. Did you mean {similar_keys[0]}?")
        else:
            hint = f"Use: {', '.join(known_keys)}." if known_keys and "." not in key else "Remove it."
            messages.append(f"{key} is not a known key. {hint}")
    return messages
