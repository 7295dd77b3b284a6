//! The discounted returns whose standard deviation rewards are divided by. Rewards are never centred.

use troupe_common::config::Train;
use troupe_policy::Moments;

use crate::Rollout;

/// Scaled rewards are clipped to this many standard deviations of the return.
pub(crate) const REWARD_CLIP: f64 = 10.0;
/// Its name in a checkpoint.
pub(crate) const RUNNING_RETURNS: &str = "running_returns";

/// Each slot's, over its episode so far.
pub(crate) struct RunningReturns(pub Vec<f32>);

impl RunningReturns {
    /// Goes through a batch, and gives the moments of the returns after each of its steps.
    pub fn follow(&mut self, batch: &[Rollout], train: &Train) -> Moments {
        let clip = train.reward_clip.map_or(f32::MAX, |clip| clip as f32);
        let gamma = train.gamma as f32;
        let mut all = Vec::with_capacity(batch.iter().map(|rollout| rollout.trajectory.rewards.len()).sum());
        for Rollout { slots, is_restarted, trajectory: t, .. } in batch {
            let running = &mut self.0[slots.clone()];
            if *is_restarted {
                running.fill(0.0);
            }
            for (step, rewards) in t.rewards.chunks_exact(slots.len()).enumerate() {
                for (slot, (sum, reward)) in running.iter_mut().zip(rewards).enumerate() {
                    if t.counts.get(slot).is_none_or(|&count| step < count as usize) {
                        let after = (*sum * gamma + reward.clamp(-clip, clip)).clamp(f32::MIN, f32::MAX);
                        all.push(after);
                        *sum = if t.ends(step * slots.len() + slot) { 0.0 } else { after };
                    }
                }
            }
        }
        Moments::of(&all, 1)
    }
}
