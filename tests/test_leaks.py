"""Secrets stay out of what people share, and other people's folders and connections get nothing."""

import base64
import json
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
import tomllib

import troupe
from harness import ROOT, TINY, TINY_KEYWORDS, Folder, Process, evaluate, metadata, train

SECRET = "sk-7c1f09e2b4d6"


def shared_bytes():
    Process("report run other --html page.html --csv table.csv --json").ends()
    files = [*Path().glob("*/*.safetensors"), *Path().glob("*/checkpoints/*"), *Path().glob("*/summary.json")]
    return b"".join(file.read_bytes() for file in [*files, Path("page.html"), Path("table.csv")])


def test_a_scripts_variables_are_not_stored_and_its_code_stays_in_the_folder(script):
    text = f"""
        import os, traps
        from os import environ

        KEY = os.environ["SIMULATOR_KEY"]

        class Mine(traps.Fixed):
            def __init__(self, login):
                super().__init__(pay=len(KEY) + len(login) + len(environ["COLOUR"]))

        for out in ["run", "other"]:
            troupe.train(Mine, env_args={{"login": KEY}}, out=out, **{TINY_KEYWORDS})
        """
    variables = {"SIMULATOR_KEY": SECRET, "COLOUR": "vermilion"}
    script(text, env=variables).ends()
    config = Path("run/config.toml").read_text()
    pickled = base64.b64decode(json.loads(tomllib.loads(config)["code"]["env"].partition(":")[2])["pickle"])
    assert not any(value.encode() in pickled + config.encode() + shared_bytes() for value in variables.values())
    assert "pickle" not in metadata("run/policy.safetensors")["config"]
    assert evaluate("run --episodes 1", env=variables)["return_mean"] == 2 * len(SECRET) + 9
    Process("eval run").errs(2, "SIMULATOR_KEY")
    shutil.copy("run/policy.safetensors", ".")
    Process("eval policy.safetensors --trust").errs(2, "only the run's folder holds")


def test_an_argument_that_is_named_like_a_secret_is_in_no_shared_file_or_message():
    run = train(f"--env traps:Fixed --env-arg api_key={SECRET} {TINY}")
    train(f"--env traps:Fixed --env-arg api_key={SECRET}2 --env-arg pay=2 {TINY}", "other")
    assert SECRET.encode() not in shared_bytes() and Path("run/config.toml").stat().st_mode & 0o077 == 0
    assert SECRET not in run.process.err + train(f"--env-arg api_key={SECRET}3 --steps 32").process.err
    assert evaluate("run --episodes 1")["return_mean"] == 1


def test_an_argument_can_name_a_variable_but_not_in_a_file_from_elsewhere():
    Path("game.py").write_text("import traps\ndef make(login):\n    return traps.Fixed(pay=len(login))")
    command = f"--env game.py:make --env-arg 'login=Bearer {{env:LOGIN}}' {TINY}"
    Process(f"train {command}").errs(2, "the variable LOGIN")
    assert train(command, env={"LOGIN": "abc"}).summary["return_mean"] == 10
    shutil.copy("run/policy.safetensors", ".")
    Process("eval policy.safetensors", env={"LOGIN": "abc"}).errs(2, "variables", "--trust")


def test_only_a_folder_that_this_users_troupe_wrote_runs_its_pickles(script, monkeypatch):
    script(f"""
        import os, torch, traps

        class Trace:
            def __reduce__(self):
                return os.makedirs, ("trace", 0o777, True)

        class Net(torch.nn.Identity):
            trace = Trace()

        troupe.train(lambda trace=Trace(): traps.Plain(), network={{"encoder": Net}}, out="first", **{TINY_KEYWORDS})
        """).ends()
    shutil.move("first", "run")
    os.rmdir("trace")
    with monkeypatch.context() as other_user:
        other_user.setenv("XDG_STATE_HOME", str(Path("theirs").absolute()))
        with pytest.raises(troupe.Refused, match="troupe trust .*run"):
            troupe.load("run")
        for command in ["eval run", "export run --onnx a.onnx", "train --out run --steps 32", "train --init-from run"]:
            Process(command).errs(2, "this user's troupe")
        assert not Path("trace").exists()
    assert troupe.load("run").predict([0.0])[0] in (0, 1) and Path("trace").exists()


def test_a_folder_whose_config_or_saved_states_were_replaced_is_not_trusted():
    train(f"--env traps:Noisy {TINY}")
    train(
        f"--env traps:Noisy {TINY} --set train.lr=0.1 --env-arg length=1", "theirs", env={"XDG_STATE_HOME": os.getcwd()}
    )
    Process("train --out theirs --steps 32").errs(2, "pickled states", "--allow foreign-code")
    train(f"--env traps:Noisy {TINY} --seed 1", "mine")
    shutil.copy(Folder("mine").checkpoints[0], "run/checkpoints")
    Path("run/config.toml").write_text(Path("mine/config.toml").read_text())
    Process("train --out run --steps 32").errs(2, "pickled states")
    Process("trust run").ends()
    assert train("--steps 32").summary["restarts"] == 0


def test_a_learner_with_no_token_serves_only_its_own_user():
    learner = Process("learner --steps 2k --listen 127.0.0.1:0 --out run")
    address, stranger = Folder().address, {"XDG_STATE_HOME": str(Path("theirs").absolute())}
    Process(f"actor --learner {address}", env=stranger).errs(2, "token is wrong")
    Process(f"status --learner {address}", env=stranger).errs(2, "token is wrong")
    Process(f"actor --learner {address}").ends()
    learner.ends()
    assert Path(os.environ["XDG_STATE_HOME"], "troupe/token").stat().st_mode & 0o077 == 0


def relay(server, port, heard):
    """Passes one connection on to the learner, and keeps all that the actor sends."""

    def pump(source, target, kept):
        with source, target:
            while chunk := source.recv(1 << 16):
                kept += chunk
                target.sendall(chunk)

    def quietly(*arguments):
        try:
            pump(*arguments)
        except OSError:
            pass

    actor, learner = server.accept()[0], socket.create_connection(("127.0.0.1", port))
    threading.Thread(target=quietly, args=(learner.dup(), actor.dup(), bytearray()), daemon=True).start()
    quietly(actor, learner, heard)


def test_a_service_is_encrypted_with_no_set_up():
    token = {"TROUPE_TOKEN": SECRET}
    learner = Process("learner --steps 4k --listen 0.0.0.0:0 --actors 2 --out run", env=token)
    port, heard = int(Folder().address.rpartition(":")[2]), bytearray()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=relay, args=(server, port, heard), daemon=True).start()
        actor = Process(f"actor --learner 127.0.0.1:{server.getsockname()[1]}", env=token)
        Process(
            f"'{ROOT}/examples/actor.py' 127.0.0.1:{port} run/authority.pem", program=sys.executable, env=token
        ).ends()
        actor.ends(), learner.ends()
    # A TLS handshake, where HTTP/2 in the clear starts with `PRI`.
    assert heard[:2] == b"\x16\x03" and len(heard) > 10_000 and socket.gethostname().encode() + b"\x18" not in heard
