"""Bad input gets one message, from one rank, before any work."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Process, train


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ("--set train.gama=0.9", ["`train.gamma`"]),
        ("--algo a3c", ["`ppo`"]),
        ("--set train.gamma=2", ["from 0 to 1"]),
        ("--stepz 5", ["--steps"]),
        ("missing.toml", ["missing.toml"]),
        ("--env Nowhere-v0", ["Nowhere-v0", "no such ID"]),
        ("--env cartpole-v1", ["did you mean `CartPole-v1`"]),
        ("--env missing.py:Env", ["no file"]),
        ("--env tasks:Side", ["did you mean `Sides`"]),
        ("--env nowhere:Env", ["no module `nowhere`"]),
        ("--env tasks:Sides --env-arg colour=red", ["TypeError", "colour"]),
        ("--env-arg g=9", ["gymnasium:CartPole-v1"]),
        ("--env FrozenLake-v1 --python /no/python", ["/no/python", "--python"]),
        ("--out ''", ["`out` is empty"]),
        ("--out /proc/run", ["cannot write", "--out"]),
        ("--init-from nowhere", ["cannot use the policy"]),
        ("--set network.custom=mine", ["mine"]),
        ("--actors 2", ["--actors"]),
        ("--envs 1M --set rollout.length=256 --lag 1000", ["needs about", "TB"]),
        ("--set 'network.hidden=[60000, 60000]'", ["parameters, and the limit"]),
    ],
)
def test_a_mistake_is_refused_once_under_mpiexec(arguments, parts):
    process = Process(f"train {arguments}", np=4).errs(2, *parts)
    assert "warning" not in process.err and not list(Path().glob("runs/*"))


def test_a_python_without_gymnasium_is_told_what_to_install():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    Process("train --env FrozenLake-v1 --python bare/bin/python", np=3).errs(
        2, "/bare/bin/python -m pip install gymnasium"
    )


def test_a_refused_run_does_not_spoil_its_folder():
    Process("train --env Nowhere-v0 --out run").errs(2)
    assert train("--steps 1").summary["status"] == "finished"


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        Process(f"learner --listen {address}").errs(2, address, "in use")
        Process(f"train --listen {address}", np=3).errs(2, address, "in use")


def test_someone_elses_folder_is_left_alone():
    Path("thesis").mkdir()
    Path("thesis/config.toml").write_text("mine")
    Process("train --out thesis").errs(2, "config.toml")
    assert [path.read_text() for path in Path("thesis").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("size", "rank", "fix"),
    [
        ("PMI_SIZE", "PMI_RANK", "mpiexec of Open MPI"),
        ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "--mpi=pmix"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "cargo clean"),
    ],
)
def test_a_foreign_launcher_is_refused_and_trains_no_copies(size, rank, fix):
    """These variables are all that such a launcher gives a rank which cannot talk to it."""
    first, *others = [Process("train", env={size: "3", rank: str(number)}) for number in range(3)]
    first.errs(2, "3 ranks", fix)
    assert [other.ends().err for other in others] == ["", ""] and not Path("runs").exists()
    assert fix in Process("doctor --json", env={size: "3", rank: "0"}).ends(2).out


def test_a_batch_script_is_no_launcher():
    assert (
        train("--steps 1", env={"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}).json("placement.json")["launcher"] == "none"
    )
