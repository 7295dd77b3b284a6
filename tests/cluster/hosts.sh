#!/bin/bash
# Trains under Open MPI across two network namespaces, as two hosts. It needs root.
# shellcheck source=tests/cluster/lib.sh
source "$(dirname "$0")/lib.sh"
need_root
begin
if [[ ${1:-} != isolated ]]; then
    need_debian iproute2 jq openmpi-bin openssl procps
    isolate
    exit
fi

settle
west=10.77.0.2 east=10.77.0.3
for host in $west $east; do
    ip netns add "$host"
    ip link add "port${host##*.}" master switch up type veth peer name eth0 netns "$host"
    ip -n "$host" address add "$host/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
done
# In place of ssh, which also starts from an empty environment.
cat >agent <<END
#!/bin/sh
host=\$1 name=host\${1##*.}
shift
mkdir -p "$work/\$name"
exec ip netns exec "\$host" unshare --uts env -i PATH="\$PATH" HOME="\$HOME" TMPDIR="$work/\$name" sh -c "hostname \$name; \$*"
END
chmod +x agent
launch=(mpiexec.openmpi --mca plm_rsh_agent "$work/agent" --mca plm_rsh_no_tree_spawn 1 --bind-to none
    --mca mpi_yield_when_idle 1 --host "$west:2,$east:2" -np 4 "$TROUPE")

run spread 300 "${launch[@]}" "${cartpole[@]}" --out spread
solved_by_three spread
holds spread/placement.json '[.ranks[].host] == ["host2", "host2", "host3", "host3"]'
run local 300 "$TROUPE" "${cartpole[@]}" --out local
same_weights spread local
ok "solved across two hosts, with three actors and the weights of a local run"

# A run that lasts until it is told to stop, to be looked at from the other host.
timeout -k 10 300 "${launch[@]}" train --device cpu --steps 1e12 --out open >open.log 2>&1 </dev/null &
job=$!
await 120 "the first update" test -s open/metrics.jsonl
address=$(jq -r .address open/placement.json)
[[ $address == "$west":* ]] || fail "the learner's address is $address"
run tls 30 ip netns exec $east openssl s_client -connect "$address" -alpn h2
grep -q '^New, TLSv1\.3' tls.log || fail "the learner does not speak TLS 1.3"
grep -q '^ALPN protocol: h2' tls.log || fail "the learner does not offer HTTP/2"
code=0
timeout 60 ip netns exec $east "$TROUPE" status --learner "$address" >plain.log 2>&1 || code=$?
((code == 1 || code == 2)) || fail "exit $code from a client with no TLS and no token"
ok "the learner listens on $address, speaks TLS, and does not answer in the clear"

kill -USR1 "$(pgrep -P $job)"
wait $job || (($? == 138)) || fail "mpiexec did not end with SIGUSR1's status"
holds open/summary.json '.status == "stopped"'
ok "SIGUSR1 to mpiexec stops the run"

for host in $west $east; do
    ip -n "$host" -4 address flush dev eth0
    ip -n "$host" address add "fd77::${host##*.}/64" dev eth0 nodad
done
export TROUPE_TOKEN=only-for-this-test
ip netns exec $east timeout 120 "$TROUPE" actor --learner '[fd77::2]:50051' >actor.log 2>&1 &
run six 120 ip netns exec $west "$TROUPE" learner "${cartpole[@]:1}" --listen '[::]:50051' --out six
same_weights six local
ok "services train between hosts that have only IPv6"
