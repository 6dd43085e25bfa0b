"""Standard streams that escape control characters, so that no printed name, label or message can control a terminal."""

import io
import os
import re
import sys
from collections.abc import Buffer
from typing import TextIO

import typer

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f]")
# tqdm redraws with a write that starts with CR, or that only moves the cursor up. Both are harmless, and are kept.
_REDRAW_OR_CONTROL = re.compile(rb"(\A\r|\A(?:\x1b\[A)+\Z|\r\n)|[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")
_PLAIN_BYTES = bytes(byte for byte in range(256) if not _REDRAW_OR_CONTROL.match(bytes([byte, 0x80])))
# Stands for ESC in kbgate's own styles. It is random, so that no input can contain it.
_TRUSTED_ESCAPE = os.urandom(16).hex()


def escape_control_characters(text: str) -> str:
    """Replace every control character in ``text``, including tabs and newlines, with a backslash escape."""
    # JSON encoders leave DEL and the C1 controls as they are, so their escapes must be valid in a JSON string.
    return _CONTROL_CHARACTER.sub(
        lambda match: repr(match[0])[1:-1] if match[0] < " " else f"\\u{ord(match[0]):04x}", text
    )


def style_text(text: str, color: str) -> str:
    """Return ``text`` underlined in ``color`` if stdout is a TTY. The streams escape any other styling."""
    if not (isinstance(writer := getattr(sys.stdout, "buffer", None), _EscapingWriter) and writer.is_terminal):
        return text
    return typer.style("\0", fg=color, bold=True, underline=True).replace("\x1b", _TRUSTED_ESCAPE).replace("\0", text)


def install_escaping_streams() -> None:
    """Replace stdout and stderr with UTF-8 streams that escape control characters other than tabs and newlines."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):  # a closed stream is None
            options = {"line_buffering": stream.line_buffering, "write_through": True}
            setattr(sys, name, io.TextIOWrapper(_EscapingWriter(stream), "utf-8", "backslashreplace", **options))


class _EscapingWriter(io.BufferedIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.name = stream.name
        self.is_terminal = stream.isatty()

    def write(self, buffer: Buffer, /) -> int:
        data = escaped = bytes(buffer)
        if data.translate(None, _PLAIN_BYTES):  # much faster than the pattern, for large outputs
            escaped = _REDRAW_OR_CONTROL.sub(_escape_match, data)
        self._stream.buffer.write(escaped.replace(_TRUSTED_ESCAPE.encode(), b"\x1b") if self.is_terminal else escaped)
        return len(data)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        # Given the descriptor of a Windows console, Click would write to it directly.
        return super().fileno() if sys.platform == "win32" and self.is_terminal else self._stream.fileno()

    def isatty(self) -> bool:
        return self.is_terminal

    def writable(self) -> bool:
        return True


def _escape_match(match: re.Match[bytes]) -> bytes:
    return match[1] or escape_control_characters(match[0].decode()).encode()
