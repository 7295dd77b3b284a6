#!/bin/sh
# Gathers into DIR all that the GPU check runs, so that it needs no Rust, MPI or network: python3 DIR/check.py
set -eu
kit=${1:?usage: kit.sh DIR}
rm -rf "$kit"
mkdir -p "$kit/packages"
# As the wheel is built, so that one program runs with any MPI or none.
cargo build --release --locked --no-default-features --features mpi-runtime
strip -o "$kit/troupe" target/release/troupe
# Last, so that target/release/troupe is left as `make build` makes it.
cargo build --release --locked
parity=$(cargo test --release --locked --workspace --test cuda --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))$/\1/p')
strip -o "$kit/parity" "${parity:?the parity tests do not build}"
cp -r tests/gpu/*.py tests/fake-cuda "$kit"
# An encoder needs Gymnasium. NumPy comes with the machine's PyTorch.
tar -c -C .venv/lib/python*/site-packages --exclude __pycache__ gymnasium cloudpickle farama_notifications typing_extensions.py |
    tar -x -C "$kit/packages"
du -sh "$kit"
