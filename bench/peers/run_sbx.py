"""SBX, which is Stable-Baselines3's algorithms on JAX."""

from sbx import SAC

from peers.peer import print_sac_rate

print_sac_rate(SAC)
