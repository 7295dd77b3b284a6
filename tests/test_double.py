"""The self-check catches faults that are planted in the kernels, and the double those that change no number."""

import ctypes
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, Process

SOURCE = "".join(file.read_text() for file in sorted(ROOT.glob("kernels/src/cuda/source/*.cu")))
PRINTED = ["rows_", "cut_", "unpatch_"]
START = "train --steps 1 --actors 1 --envs 1 --set rollout.length=2 --set train.epochs=1"

pytestmark = pytest.mark.usefixtures("double")


@pytest.mark.parametrize("kernel", re.findall(r"__global__ void (\w+)", SOURCE) + PRINTED)
def test_a_fault_in_any_one_kernel_fails_the_self_check(kernel):
    Process(START, env={"FAKE_GPU_BREAK": kernel}).errs(2, "fails its self-check", "--device cpu")


def test_the_self_check_runs_every_line_of_the_kernels_but_their_traps():
    # A run that ends at its environment has done nothing on the card but the self-check.
    Process("train --env tasks:Broken --env-arg how=old_reset --actors 1", env={"FAKE_GPU_COVERAGE": "lines"}).ends(
        None
    )
    noted = [line.split(" ", 1) for line in Path("lines").read_text().splitlines()]
    has, ran = ({line for how, line in noted if how == wanted and line in SOURCE} for wanted in ("has", "ran"))
    assert len(has) > 200 and has - ran == set()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("if (start > first) __syncthreads();=>", "overwrites what another thread read, with no barrier"),
        ("all[i][threadIdx.x] = own[i];\n    __syncthreads();=>all[i][threadIdx.x] = own[i];", "a thread reads"),
        ("__threadfence();=>", "another block"),
        ("__threadfence();\n    return last;=>return last;", "another block"),
        ("if (i >= parameters.len ||=>if (i > parameters.len ||", "in adam, an access is out of bounds"),
        ("sums[i] += partials[(share * N + i) * BLOCK];=>sums[i] = partials[(share * N + i) * BLOCK];", "is right"),
    ],
    ids=["barrier before", "barrier after", "fence before", "fence after", "bounds", "join_shares"],
)
def test_a_missing_barrier_or_fence_or_a_stray_access_is_caught(edit, cause):
    assert edit.partition("=>")[0] in SOURCE
    assert cause in Process(START, env={"FAKE_GPU_EDIT": edit}).errs(2, "fails its self-check").err


def launch(library, body, values):
    """Runs one warp of a kernel on an array `x`, and prints what that becomes. A failure spoils its whole process."""
    cuda, array = ctypes.CDLL(library), np.float32(json.loads(values))
    context, module, function, x = (ctypes.c_void_p() for _ in range(4))
    source = f'extern "C" __global__ void trial(float *x) {{ const unsigned lane = threadIdx.x;\n{body} }}'
    size = ctypes.c_size_t(array.nbytes)
    for call in [
        lambda: cuda.cuInit(0),
        lambda: cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        lambda: cuda.cuCtxSetCurrent(context),
        lambda: cuda.cuModuleLoadData(ctypes.byref(module), source.encode()),
        lambda: cuda.cuModuleGetFunction(ctypes.byref(function), module, b"trial"),
        lambda: cuda.cuMemAlloc_v2(ctypes.byref(x), size),
        lambda: cuda.cuMemcpyHtoDAsync_v2(x, array.ctypes, size, None),
        lambda: cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, None, ctypes.byref(ctypes.pointer(x)), None),
        lambda: cuda.cuMemcpyDtoHAsync_v2(array.ctypes, x, size, None),
    ]:
        if call():
            sys.exit(1)
    print(array.tolist())


@pytest.fixture
def warp(double_folder):
    def start(body, values=range(32)):
        call = f"launch({str(double_folder / 'libcuda.so.1')!r}, {body!r}, {json.dumps(list(values))!r})"
        Path("launch.py").write_text(f"from test_double import launch\n{call}")
        return Process("launch.py", program=sys.executable)

    return start


LANES = np.arange(32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("float v = x[lane]; for (int by = 16; by; by /= 2) v += __shfl_xor_sync(~0u, v, by); x[lane] = v;", 496),
        ("x[lane] = __shfl_down_sync(~0u, x[lane], 3, 8);", np.where(LANES % 8 < 5, LANES + 3, LANES)),
        (
            "x[lane] = __shfl_up_sync(~0u, x[lane], 1) + __shfl_sync(~0u, x[lane], 2, 4);",
            (LANES - 1).clip(0) + LANES // 4 * 4 + 2,
        ),
        ("if (lane < 8) x[lane] = __ballot_sync(0xff, x[lane] > 4);", np.where(LANES < 8, 0b11100000, LANES)),
        ("__shared__ float s[32]; s[lane] = x[lane]; __syncwarp(); x[lane] = s[31 - lane];", LANES[::-1]),
    ],
    ids=["butterfly", "down", "up and index", "ballot", "syncwarp"],
)
def test_a_warps_lanes_exchange_values(warp, body, expected):
    assert (np.array(json.loads(warp(body).ends().out)) == expected).all()


def test_lanes_are_not_in_step_without_syncwarp(warp):
    warp("volatile __shared__ float s[32]; s[lane] = x[lane]; x[lane] = s[31 - lane];").ends(1).says("no barrier")


def test_a_tensor_cores_product_is_numpys(warp):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape) for shape in [(16, 8), (8, 8)])
    body = """
        const unsigned row = lane / 4, k = lane % 4;
        const unsigned *a = (unsigned *)x + 8 * row + k, *b = (unsigned *)x + 128 + 8 * k + row;
        float d[4] = {};
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[32]));
        __syncwarp();
        for (int i = 0; i < 4; i++) x[(row + i / 2 * 8) * 8 + 2 * k + i % 2] = d[i];
    """
    found = json.loads(warp(body, np.vstack([a, b]).ravel().tolist()).ends().out)
    assert found[:128] == (a @ b).ravel().tolist()
