"""Trains Pong with the preset for CPUs until the last 100 games average 15, for at most an hour."""

import json
import sys

from measure import OUT, troupe

options = ["--env", "ALE/Pong-v5", "--set", "preset=atari-small", "--stop-at-return", "15", "--stop-after", "1h"]
run = troupe([*options, "--device", "cpu", "--python", sys.executable], deadline=3700)
OUT.mkdir(exist_ok=True)
(OUT / "pong.json").write_text(json.dumps(run.metrics))
print(f"a mean of {run.summary['return_mean']:.2f} after {run.summary['steps']:,} steps, in {run.seconds / 60:.1f} min")
sys.exit(run.summary["status"] != "solved")
