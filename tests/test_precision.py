"""bf16 on a CPU. Where this one lacks it, `auto` is f32, and the kernels' tests hold a model of it."""

from pathlib import Path

import pytest

from harness import TINY, Process, train

BEST = "bf16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "f32"
OLDER_CPU = {"TROUPE_INSTRUCTIONS": "avx2"}
SAC = "--algo sac --env Pendulum-v1 --set replay={start=64,ratio=0.1}"
OPTIONS = "--envs 8 --set rollout.length=32 --set train.lr_schedule=constant"


@pytest.mark.parametrize("more", ["", f"{SAC} --set train.precision={BEST}"])
def test_the_best_that_the_cpu_has_is_ppos_default_and_repeats_for_any_launch_and_after_a_resume(more):
    whole = train(f"{OPTIONS} {more} --steps 1024 --set train.threads=3", out="whole", np=3).summary
    train(f"{OPTIONS} {more} --steps 512 --actors 1 --set train.threads=1")
    resumed = train("--steps 1024")
    assert resumed.summary["weights_sha256"] == whole["weights_sha256"] and "goes on in" not in resumed.process.err
    exact = train(f"{OPTIONS} {more} --steps 1024 --set train.precision=f32", out="exact").summary
    assert (whole["precision"], exact["precision"]) == (BEST, "f32")
    assert (whole["weights_sha256"] == exact["weights_sha256"]) == (BEST == "f32")


@pytest.mark.parametrize("algo", ["dqn", "methods:SoftQ"])
def test_a_method_that_acts_on_values_stays_in_f32_by_default(algo):
    assert train(f"{TINY} --algo {algo}").summary["precision"] == "f32"


def test_a_run_goes_on_on_another_kind_of_cpu_and_says_what_changed():
    before = train(f"{OPTIONS} --steps 256").summary
    run = train("--steps 512", env={"TROUPE_INSTRUCTIONS": "portable"})
    said = f"learnt in {BEST} on a CPU with {before['instructions']}, and goes on in f32 on a CPU with portable"
    assert said in run.process.err and run.summary["status"] == "finished"


def test_bf16_is_refused_where_it_cannot_be_had():
    Process(f"train {TINY} --set train.precision=bf16", env=OLDER_CPU).errs(2, "AVX512-BF16", "train.precision = auto")
    Process(f"train {TINY} --set train.precision=bf16 --set train.backend=candle").errs(2, "only troupe's own kernels")
    Process(f"train {TINY}", env={"TROUPE_INSTRUCTIONS": "mmx"}).errs(2, "TROUPE_INSTRUCTIONS", "portable")
