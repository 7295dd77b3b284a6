# shellcheck shell=bash
# What the cluster tests share. Tools and builds are kept in target/cluster; all else is removed at the end.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=$root/target/cluster
TROUPE=$(realpath -m "${TROUPE:-$root/target/release/troupe}")
export TROUPE OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PYTHONDONTWRITEBYTECODE=1
unset CUDA_VISIBLE_DEVICES TROUPE_TOKEN
# Every test that trains this compares its weights with a local run's.
# shellcheck disable=SC2034
cartpole=(train --device cpu --stop-at-return 475)

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

ok() { echo "ok: $*"; }

# Makes $work and goes there. A failure shows the logs in it.
begin() {
    [[ -x $TROUPE ]] || fail "there is no $TROUPE: build it, or set TROUPE"
    mkdir -p "$cache"
    work=$(mktemp -d)
    trap finish EXIT
    trap 'exit 130' INT TERM
    cd "$work"
}

finish() {
    local code=$?
    set +e
    [[ -z ${inner:-} ]] || kill -KILL "$inner"
    ((code == 0)) || tail -v -n 25 "$work"/*.log >&2 2>/dev/null
    [[ $(type -t clean_up) == function ]] && clean_up >/dev/null 2>&1
    rm -rf "$work"
    exit "$code"
}

need_root() { ((EUID == 0)) || fail "this test makes namespaces, so it needs root"; }

need_debian() {
    local name missing=()
    for name; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    timeout 300 apt-get update -qq
    DEBIAN_FRONTEND=noninteractive timeout 900 apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# need_conda NAME PACKAGE...: installs from conda-forge into $cache/NAME.
need_conda() {
    local prefix=$cache/$1 conda
    shift
    [[ $(cat "$prefix/.packages" 2>/dev/null) != "$*" ]] || return 0
    conda=$(type -P micromamba mamba conda | head -n 1 || true)
    [[ $conda ]] || fail "installing $* needs micromamba, mamba or conda"
    rm -rf "$prefix"
    timeout 900 "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge "$@"
    echo "$*" >"$prefix/.packages"
}

# Runs this script again with the argument `isolated`, in namespaces of its own. There it reaches no network, and
# its daemons, mounts and interfaces end with it.
isolate() {
    TMPDIR=$work unshare --net --mount --uts --ipc --pid --mount-proc --kill-child \
        bash "$root/tests/cluster/${0##*/}" isolated &
    inner=$!
    local code=0
    wait $inner || code=$?
    inner=
    return $code
}

# The isolated side's own /run, and a bridge with the address $here.
settle() {
    here=10.77.0.1
    mount -t tmpfs -o mode=755 tmpfs /run
    ip link set lo up
    ip link add switch type bridge
    ip address add $here/24 dev switch
    ip link set switch up
}

# await SECONDS WHAT COMMAND...
await() {
    local deadline=$((SECONDS + $1)) what=$2
    shift 2
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "gave up waiting for $what"
        sleep 0.5
    done
}

# run NAME SECONDS COMMAND...: must succeed. Its output goes to NAME.log.
run() { timeout -k 10 "${@:2}" >"$1.log" 2>&1 </dev/null || fail "exit $? from ${*:3}"; }

# holds FILE JQ-TEST
holds() { jq -e "$2" "$1" >/dev/null || fail "$1 does not satisfy $2: $(cat "$1")"; }

solved_by_three() { holds "$1/summary.json" '.status == "solved" and ([.actors[] | select(.steps > 0)] | length) == 3'; }

same_weights() {
    local sum
    sum=$(jq -er .weights_sha256 "$1/summary.json")
    holds "$2/summary.json" ".weights_sha256 == \"$sum\""
}

# refused NAME FIX LAUNCHER... BINARY: `train` must be refused with one message, which has FIX, and make no folder.
refused() {
    local name=$1 fix=$2 code=0
    timeout -k 10 60 "${@:3}" train --out "$name" >"$name.log" 2>&1 </dev/null || code=$?
    ((code == 2)) || fail "exit $code, and not 2, from ${*:3}"
    [[ $(grep -c 'cannot meet' "$name.log") == 1 ]] || fail "not exactly one refusal from ${*:3}"
    grep -q -- "fix: .*$fix" "$name.log" || fail "no fix with '$fix' from ${*:3}"
    [[ ! -e $name ]] || fail "a refused run made its folder"
}
