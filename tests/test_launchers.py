"""Clusters' own ways of starting a job."""

import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import ROOT, Folder, Process, train, until


def test_the_sites_choice_of_transport_stands():
    """With this file, only the site's own `pml` can reach another rank, as with NVIDIA's builds."""
    Path("site.conf").write_text("btl = self\npml = ucx\nosc = ucx\n")
    site = {"OMPI_MCA_mca_base_param_files": str(Path("site.conf").absolute())}
    site |= {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any", "UCX_TLS": "self,sm"}
    assert train("--steps 1", np=3, env=site).summary["status"] == "finished"


def test_a_launcher_that_proc_hides_is_not_taken_for_dead(mock):
    hidden = ["env", *(f"{name}={value}" for name, value in mock(hidden=1).items())]
    assert train("--steps 100k", np=3, before=hidden).summary["status"] == "finished"


def test_the_shell_of_an_interactive_step_is_no_launcher():
    shell = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}
    assert train("--steps 1", env=shell).json("placement.json")["launcher"] == "none"


def test_ranks_that_are_told_no_size_still_make_one_job():
    only_pmix = ["env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_LOCAL_SIZE"]
    for np in (3, 1):
        Process("train --steps 1 --actors 2", np=np, before=only_pmix).ends()
    assert [len(Folder(path).summary["actors"]) for path in Path("runs").iterdir()] == [2, 2]


@pytest.mark.parametrize("name", ["PMIX_RANK", "PMI_ID", "PALS_RANKID"])
def test_such_ranks_are_refused_once_where_they_cannot_meet(name):
    first, *others = [Process("train --steps 1", env={name: str(rank), "PMI_PORT": "x"}) for rank in range(3)]
    first.errs(2, "cannot meet", name)
    assert [other.ends().err for other in others] == ["", ""] and not Path("runs").exists()
    assert train("--steps 1", env={name: "0", "PALS_LOCAL_SIZE": "1"}).summary["status"] == "finished"


def test_a_warning_while_the_ranks_are_still_meeting_stops_the_run():
    wait = 'trap "" USR1 && until [ -e go ]; do sleep 0.1; done'
    late = ["sh", "-c", f'[ $OMPI_COMM_WORLD_RANK = 2 ] && {wait}; exec "$0" "$@"']
    process = Process("train --steps 1e9 --out run", np=3, before=late)

    def meeting():
        ranks = [rank for rank in psutil.Process(process.popen.pid).children() if rank.name() == "troupe"]
        return len(ranks) == 2 and all(rank.num_threads() > 1 for rank in ranks)

    until(meeting)
    process.popen.send_signal(signal.SIGUSR1)
    process.says("Forwarding signal")
    Path("go").touch()
    assert process.ends(128 + signal.SIGUSR1) and Folder().summary["status"] == "stopped"


def test_an_environments_children_survive_the_warning():
    process, run = Process("train --env tasks:Engine --envs 1 --steps 1e9 --out run"), Folder().advances()
    (child,) = [own for own in psutil.Process(process.popen.pid).children(recursive=True) if own.name() == "sleep"]
    child.send_signal(signal.SIGUSR1)
    run.advances().advances()
    assert child.status() != psutil.STATUS_ZOMBIE
    process.popen.send_signal(signal.SIGUSR1)
    process.ends(128 + signal.SIGUSR1)


def test_the_documented_certificate_is_accepted_whatever_the_systems_openssl_config():
    """OpenSSL 1.1.1 adds the extensions of that config beside ours, so the recipe must not read it."""
    Path("system.cnf").write_text("[req]\ndistinguished_name=dn\nx509_extensions=ca\n[dn]\n[ca]\nfrobnicate=yes\n")
    recipe = re.search(r"```sh\n([^`]*?openssl req.*?)\ntroupe", (ROOT / "docs/deploy.md").read_text(), re.S)[1]
    Path("recipe.sh").write_text(recipe.replace("DNS:gpu1", "DNS:localhost"))
    Process("-e recipe.sh", program="sh", env={"OPENSSL_CONF": "system.cnf"}).ends()
    shown = subprocess.run("openssl x509 -in cert.pem -noout -text".split(), capture_output=True, text=True).stdout
    assert shown.count("Basic Constraints") == 1 and "CA:FALSE" in shown
    learner = Process("learner --steps 1 --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem --out run")
    Process(f"actor --learner {Folder().address.replace('127.0.0.1', 'localhost')} --tls-ca cert.pem").ends()
    learner.ends()
