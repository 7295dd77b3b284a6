"""A script's place among the ranks of a launcher."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import json
import os
import sys

from ._errors import Failed, Refused
from ._program import Ending, send, start


class Ranks:
    """MPI can start only once in a rank. So one process holds it while the script lasts, and relays for each run."""

    def __init__(self) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and (mpi.Is_finalized() or mpi.COMM_WORLD.Get_size() > 1):
            raise Refused(
                "mpi4py has started MPI in this script, and a rank can start it only once\n"
                "  fix: do not import mpi4py.MPI, or set mpi4py.rc.initialize = False before it is"
            )
        number = os.environ.get("PMI_FD", "")
        self.process, self.link = start(
            ["__ranks"], {}, [int(number)] if os.path.exists(f"/dev/fd/{number or None}") else []
        )
        self.lines = self.link.makefile("rb")
        self.owner = os.getpid()
        atexit.register(self.leave)
        first = json.loads(next((line for line in self.lines if line.strip()), b"null"))
        if first is None or "error" in first:
            Ending(**first or {"error": "the troupe program ended while it started MPI"}).check()
        self.rank, self.size = first["rank"], first["size"]
        if self.size == 1:
            self.leave()

    def leave(self) -> None:
        """It waits for the other ranks' scripts to end, as the launcher would."""
        self.lines.close()
        self.link.close()
        if os.getpid() == self.owner:
            self.process.wait()

    def agree(self, own: Ending) -> Ending:
        """Waits for every rank's command to end, and gives all the same account of it."""
        if self.size == 1:
            return own
        while True:
            send(self.link, {"ended": dataclasses.asdict(own)})
            answers: list[bytes] = []
            # The program may have ended with a question open, whose answer comes first.
            while len(answers) != self.size or not answers[self.rank].startswith(b'{"ended"'):
                line = self.lines.readline()
                if not line:
                    raise Failed("the process that holds MPI for this rank has ended")
                answers = line.strip().split(b"\t")
            if all(answer.startswith((b'{"ended"', b'"left"')) for answer in answers):
                break
        endings = [Ending(**json.loads(answer)["ended"]) for answer in answers if answer.startswith(b"{")]
        # The learner's rank knows most, and a refusal is the cause of what the other ranks then meet.
        first = min(endings, key=lambda one: (one.folder is None, one.error is None, not one.is_refusal))
        return dataclasses.replace(first, signal=max(one.signal for one in endings))


@functools.cache
def ranks() -> Ranks:
    return Ranks()
