#!/bin/bash
# Installs the peers into bench/.venv, byte-compiled so that they start as fast as they can.
set -euo pipefail
cd "$(dirname "$0")"
python3 -m venv .venv
python=$PWD/.venv/bin/python
install=("$python" -m uv pip install --quiet --system-certs --compile-bytecode --python "$python")
"$python" -m pip install --quiet --disable-pip-version-check uv
"${install[@]}" -r requirements.txt --overrides overrides.txt

# PufferLib's own build downloads game libraries and compiles every game. Only its CartPole is needed.
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
curl -fsSL https://files.pythonhosted.org/packages/7c/e1/5292f9b69c6263707b40ba04a87e6b9bcc177281d31092f77afd90c412f1/pufferlib-3.0.0.tar.gz |
    tar -xz -C "$source" --strip-components 1
mkdir "$source"/{raylib-5.5_webassembly,box2d-web,box2d-linux-amd64}
find "$source/pufferlib/ocean" -name binding.c -not -path '*/cartpole/*' -delete
"${install[@]}" --no-deps --no-build-isolation "$source"
