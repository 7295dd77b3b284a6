//! The log-probabilities of actions that were taken, the entropies, and the gradients of both.
//!
//! Rows are scored several at a time, one in each lane of a vector, since most have few columns.

use std::array::from_fn;

use wide::f32x8;

use crate::Distribution;
use crate::distribution::{HALF_LN_TAU, Part};

/// A logit this far below the largest has no chance, so that no gradient is a denormal number.
const NEGLIGIBLE: f32 = -60.0;

pub struct Scorer<'a> {
    distribution: &'a Distribution,
    actions: &'a [f32],
    masks: &'a [u8],
    mask_width: usize,
    /// For the rows last scored, one for each output but the value.
    pub of_log_prob: Vec<f32x8>,
    pub of_entropy: Vec<f32x8>,
}

impl<'a> Scorer<'a> {
    /// The most rows in one call.
    pub const ROWS: usize = 8;

    /// `actions` and `masks` have a row for each step of a batch.
    pub fn new(distribution: &'a Distribution, actions: &'a [f32], masks: &'a [u8]) -> Self {
        let (zeros, steps) = (vec![f32x8::ZERO; distribution.width], actions.len() / distribution.parts.len());
        let mask_width = masks.len() / steps;
        Self { distribution, actions, masks, mask_width, of_log_prob: zeros.clone(), of_entropy: zeros }
    }

    /// The log-probability and the entropy of each of `steps`, which has a row in `outputs`. Spare lanes repeat the last.
    #[inline(always)]
    pub fn score(&mut self, outputs: &[f32], steps: &[u32]) -> (f32x8, f32x8) {
        let (parts, width) = (&self.distribution.parts, self.distribution.width + 1);
        let lanes: [usize; 8] = from_fn(|lane| lane.min(steps.len() - 1));
        let output = |column: usize| f32x8::from_array(from_fn(|lane| outputs[lanes[lane] * width + column]));
        let steps: [usize; 8] = from_fn(|lane| steps[lanes[lane]] as usize);
        let (mut log_prob, mut entropy) = (f32x8::ZERO, f32x8::ZERO);
        for (i, part) in parts.iter().enumerate() {
            let action = f32x8::from_array(from_fn(|lane| self.actions[steps[lane] * parts.len() + i]));
            match *part {
                Part::Choice { logits, n, mask } => {
                    // Until the last loop, they hold each choice's weight and its logit.
                    let (of_log_prob, of_entropy) =
                        (&mut self.of_log_prob[logits..][..n], &mut self.of_entropy[logits..][..n]);
                    let (mut largest, mut total, mut weighted) = (f32x8::splat(f32::MIN), f32x8::ZERO, f32x8::ZERO);
                    for (choice, logit) in of_entropy.iter_mut().enumerate() {
                        *logit = output(logits + choice);
                        if self.mask_width > 0 {
                            let legal =
                                from_fn(|lane| self.masks[steps[lane] * self.mask_width + mask + choice].into());
                            *logit =
                                f32x8::from_array(legal).simd_gt(f32x8::ZERO).select(*logit, f32x8::splat(f32::MIN));
                        }
                        largest = largest.fast_max(*logit);
                    }
                    for (weight, logit) in of_log_prob.iter_mut().zip(&mut *of_entropy) {
                        *logit -= largest;
                        let floor = f32x8::splat(NEGLIGIBLE);
                        *weight = logit.simd_gt(floor) & logit.fast_max(floor).exp();
                        (total, weighted) = (total + *weight, weighted + *weight * *logit);
                    }
                    let (log_total, share) = (total.ln(), f32x8::ONE / total);
                    for (choice, (of_log_prob, of_entropy)) in of_log_prob.iter_mut().zip(of_entropy).enumerate() {
                        let (probability, logit) = (*of_log_prob * share, *of_entropy);
                        let taken = action.simd_eq(f32x8::splat(choice as f32));
                        *of_log_prob = (taken & f32x8::ONE) - probability;
                        *of_entropy = probability * (weighted * share - logit);
                        log_prob += taken & (logit - log_total);
                    }
                    entropy += log_total - weighted * share;
                }
                Part::Real { mean, log_std: at } => {
                    let log_std = output(at);
                    let precision = (-log_std).exp();
                    let noise = (action - output(mean)) * precision;
                    (self.of_log_prob[mean], self.of_log_prob[at]) = (noise * precision, noise * noise - 1.0);
                    self.of_entropy[at] = f32x8::ONE;
                    log_prob -= 0.5 * noise * noise + log_std + HALF_LN_TAU;
                    entropy += log_std + (HALF_LN_TAU + 0.5);
                }
            }
        }
        (log_prob, entropy)
    }
}
