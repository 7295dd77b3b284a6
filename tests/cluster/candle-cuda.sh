#!/bin/bash
# Builds the example of a custom network with the feature `candle-cuda`, with conda-forge's toolkit. It needs no GPU.
# shellcheck source=tests/cluster/lib.sh
source "$(dirname "$0")/lib.sh"
TROUPE=/bin/true begin
need_conda cuda cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev \
    libcublas-dev libcurand-dev

toolkit=$(echo "$cache"/cuda/targets/*-linux)
export PATH=$cache/cuda/bin:$PATH CUDA_HOME=$toolkit CUDA_COMPUTE_CAP=90 LIBRARY_PATH=$toolkit/lib:$toolkit/lib/stubs
CARGO_PROFILE_DEV_DEBUG=0 cargo build --manifest-path "$root/Cargo.toml" --locked --target-dir "$cache/candle-cuda" --no-default-features \
    --features candle-cuda --example residual
objdump -p "$cache/candle-cuda/debug/examples/residual" | grep -q 'NEEDED.*libcublas' || fail "it does not link cuBLAS"
ok "candle-cuda builds"
