"""Watching runs and comparing them: TensorBoard, the report and the terminal."""

import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import DEADLINE, TROUPE, Folder, Process, report, train, until


def test_tensorboard_reads_one_curve_across_a_kill_and_a_resume():
    options = "--env tasks:Sides --steps 1e9 --actors 1 --set checkpoint.every=1s --set eval.every=10k"
    process, run = Process(f"train {options} --out run"), Folder()
    until(lambda: run.checkpoints)
    lost = run.advances().advances().metrics[-1]["step"]
    process.popen.send_signal(signal.SIGKILL)
    process.ends(None)
    train(f"--steps {lost + 10_000}")
    events = EventAccumulator("run", size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    for tag, value in [
        ("rollout/ep_rew_mean", lambda line: line["return_mean"]),
        ("train/entropy_loss", lambda line: -line["entropy"]),
        ("eval/mean_reward", lambda line: line.get("eval_return_mean")),
        ("info/won", lambda line: line["info"]["won"]),
    ]:
        expected = [
            (line["step"], pytest.approx(value(line), rel=1e-6)) for line in run.metrics if value(line) is not None
        ]
        assert expected and [(event.step, event.value) for event in events.Scalars(tag)] == expected
    steps = [line["step"] for line in run.metrics]
    assert steps == sorted(set(steps))


def test_the_report_groups_seeds_marks_unfinished_runs_and_loads_cleanly_in_chromium():
    hostile = "<img src=x onerror=alert(1)>é"
    runs = [
        train(f"--steps 20k --seed {seed} --actors {seed + 1}", out=name)
        for seed, name in enumerate(["a", "b", hostile])
    ]
    train("--steps 1e9 --stop-after 1s --set train.lr=0.0001", out="slow")
    Path("<b>.py").write_text("from tasks import Constant")
    train("--env '<b>.py:Constant' --steps 1 --actors 1", out="other")
    groups = report(f"a b '{hostile}' slow other ./a --unfinished --html page.html")["groups"]
    finals = [run.summary["return_mean"] for run in runs]
    assert [(group["count"], group["unfinished"]) for group in groups] == [(3, 0), (1, 1), (1, 0)]
    assert (groups[0]["return_mean"], groups[0]["return_std"]) == pytest.approx((np.mean(finals), np.std(finals)))
    assert groups[0]["best"] == str(runs[np.argmax(finals)].path) and groups[1]["settings"]["train.lr"] == "0.0001"

    flags = f"--headless --no-sandbox --disable-gpu --enable-logging=stderr --user-data-dir={Path.cwd()}/profile"
    offline = "--disable-background-networking '--host-resolver-rules=MAP * ~NOTFOUND'"
    browser = shutil.which("chromium") or "google-chrome"

    def load(name):
        return Process(f"{flags} {offline} --dump-dom {Path(name).absolute().as_uri()}", program=browser).ends()

    Path("broken.html").write_text("<script>broken()</script>")
    assert "CONSOLE" in load("broken.html").err
    page = load("page.html")
    assert "CONSOLE" not in page.err and "http" not in Path("page.html").read_text()
    assert "&lt;img src=x" in page.out and "<img" not in page.out and "&lt;b&gt;.py:Constant" in page.out
    assert page.out.count("<polygon") == 2 and "stopped (unfinished)" in page.out and "train.lr" in page.out
    Process("report a nowhere").errs(2, "nowhere")


@pytest.mark.parametrize("launcher", [[], ["mpiexec", "-np", "2"]])
def test_a_terminal_gets_a_line_that_redraws_itself_and_no_colour_if_told(launcher):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    for arguments in (["train", "--steps", "1e9", "--stop-after", "2s"], ["--help"]):
        process = subprocess.Popen(
            [*launcher, TROUPE, *arguments], stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env
        )
        os.set_blocking(ours, False)
        shown = b""

        def has_ended(process=process):
            nonlocal shown
            is_done = process.poll() is not None
            try:
                while True:
                    shown += os.read(ours, 1 << 16)
            except BlockingIOError:
                return is_done

        until(has_ended)
        assert process.wait(DEADLINE) == 0 and b"\x1b[1m" not in shown
        assert shown.count(b"\r\x1b[K\x1b[?7l") >= 2 if "train" in arguments else b"Examples:" in shown


def test_the_version_names_the_mpi_and_completions_load():
    assert "Open MPI" in Process("--version").ends().out
    Path("troupe.bash").write_text(Process("completions bash").ends().out)
    script = "source troupe.bash; COMP_WORDS=(troupe train --stop-af); COMP_CWORD=2"
    script += "; _troupe troupe --stop-af train; echo $COMPREPLY"
    assert Process(f"-c '{script}'", program="bash").ends().out.strip() == "--stop-after"


def test_a_config_saved_on_windows_gives_the_run_of_a_clean_one():
    Path("clean.toml").write_text('algo = "ppo"\nsteps = 2000\n[train]\nlr = 1.0\n')
    Path("typed é.toml").write_bytes(b'\xef\xbb\xbfalgo = "PPO"\r\nsteps = "2k"\r\n\r\n[train]\r\nlr = 1\r\n')
    assert (
        train("clean.toml", out="a").summary["weights_sha256"]
        == train("'typed é.toml'", out="b").summary["weights_sha256"]
    )
