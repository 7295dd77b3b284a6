#!/bin/sh
# Builds into target/dist a .deb that uses the system's MPI, and a tarball that needs none.
set -eu
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
dist=$PWD/target/dist
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
umask 022
mkdir -p "$dist"

# Installs the program, built with the options after the prefix, and its docs and completions.
fill() {
    prefix=$1
    shift
    cargo install --quiet --locked --offline --path . --target-dir target --no-track --root "$prefix" "$@"
    strip "$prefix/bin/troupe"
    mkdir -p "$prefix/share/doc/troupe" "$prefix/share/bash-completion/completions"
    cp -r README.md LICENSE docs "$prefix/share/doc/troupe"
    "$prefix/bin/troupe" completions bash >"$prefix/share/bash-completion/completions/troupe"
}

name=troupe-$version-$(uname -m)-linux
fill "$stage/$name" --no-default-features
tar -C "$stage" --owner=0 --group=0 -czf "$dist/$name.tar.gz" "$name"

# Last, so that target/release/troupe is left as `make build` makes it.
fill "$stage/deb/usr"
cd "$stage"
mkdir debian deb/DEBIAN
touch debian/control
architecture=$(dpkg --print-architecture)
cat >deb/DEBIAN/control <<EOF
Package: troupe
Version: $version
Architecture: $architecture
Maintainer: The troupe authors
Section: science
Priority: optional
Depends: $(dpkg-shlibdeps -O deb/usr/bin/troupe | sed 's/^shlibs:Depends=//')
Recommends: openmpi-bin, python3-venv
Description: distributed reinforcement-learning trainer
 One learner on one GPU, and actors on CPUs, launched by MPI or as services.
EOF
dpkg-deb --root-owner-group --build deb "$dist/troupe_${version}_$architecture.deb"
ls "$dist"
