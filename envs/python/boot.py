"""The command that the interpreter is started with. It gets the rest of troupe's source from its parent."""

import json
import socket
import sys
import types

requests, replies = socket.socket(fileno=3), socket.socket(fileno=5)
requests.set_inheritable(False)
replies.set_inheritable(False)
length = int.from_bytes(requests.recv(4, socket.MSG_WAITALL), "little")
for name, source in json.loads(requests.recv(length, socket.MSG_WAITALL)):
    module = sys.modules[name] = types.ModuleType(name)
    module.__path__ = []
    try:
        exec(compile(source, f"<{name}>", "exec"), module.__dict__)
    except ImportError as error:
        sys.modules["troupe.channel"].Channel(requests, replies).refuse(error)
sys.modules["troupe.host"].serve(requests, replies)
