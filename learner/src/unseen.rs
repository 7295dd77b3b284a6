//! Naming the parts of an observation that vary, but not in a way that the network can see.

use troupe_common::say;
use troupe_common::trajectory::Trajectory;
use troupe_policy::{Encoding, Policy};

/// Numbers that one look reads at most.
const MOST_NUMBERS: usize = 1 << 22;
/// An input that varies by less than this teaches nothing.
const FAINT: f64 = 1e-4;

const TOO_COARSE: &str = "varies by less than a float32 can resolve at its size, so the network sees a constant\n  \
    fix: subtract its offset in the environment";
const TOO_FAINT: &str = "varies by too little for the network to learn from\n  \
    fix: scale it up in the environment, or start a new run with normalize.observations = true";

/// A warning for each way in which some numbers of this batch are lost.
pub fn warnings<'a>(policy: &Policy, batch: impl Iterator<Item = &'a Trajectory> + Clone) -> Vec<String> {
    let layout = policy.network.inputs.without_frames();
    let scaling = policy.scaling();
    let (mut coarse, mut faint) = (Vec::new(), Vec::new());
    for (leaf, encoding) in &layout.parts {
        let Encoding::Numbers(at) = encoding else { continue };
        if at.is_empty() {
            continue;
        }
        let mut ranges = vec![(f64::MAX, f64::MIN); at.len()];
        let rows = batch.clone().flat_map(|t| {
            let steps = t.observations.chunks_exact(layout.row_bytes).take(t.rewards.len());
            steps.enumerate().filter(|(at, _)| t.has_step(*at)).map(|(_, row)| row)
        });
        for row in rows.take((MOST_NUMBERS / layout.features).max(8)) {
            leaf.dtype.read(&row[leaf.bytes.clone()], |i, x| ranges[i] = (ranges[i].0.min(x), ranges[i].1.max(x)));
        }
        for (i, (low, high)) in ranges.into_iter().enumerate() {
            let (range, size) = (high - low, low.abs().max(high.abs()));
            let name = || format!("{}[{i}]", leaf.name("observation"));
            // Less than this is a simulator's own rounding.
            if range <= (1e-13 * size).min(1e-3) {
                continue;
            }
            if range < size * f64::from(f32::EPSILON) / 2.0 {
                coarse.push(name());
            } else if range * scaling.scale.get(at.start + i).map_or(1.0, |&scale| f64::from(scale)) < FAINT {
                faint.push(name());
            }
        }
    }
    let lost = [(coarse, TOO_COARSE), (faint, TOO_FAINT)].into_iter().filter(|(names, _)| !names.is_empty());
    lost.map(|(names, why)| format!("{}{} {why}", if names.len() > 1 { "each of " } else { "" }, say::some_of(&names)))
        .collect()
}
