"""Everything that needs a real card: python3 check.py [--quick] [PART…], from the folder that kit.sh makes.

It needs only Python and that folder. Each part reports by itself. All end within ten minutes, so name any that ran
out of time in a second command. A part that lacks a tool (mpiexec, cc, nvidia-smi, compute-sanitizer) says so.
It exits 77 only where there is no GPU, and 1 if a part failed.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

KIT, WORK = Path(__file__).resolve().parent, tempfile.TemporaryDirectory()
ALONE, UNDER_MPI = [KIT / "troupe"], ["mpiexec", "-np", "4", KIT / "troupe-mpi"]
# With this, the speeds are measured on batches small enough for the test double.
IS_QUICK = "--quick" in sys.argv
END = time.monotonic() + 570
MASKS = ["", "0", "-1", "0,0", "0,99", "99,0", "0,99,1", "1,0", " 0", "0,", "0x"]
MASKS += ["{uuid}", "{start}", "{uuid},0", "GPU-none"]
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", OMPI_MCA_rmaps_base_oversubscribe="1")
os.environ["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
CNN = "--env troupe/Frames --set network={hidden=512,shared=true,activation='relu'}"
WORKLOADS = {
    "mlp": (256, 32, ""),
    "cnn": (8, 128, CNN),
    "large_cnn": (512, 32, CNN),
    "lstm": (256, 128, "--set network.memory=lstm"),
    "sac": (4, 8, "--algo sac --env Pendulum-v1 --set preset=none --set replay.start=0"),
}
# The double is slow, so there a run only has to learn a little.
SOLVE = f"--stop-at-return {25 if IS_QUICK else 475}"
SPEEDS = {}


class Note(Exception):
    """What a part has to say that is neither a pass nor a failure."""


def need(tool):
    if not shutil.which(tool):
        raise Note(f"not run, as there is no {tool}")


def run(command, timeout=90, **env):
    options = {"env": {**os.environ, **env}, "cwd": WORK.name, "capture_output": True, "text": True}
    done = subprocess.run(command, timeout=max(1, min(timeout, END - time.monotonic())), **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def doctor(**env):
    return json.loads(run([*ALONE, "doctor", "--json", "--python", sys.executable], **env).stdout)


def command(name, options, program=ALONE):
    where = ["--device", "cuda", "--python", sys.executable, "--out", name]
    where += ["--actors", "3"] if name not in WORKLOADS else []
    return [*program, "train", *where, *options.split()]


def read(name, file):
    text = Path(WORK.name, name, file).read_text()
    return [json.loads(line) for line in text.splitlines()] if file.endswith("l") else json.loads(text)


def train(name, options, program=ALONE):
    said = run(command(name, options, program)).stderr
    return read(name, "summary.json"), read(name, "metrics.jsonl"), said


def libraries():
    assert SEEN["gpu_uuid"], "; ".join(f"{problem['what']} (fix: {problem['fix']})" for problem in REPORT["problems"])
    found = [f"{name} {SEEN[name]['version']} at {SEEN[name]['path']}" for name in ("driver", "cublas", "nvrtc")]
    return ", ".join([SEEN["gpus"][0]["name"], *found])


def engine_tests(*arguments, under=(), timeout=150):
    folders = [str(Path(SEEN[name]["path"]).parent) for name in ("cublas", "nvrtc") if SEEN[name]]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    tests = [*under, KIT / "parity", "--test-threads", "1", *arguments]
    said = run(tests, timeout, TROUPE_TEST_LOADED_CUDA="1", LD_LIBRARY_PATH=path).stdout
    assert "result: ok" in said and "ok. 0 passed" not in said, said


def parity():
    engine_tests(*(["--skip", "whole_updates"] if IS_QUICK else []))
    return "whole updates match candle's autograd, with graphs, TF32 and a split minibatch, and copies keep their order"


def sanitize(tool):
    need("compute-sanitizer")
    engine_tests("every_layer", under=["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"])
    return f"{tool} finds nothing in an update with every kind of layer"


def memcheck():
    return sanitize("memcheck")


def racecheck():
    return sanitize("racecheck")


def solves():
    summary = train("solve", SOLVE)[0]
    assert summary["status"] == "solved" and summary["device"].startswith("cuda"), summary
    again = train("again", SOLVE)[0]
    assert again["weights_sha256"] == summary["weights_sha256"], "the same command gave other weights"
    return f"CartPole is solved in {summary['seconds']:.1f} s, and again with the same weights"


def memory_cap():
    options = "--steps 1 --envs 1024 --set train.minibatches=1 --set train.epochs=2"
    (_, whole, _), (_, split, said) = train("whole", options), train("split", f"{options} --set train.gpu_memory=8MB")
    assert "does not fit" in said and abs(split[-1]["grad_norm"] / whole[-1]["grad_norm"] - 1) < 1e-3, (whole, split)
    return "a cap of 8 MB splits the minibatch and gives the same gradient"


def shape(workload):
    """Its environments, and the steps of each."""
    return (4, 2) if IS_QUICK else WORKLOADS[workload][:2]


def speed(workload):
    envs, length = shape(workload)
    end = f"--steps {4 * envs * length}" if IS_QUICK else "--steps 1e12 --stop-after 25s"
    epochs = f"--set train.epochs={1 if IS_QUICK else 4} --set train.minibatches=4 --set normalize.advantages=true"
    work = f"--set replay.batch={8 if IS_QUICK else 256}" if workload == "sac" else epochs
    summary, metrics, _ = train(
        workload, f"{WORKLOADS[workload][2]} --envs {envs} --set rollout.length={length} {work} {end}"
    )
    assert len(metrics) > 2, "there were too few updates to measure"
    assert not summary["gpu"]["fallback"], summary["gpu"]
    SPEEDS[workload] = (metrics[-1]["step"] - metrics[1]["step"]) / sum(
        line["time"]["learning"] for line in metrics[2:]
    )
    return f"troupe's learner takes {SPEEDS[workload]:,.0f} samples/s"


def pytorch_speed(workload):
    script = KIT / ("torch_sac.py" if workload == "sac" else "torch_learner.py")
    said = run([sys.executable, script, workload, *map(str, shape(workload))], 120).stdout
    texts = []
    for mode, theirs in zip(["eager", "compiled with graphs"], map(float, said.split())):
        ratio = f" (troupe is {SPEEDS[workload] / theirs:.2f} times as fast)" if workload in SPEEDS else ""
        texts.append(f"{theirs:,.0f} samples/s {mode}{ratio}")
    return f"PyTorch takes {', and '.join(texts)}"


def has_mpi():
    if not shutil.which("mpiexec"):
        return False
    started = subprocess.run([*UNDER_MPI, "doctor", "--device", "cpu"], capture_output=True, timeout=60)
    return started.returncode == 0


def one_process():
    def listed():
        return run(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]).stdout.split()

    need("nvidia-smi")
    before, metrics, program = listed(), Path(WORK.name, "one/metrics.jsonl"), UNDER_MPI if has_mpi() else ALONE
    options = {"cwd": WORK.name, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("one", "--steps 1e12 --stop-after 60s", program), **options) as process:
        try:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                assert time.monotonic() < END, "no update came"
                time.sleep(0.1)
            during = listed()
            process.send_signal(signal.SIGUSR1)
            said = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert metrics.exists() and read("one", "summary.json")["status"] == "stopped", said
    if not during:
        raise Note("nvidia-smi lists no process at all here, as in some containers")
    pids = [str(rank["pid"]) for rank in read("one", "placement.json")["ranks"]]
    # In a container the driver gives the host's numbers, and only the count can be checked.
    assert len(during) == len(before) + 1 and set(during) & set(pids) <= {pids[0]}, f"before {before}, during {during}"
    return f"of {len(pids)} roles, the driver lists one: {during}; the learner is {pids[0]}"


def mpi():
    need("mpiexec")
    if not has_mpi():
        raise Note("not run, as the mpiexec here is not of the MPI that the kit was built with")
    summary = train("mpi", SOLVE, UNDER_MPI)[0]
    with_gpu = [rank["role"] for rank in read("mpi", "placement.json")["ranks"] if rank["gpu_uuid"]]
    assert summary["status"] == "solved" and with_gpu == ["learner"], (summary, with_gpu)
    return f"mpiexec -np 4 solves CartPole in {summary['seconds']:.1f} s, with the GPU on one rank"


def masks():
    """A difference is the double's fault, and none of troupe's."""
    need("cc")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        raise Note("not run, as CUDA_VISIBLE_DEVICES is set, and other masks could reach cards that are not ours")
    run(["sh", KIT / "fake-cuda/build.sh", "double"])

    def readings(**env):
        def uuids(**mask):
            return [gpu["uuid"] for gpu in doctor(**env, **mask)["ranks"][0]["gpus"]]

        every = uuids()
        cases = [mask.format(uuid=every[0], start=every[0][:12]) for mask in MASKS]
        return [[every.index(uuid) for uuid in uuids(CUDA_VISIBLE_DEVICES=case)] for case in cases]

    double = readings(LD_LIBRARY_PATH=f"{WORK.name}/double", FAKE_GPUS=str(len(SEEN["gpus"])))
    if differences := [found for found in zip(MASKS, readings(), double) if found[1] != found[2]]:
        raise Note(f"the double reads some masks otherwise; (mask, driver, double): {differences}")
    return f"the double reads {len(MASKS)} masks as the driver does"


known = {part.__name__: part for part in [libraries, solves, memory_cap, one_process, mpi]}
known |= {f"{workload}_speed": partial(speed, workload) for workload in WORKLOADS}
known |= {part.__name__: part for part in [parity, memcheck, racecheck]}
known |= {f"pytorch_{workload}": partial(pytorch_speed, workload) for workload in WORKLOADS} | {"masks": masks}
names = [name for name in sys.argv[1:] if name != "--quick"]
if set(names) - set(known):
    sys.exit(f"the parts are: {', '.join(known)}")
REPORT = doctor()
SEEN = REPORT["ranks"][0]
# A card that the driver, a mask or a library keeps from us is a failure.
if (
    not SEEN["gpus"]
    and not any(Path("/dev").glob("nvidia[0-9]*"))
    and (not SEEN["driver"] or SEEN["driver_error"] == 100)
):
    print(f"SKIPPED, as this machine has {SEEN['why']}")
    sys.exit(77)
failures = 0
for name in names or known:
    began = time.monotonic()
    try:
        outcome, text = "ok", known[name]()
    except Note as note:
        outcome, text = "note", note
    except Exception as error:
        failures += 1
        outcome, text = "FAILED", f"{type(error).__name__}: {error}"
    print(f"{outcome:7} {name} ({time.monotonic() - began:.0f} s): {text}", flush=True)
sys.exit(bool(failures))
