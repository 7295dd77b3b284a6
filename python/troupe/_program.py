"""Running the `troupe` program, and talking to it. `src/python/script.rs` has the other end."""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import os
import re
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ._errors import Failed, Refused

Message = dict[str, Any]
# Jupyter knows a carriage return, and none of a terminal's other codes.
FOR_NOTEBOOKS = {"\r\x1b[K": "\r" + " " * 100 + "\r", "\x1b[?7l": "", "\x1b[?7h": ""}


@functools.cache
def installed() -> str:
    import importlib.metadata

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("troupe-rl") or []:
            if file.parts[-2:] == ("bin", "troupe") and os.path.isfile(file.locate()):
                return os.path.normpath(file.locate())
    raise Refused(
        "the `troupe` program is not installed\n  fix: pip install troupe-rl, or set TROUPE_PROGRAM to its path"
    )


def start(
    arguments: Sequence[str], greeting: Message, keep: Sequence[int], **streams: Any
) -> tuple[Any, socket.socket]:
    """The program inherits the descriptors in `keep`."""
    if "_troupe_host" in sys.modules and not arguments[0].startswith("__describe"):
        raise Refused(
            "a script that starts a run was imported by that run's own environment, encoder or algorithm\n"
            '  fix: put the call under `if __name__ == "__main__":`, or pass the class itself'
        )
    link, theirs = socket.socketpair()
    program = os.environ.get("TROUPE_PROGRAM") or installed()
    environment = {**os.environ, "TROUPE_SCRIPT": str(theirs.fileno())}
    with theirs:
        try:
            process = subprocess.Popen(
                [program, *arguments],
                stdin=None if "--debug" in arguments else subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno(), *keep],
                **streams,
            )
        except OSError as error:
            link.close()
            raise Refused(
                f"cannot run {program}: {error.strerror}\n  fix: correct TROUPE_PROGRAM, or reinstall"
            ) from None
    send(link, {"settings": "", "has_callback": False, "redraws": False, "ranks": None} | greeting)
    return process, link


def send(link: socket.socket, message: object) -> None:
    """A program that has ended shows in its exit status."""
    with contextlib.suppress(ConnectionError):
        link.sendall(json.dumps(message).encode() + b"\n")


@dataclass
class Ending:
    """How a command ended."""

    folder: str | None = None
    error: str | None = None
    is_refusal: bool = False
    signal: int = 0

    def check(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.error is not None:
            error = re.sub(r"--allow ([a-z-]+)", r'allow="\1"', self.error).replace("with --out", "with `out`")
            raise (Refused if self.is_refusal else Failed)(error)
        if self.signal:
            raise SystemExit(128 + self.signal)


class Command:
    """One run of the program. While it lasts, the signals that would end the script go to the program instead."""

    def __init__(self, answer: Callable[[Message], object] | None = None) -> None:
        self.answer = answer
        self.ending = Ending()
        self.output = bytearray()
        self.is_answering = False
        # Whether the run's folder has the policy of the update that is being answered.
        self.is_policy_written = False
        self.values: Any = None
        self.unfinished = b""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def run(self, arguments: Sequence[str], greeting: Message, keep: Sequence[int] = ()) -> None:
        # A notebook, for one, shows only what goes through `sys.stderr`.
        errors = None if sys.stderr is sys.__stderr__ else subprocess.PIPE
        self.is_notebook = "ipykernel" in type(sys.stderr).__module__
        greeting = {**greeting, "has_callback": self.answer is not None, "redraws": self.is_notebook}
        self.process, self.link = start(arguments, greeting, keep, stdout=subprocess.PIPE, stderr=errors)
        with self.process, self.link, self.forwarding():
            try:
                self.listen()
            except BaseException:
                self.link.close()
                self.process.terminate()
                raise
        status = self.process.returncode
        if status > 128 or -status in (signal.SIGINT, signal.SIGTERM):
            self.ending.signal = self.ending.signal or abs(status) % 128
        elif status and self.ending.error is None:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            self.ending.error = f"the troupe program {how}"

    @contextlib.contextmanager
    def forwarding(self) -> Iterator[None]:
        def forward(number: int, _: object) -> None:
            self.ending.signal = self.ending.signal or number
            self.process.send_signal(number)
            if self.is_answering and number == signal.SIGINT:
                raise KeyboardInterrupt

        numbers = (
            [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
            if threading.current_thread() is threading.main_thread()
            else []
        )
        usual = [
            number for number in numbers if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        ]
        before = {number: signal.signal(number, forward) for number in usual}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def listen(self) -> None:
        """Until the program has ended and said all. A simulator's daemon may keep a pipe open for longer."""
        streams = {self.link: self.hear, self.process.stdout: self.output.extend, self.process.stderr: self.show}
        with selectors.DefaultSelector() as selector:
            for stream in filter(None, streams):
                selector.register(stream, selectors.EVENT_READ, streams[stream])
            while selector.get_map():
                has_ended = self.process.poll() is not None
                ready = selector.select(0 if has_ended else 0.2)
                for key, _ in ready:
                    try:
                        chunk = os.read(key.fd, 1 << 20)
                    except ConnectionError:
                        chunk = b""
                    if chunk:
                        key.data(chunk)
                    else:
                        selector.unregister(key.fileobj)
                if has_ended and not ready:
                    return

    def show(self, chunk: bytes) -> None:
        text = self.decoder.decode(chunk)
        for code, plain in FOR_NOTEBOOKS.items() if self.is_notebook else ():
            text = text.replace(code, plain)
        print(text, end="", file=sys.stderr, flush=True)

    def wait_until(self, is_done: Callable[[], bool], what: str) -> None:
        while not is_done():
            if self.process.poll() is not None:
                raise Failed(f"the run ended before it had {what}")
            if select.select([self.link], [], [], 0.2)[0]:
                self.hear(self.link.recv(1 << 20))

    def write_policy(self, question: int) -> None:
        """While a callback runs: has the learner write its newest policy, and waits for that."""
        send(self.link, [question, "policy"])
        self.wait_until(lambda: self.is_policy_written, "written this update's policy")

    def ask_for_values(self, question: int) -> Any:
        """While a callback runs: each policy's name, with the name, the width and the numbers of each value."""
        self.values = None
        send(self.link, [question, "values"])
        self.wait_until(lambda: self.values is not None, "given this update's values")
        if not self.values:
            raise Failed("the learner was restarted before it had given this update's values")
        return self.values

    def hear(self, chunk: bytes) -> None:
        *lines, self.unfinished = (self.unfinished + chunk).split(b"\n")
        for line in filter(None, lines):
            try:
                message = json.loads(line)
            except ValueError:
                continue  # A learner died while it wrote this.
            if "metrics" in message and self.is_answering:
                # The learner was restarted while the callback waited for its policy.
                self.unfinished = line + b"\n" + self.unfinished
                self.is_policy_written, self.values = True, []
            elif "metrics" in message and self.answer:
                self.is_policy_written = False
                send(self.link, [message["id"], self.answer(message)])
                self.hear(b"")
            elif "policy" in message:
                self.is_policy_written = True
            elif "values" in message:
                self.values = message["values"]
            elif "folder" in message:
                self.ending.folder = os.path.abspath(message["folder"])
            elif self.ending.error is None:
                self.ending.error, self.ending.is_refusal = message["error"], message["is_refusal"]


def ask(arguments: Sequence[str], settings: str = "") -> bytearray:
    """What a command prints."""
    command = Command()
    command.run(arguments, {"settings": settings})
    command.ending.check()
    return command.output
