#!/bin/bash
# Builds this checkout against conda-forge's MPICH, and compares it with $TROUPE, the same code built against Open MPI.
# shellcheck source=tests/cluster/lib.sh
source "$(dirname "$0")/lib.sh"
begin
need_debian jq libclang-dev openmpi-bin
need_conda mpich mpich

build=$cache/mpich-build
mpich=("$cache/mpich/bin/mpiexec" -np 4)
openmpi=(mpiexec.openmpi --oversubscribe -np 4)

cd "$root"
# Only mpi-sys and what depends on it differ from the usual build, so start from a copy of that.
if [[ ! -d $build && -d target/release && -f target/CACHEDIR.TAG ]]; then
    rm -rf "$build.new"
    mkdir "$build.new"
    cp -a target/release target/CACHEDIR.TAG "$build.new"
    cargo clean -q --release -p mpi-sys --target-dir "$build.new"
    mv "$build.new" "$build"
fi
MPICC=$cache/mpich/bin/mpicc MPICH_CC=cc run "$work/build" 3000 \
    cargo rustc --locked --release --bin troupe --target-dir "$build" -- -C link-arg="-Wl,-rpath,$cache/mpich/lib"
cd "$work"
other=$build/release/troupe

run mpich 300 "${mpich[@]}" "$other" "${cartpole[@]}" --out mpich
solved_by_three mpich
holds mpich/placement.json '.launcher == "mpich"'
ok "solved under MPICH, with three actors"

run openmpi 300 "${openmpi[@]}" "$TROUPE" "${cartpole[@]}" --out openmpi
solved_by_three openmpi
holds openmpi/placement.json '.launcher == "openmpi"'
same_weights mpich openmpi
ok "the same weights as under Open MPI"

refused openmpi-under-mpich 'mpiexec of Open MPI' "${mpich[@]}" "$TROUPE"
refused mpich-under-openmpi 'mpiexec of MPICH' "${openmpi[@]}" "$other"
ok "each build refuses the other's launcher, with one message"
