#!/bin/sh
# Gathers into DIR all that the GPU check runs, so that it needs no Rust and no network: python3 DIR/check.py
set -eu
kit=${1:?usage: kit.sh DIR}
parity=$(cargo test --release --locked --workspace --test backends --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))$/\1/p')
rm -rf "$kit"
mkdir -p "$kit"
cp target/release/troupe tests/gpu/*.py "$kit"
cp "${parity:?the parity tests do not build}" "$kit/parity"
cp -r tests/fake-cuda "$kit"
strip "$kit/troupe" "$kit/parity"
du -sh "$kit"
