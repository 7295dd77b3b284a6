#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing: those to build and run, and any that are named.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
has cargo || { echo "error: there is no cargo on PATH. Install Rust 1.91 or later, as https://rustup.rs says." >&2; exit 1; }

missing=""
want() { missing="$missing $*"; }
is_installed() { dpkg-query -W -f '${Status}' "$1" 2>/dev/null | grep -q 'ok installed'; }
has cc && has c++ || want build-essential
has "${MPICC:-mpicc}" && "${MPICC:-mpicc}" -E -include mpi.h - </dev/null >/dev/null 2>&1 || want libopenmpi-dev
has mpiexec || want openmpi-bin
[ -n "${LIBCLANG_PATH:-}" ] || is_installed libclang-dev || want libclang-dev
for package in "$@"; do
    case $package in
    python3-venv) python3 -c 'import ensurepip' 2>/dev/null || want python3-venv ;;
    chromium) has chromium || has google-chrome || want chromium ;;
    ffmpeg | openssl) has "$package" || want "$package" ;;
    *) is_installed "$package" || want "$package" ;;
    esac
done
[ -n "$missing" ] || exit 0

install="apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y$missing"
echo "These packages are missing:$missing"
if ! has apt-get; then
    echo "error: install their like with this system's package manager, or see docs/deploy.md." >&2
    exit 1
elif [ "$(id -u)" = 0 ]; then
    sh -c "$install"
elif has sudo && sudo -n true 2>/dev/null; then
    sudo sh -c "$install"
else
    echo "error: installing them needs root. Run this, and then make again:" >&2
    echo "  sudo apt-get update && sudo apt-get install -y$missing" >&2
    exit 1
fi
