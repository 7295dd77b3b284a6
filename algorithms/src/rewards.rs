//! The discounted returns whose standard deviation rewards are divided by. Rewards are never centred.

use troupe_common::config::Train;
use troupe_policy::Moments;

use crate::Rollout;

/// Scaled rewards are clipped to this many standard deviations of the return.
pub(crate) const REWARD_CLIP: f64 = 10.0;
/// Its name in a checkpoint.
pub(crate) const RUNNING_RETURNS: &str = "running_returns";

/// Each environment's, over its episode so far.
pub(crate) struct RunningReturns(pub Vec<f32>);

impl RunningReturns {
    /// Goes through a batch, and gives the moments of the returns after each of its steps.
    pub fn follow(&mut self, batch: &[Rollout], train: &Train) -> Moments {
        let clip = train.reward_clip.map_or(f32::MAX, |clip| clip as f32);
        let gamma = train.gamma as f32;
        let mut all = Vec::with_capacity(batch.iter().map(|rollout| rollout.trajectory.rewards.len()).sum());
        for Rollout { envs, is_restarted, trajectory: t, .. } in batch {
            let running = &mut self.0[envs.clone()];
            if *is_restarted {
                running.fill(0.0);
            }
            let endings = t.terminated.chunks_exact(envs.len()).zip(t.truncated.chunks_exact(envs.len()));
            for (rewards, (terminated, truncated)) in t.rewards.chunks_exact(envs.len()).zip(endings) {
                for (sum, reward) in running.iter_mut().zip(rewards) {
                    *sum = (*sum * gamma + reward.clamp(-clip, clip)).clamp(f32::MIN, f32::MAX);
                }
                all.extend_from_slice(running);
                for (sum, (terminated, truncated)) in running.iter_mut().zip(terminated.iter().zip(truncated)) {
                    *sum = if terminated | truncated == 0 { *sum } else { 0.0 };
                }
            }
        }
        Moments::of(&all, 1)
    }
}
