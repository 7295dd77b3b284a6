#!/bin/bash
# Builds the wheel for 64-bit Arm, and runs the kernels' tests and a CartPole run of it under QEMU.
# shellcheck source=tests/cluster/lib.sh
source "$(dirname "$0")/lib.sh"
TROUPE=/bin/true begin
need_root
need_debian jq qemu-user-static gcc-aarch64-linux-gnu libc6-dev-arm64-cross unzip
need_conda rust-arm rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94

target=aarch64-unknown-linux-gnu
export PATH=$cache/rust-arm/bin:$PATH CARGO_TARGET_DIR=$cache/arm QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
run wheel 3600 make -C "$root" wheel TARGET=$target
unzip -q "$root"/target/wheels/*aarch64.whl
program=$(echo "$work"/*.data/scripts/troupe)
chmod +x "$program"
newest=$(aarch64-linux-gnu-objdump -T "$program" | grep -o 'GLIBC_2\.[0-9]*' | sort -V | tail -n 1)
((${newest#GLIBC_2.} <= 28)) || fail "the program needs $newest"
ok "the wheel needs no glibc after 2.28"

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64-static
run kernels 3600 env -C "$root" cargo test --release --locked --target $target -p troupe-kernels --lib
ok "the kernels' tests pass"

# The program starts itself for each role, so the kernel must hand it to QEMU. From Linux 6.7, a user namespace has its
# own list of such formats.
cat >emulated.sh <<'END'
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
exec "$@"
END
run cartpole 1200 unshare --user --map-root-user --mount bash -e emulated.sh "$program" "${cartpole[@]}" --out cartpole
holds cartpole/summary.json '.status == "solved" and .instructions == "neon"'
ok "CartPole is solved with the NEON kernels"
