"""Everything that needs a real card. It runs from the folder that kit.sh makes.

It needs mpiexec, cc and nvidia-smi, and PyTorch to compare with. With no GPU it says so and exits 77.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

KIT, WORK = Path(__file__).resolve().parent, tempfile.TemporaryDirectory()
TROUPE = [str(KIT / "troupe")]
MPI = ["mpiexec", "-np", "4"]
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", OMPI_MCA_rmaps_base_oversubscribe="1")
os.environ["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"


def run(command, timeout=60, **env):
    done = subprocess.run(
        command, env={**os.environ, **env}, cwd=WORK.name, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def sight(**env):
    return json.loads(run([*TROUPE, "doctor", "--json", "--python", sys.executable], **env).stdout)["ranks"][0]


def command(name, options):
    return [*MPI, *TROUPE, "train", "--device", "cuda", "--python", sys.executable, "--out", name, *options.split()]


def train(name, options):
    said = run(command(name, options)).stderr
    metrics = [json.loads(line) for line in Path(WORK.name, name, "metrics.jsonl").read_text().splitlines()]
    return json.loads(Path(WORK.name, name, "summary.json").read_text()), metrics, said


def parity():
    folders = [str(Path(SIGHT[name]["path"]).parent) for name in ("cublas", "nvrtc")]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    said = run(
        [KIT / "parity", "cuda", "--test-threads", "1"], 120, TROUPE_TEST_LOADED_CUDA="1", LD_LIBRARY_PATH=path
    ).stdout
    assert "ok. 2 passed" in said, said
    return "96 random networks match the CPU, and a split minibatch matches a whole one"


def masks():
    """The double must read each mask as the driver does."""
    run([KIT / "fake-cuda/build.sh", "double"])
    double = {"LD_LIBRARY_PATH": f"{WORK.name}/double", "FAKE_GPUS": str(len(SIGHT["gpus"]))}
    assert "CUDA_VISIBLE_DEVICES" not in os.environ, (
        "run this with CUDA_VISIBLE_DEVICES unset, so that it can set its own"
    )
    cases = [
        "",
        "0",
        "-1",
        "0,0",
        "0,99",
        "99,0",
        "0,99,1",
        "1,0",
        " 0",
        "0,",
        "0x",
        "{uuid}",
        "{start}",
        "{uuid},0",
        "GPU-none",
    ]

    def readings(**env):
        uuids = [gpu["uuid"] for gpu in sight(**env)["gpus"]]
        seen = [sight(**env, CUDA_VISIBLE_DEVICES=case.format(uuid=uuids[0], start=uuids[0][:12])) for case in cases]
        return [[uuids.index(gpu["uuid"]) for gpu in rank["gpus"]] for rank in seen]

    differences = [found for found in zip(cases, readings(), readings(**double)) if found[1] != found[2]]
    assert not differences, f"(mask, driver, double): {differences}"
    return f"the double reads {len(cases)} masks as the driver does"


def one_process():
    def listed():
        return run(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]).stdout.split()

    before, metrics = listed(), Path(WORK.name, "one/metrics.jsonl")
    with subprocess.Popen(
        command("one", "--steps 1e12 --stop-after 20s"), cwd=WORK.name, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        during = listed()
    assert process.returncode == 0 and len(during) == len(before) + 1, f"before {before}, during {during}"
    pids = [str(rank["pid"]) for rank in json.loads(Path(WORK.name, "one/placement.json").read_text())["ranks"]]
    # In a container the driver gives the host's numbers, and only the count can be checked.
    assert set(during) & set(pids) <= {pids[0]}
    return f"the driver lists one more process under mpiexec -np 4: {during}; the learner is {pids[0]}"


def solves():
    summary = train("solve", "--stop-at-return 475")[0]
    assert summary["status"] == "solved" and summary["device"].startswith("cuda"), summary
    assert train("again", "--stop-at-return 475")[0]["weights_sha256"] == summary["weights_sha256"], (
        "it does not repeat"
    )
    return f"CartPole is solved in {summary['seconds']:.1f} s, and again with the same weights"


def memory_cap():
    options = "--steps 1 --envs 1024 --set train.minibatches=1 --set train.epochs=2"
    (_, whole, _), (_, split, said) = train("whole", options), train("split", f"{options} --set train.gpu_memory=8MB")
    assert "does not fit" in said and abs(split[-1]["grad_norm"] / whole[-1]["grad_norm"] - 1) < 1e-3, (whole, split)
    return "a cap of 8 MB splits the minibatch and gives the same gradient"


def speed():
    lines, shape = [], "--set train.epochs=4 --set train.minibatches=4 --steps 1e12 --stop-after 15s"
    cnn = (
        "--env troupe/Frames --envs 8 --set network.hidden=512 --set network.shared=true --set network.activation=relu"
    )
    for name, rows, options in [("mlp", 8192, "--envs 256 --set rollout.length=32"), ("cnn", 1024, cnn)]:
        metrics = train(name, f"{options} {shape}")[1]
        assert len(metrics) > 2, f"too few updates of the {name} to measure"
        ours = (metrics[-1]["step"] - metrics[1]["step"]) / sum(line["time"]["learning"] for line in metrics[2:])
        theirs = float(run([sys.executable, KIT / "torch_learner.py", name, str(rows), "4", "4"]).stdout)
        lines.append(f"{name}: {ours:,.0f} samples/s, PyTorch {theirs:,.0f}, ratio {ours / theirs:.2f}")
    return "; ".join(lines)


SIGHT = sight()
if not SIGHT["gpu_uuid"]:
    print(f"SKIPPED, as this machine has {SIGHT['why']}")
    sys.exit(77)
print(f"{SIGHT['gpus'][0]['name']}, driver {SIGHT['driver']}, cuBLAS {SIGHT['cublas']}, NVRTC {SIGHT['nvrtc']}")
failures = 0
for check in [parity, masks, one_process, solves, memory_cap, speed]:
    began = time.monotonic()
    try:
        print(f"ok      {check.__name__}: {check()} ({time.monotonic() - began:.0f} s)", flush=True)
    except Exception:
        failures += 1
        print(f"FAILED  {check.__name__}:\n{traceback.format_exc()}", flush=True)
sys.exit(bool(failures))
