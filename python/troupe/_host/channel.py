"""Frames to and from the actor, and the faults that they report. It needs only the standard library."""

from __future__ import annotations

import ctypes
import difflib
import faulthandler
import json
import mmap
import os
import shlex
import signal
import socket
import struct
import sys
import traceback
from typing import Any, NoReturn

Fault = dict[str, Any]
CURSOR_FD = 4
CURSOR_BYTES = 32
MOST_NOTICES = 100
_noticed: set[str] = set()
_unsent: list[str] = []


class Breach(Exception):
    """The environment broke the Gymnasium API, so making it again would not help."""


class Unusable(Exception):
    """The environment cannot be made here. The text says why, and needs no traceback."""


def notice(text: str) -> None:
    """Warns the user once, through the next reply."""
    if text not in _noticed and len(_noticed) < MOST_NOTICES:
        _noticed.add(text)
        _unsent.append(text)


def install(package: str) -> str:
    return f"{shlex.quote(sys.executable)} -m pip install {shlex.quote(package)}"


def suggestion(typed: str, known: list[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f"did you mean `{by_lower[close[0]]}`? " if close else ""


def fault(error: BaseException, during: str) -> Fault:
    """Describes the exception being handled, without troupe's own frames."""
    if isinstance(error, Breach):
        return {"kind": "breach", "what": str(error), "detail": ""}
    if isinstance(error, Unusable):
        return {"kind": "unusable", "what": str(error), "detail": ""}
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(("<troupe", "<frozen"))]
    what = f"{during} raised {type(error).__name__}: {error}"[:2000]
    says_more = report.stack or report.__context__ or isinstance(error, SyntaxError)
    return {"kind": "failed", "what": what, "detail": "".join(report.format()).rstrip()[-20000:] if says_more else ""}


class Cursor:
    """Shared memory that says which call is running, so that the parent can name one that hangs or crashes."""

    def __init__(self) -> None:
        os.set_inheritable(CURSOR_FD, False)
        self.words = memoryview(mmap.mmap(CURSOR_FD, CURSOR_BYTES)).cast("q")
        self.core = ctypes.PyDLL(None).sched_getcpu
        os.lseek(CURSOR_FD, CURSOR_BYTES, os.SEEK_SET)
        faulthandler.enable(CURSOR_FD, all_threads=False)
        faulthandler.register(signal.SIGUSR2, CURSOR_FD, all_threads=False)

    def enter(self, index: int, phase: int) -> None:
        self.words[0] = index
        self.words[1] = phase
        self.words[2] += 1

    def note_core(self) -> None:
        """The actor may follow this process there."""
        self.words[3] = self.core()


class Channel:
    """A frame is its length as a little-endian u32, and then that many bytes."""

    def __init__(self, requests: socket.socket, replies: socket.socket) -> None:
        self.replies = replies
        # A plain file's reads run no Python code, and those of `makefile` do.
        self.reader = open(requests.fileno(), "rb", closefd=False)

    def receive(self) -> bytes:
        """Returns no bytes once the actor has closed its end."""
        return self.reader.read(int.from_bytes(self.reader.read(4), "little"))

    def reply(self, notes: dict[str, Any], arrays: list[bytes]) -> None:
        if _unsent:
            notes = {**notes, "notices": _unsent[:]}
            _unsent.clear()
        text = json.dumps(notes).encode() if notes else b""
        body = b"".join([text, *arrays])
        self.replies.sendall(struct.pack("<II", 4 + len(body), len(text)) + body)

    def refuse(self, error: ImportError, needs: str) -> NoReturn:
        """Answers the first request when what the worker `needs` cannot be imported."""
        package = "torch" if needs == "PyTorch" else "gymnasium"
        what = f"{sys.executable} cannot import {needs} ({error})\n  fix: {install(package)}, or use --python"
        self.receive()
        self.reply({"failure": fault(Unusable(what), "")}, [])
        sys.exit(0)
