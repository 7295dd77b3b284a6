"""One config and seed give the same weights, however the run is launched."""

import pytest

from harness import Folder, Process, train


def weights(arguments, out, **options):
    summary = train(arguments, out=out, **options).summary
    assert summary["restarts"] == 0
    return summary["weights_sha256"]


def test_ranks_threads_and_services_change_no_bit_and_a_seed_does():
    common = "--steps 20k --envs 37 --lag 0"
    found = {weights(common, f"np{np}", np=np) for np in (2, 4, 7, None)}
    found |= {weights(f"{common} --set train.threads={threads}", f"threads{threads}") for threads in (1, 3)}
    learner = Process(f"learner {common} --listen 127.0.0.1:0 --actors 2 --out services")
    for process in [Process(f"actor --learner {Folder('services').address}") for _ in range(2)] + [learner]:
        process.ends()
    assert found == {Folder("services").summary["weights_sha256"]}
    assert weights(f"{common} --seed 1", "other") not in found


@pytest.mark.parametrize(
    "arguments",
    [
        "--env Pendulum-v1 --steps 10k --lag 1",
        "--steps 10k --algo impala --lag 2 --set network.memory=gru",
        "--env tasks:Sides --env-arg observation=nested --env-arg action=mixed --steps 2k --set rollout.length=16",
        "--env tasks:Masked --env-arg source=info --env-arg delay=2 --steps 2k --set rollout.length=16 --algo appo"
        " --set network.memory=lstm",
    ],
)
def test_so_it_is_with_lags_images_and_memory(arguments):
    assert weights(arguments, "two", np=2) == weights(f"{arguments} --set train.threads=3", "four", np=4)
