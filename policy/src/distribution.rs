//! The distribution over actions: a categorical for each choice and a Gaussian for each real number.
//!
//! A row of the network's outputs holds each component's logits or mean in turn, then each real's
//! log standard deviation, then the value. A mask is empty, or has a byte for each logit.

use troupe_common::actions::{ActionLayout, Component};
use troupe_common::seed::Rng;

pub(crate) const HALF_LN_TAU: f32 = 0.918_938_5;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Choice { logits: usize, n: usize, mask: usize },
    Real { mean: usize, log_std: usize },
}

#[derive(Clone, Debug)]
pub struct Distribution {
    pub(crate) parts: Vec<Part>,
    /// Logits and means.
    pub head_width: usize,
    /// Those and the log standard deviations: the column of the value.
    pub width: usize,
}

/// A categorical's legal logits, less the largest of them.
#[inline]
fn legal<'a>(logits: &'a [f32], mask: &'a [u8]) -> impl Iterator<Item = (usize, f32)> + Clone + 'a {
    let all = logits.iter().copied().enumerate().filter(move |&(i, _)| mask.get(i) != Some(&0));
    let largest =
        all.clone().fold(f32::NEG_INFINITY, |largest, (_, logit)| if logit > largest { logit } else { largest });
    all.map(move |(i, logit)| (i, logit - largest))
}

/// The largest logit's is known without the call.
#[inline]
fn exp(logit: f32) -> f32 {
    if logit == 0.0 { 1.0 } else { logit.exp() }
}

impl Distribution {
    pub fn new(actions: &ActionLayout) -> Self {
        let head_width = actions.choices().sum::<usize>() + actions.reals();
        let (mut column, mut mask, mut width) = (0, 0, head_width);
        let part = |component: &Component| match *component {
            Component::Choice { n, .. } => {
                (column, mask) = (column + n, mask + n);
                Part::Choice { logits: column - n, n, mask: mask - n }
            }
            Component::Real { .. } => {
                (column, width) = (column + 1, width + 1);
                Part::Real { mean: column - 1, log_std: width - 1 }
            }
        };
        Self { parts: actions.components.iter().map(part).collect(), head_width, width }
    }

    /// Draws an action and returns its log-probability. A real's is that of the sample before any clipping.
    #[inline]
    pub fn sample(&self, outputs: &[f32], masks: &[u8], rng: &mut Rng, action: &mut [f32]) -> f32 {
        let mut log_prob = 0.0;
        for (part, action) in self.parts.iter().zip(action) {
            match *part {
                Part::Choice { logits, n, mask } => {
                    // One pass: each value takes the place of the choice so far with its share of the total so far.
                    let (mut total, mut chosen) = (0.0, 0.0);
                    for (i, logit) in legal(&outputs[logits..][..n], masks.get(mask..).unwrap_or_default()) {
                        let (weight, first) = (exp(logit), total == 0.0);
                        total += weight;
                        if first || rng.unit() * total < weight {
                            (*action, chosen) = (i as f32, logit);
                        }
                    }
                    log_prob += chosen - total.ln();
                }
                Part::Real { mean, log_std } => {
                    let noise = rng.normal();
                    *action = outputs[mean] + noise * outputs[log_std].exp();
                    log_prob -= 0.5 * noise * noise + outputs[log_std] + HALF_LN_TAU;
                }
            }
        }
        log_prob
    }

    /// The likeliest action. Of equal logits, the first.
    pub fn greedy(&self, outputs: &[f32], masks: &[u8], action: &mut [f32]) {
        for (part, action) in self.parts.iter().zip(action) {
            *action = match *part {
                Part::Choice { logits, n, mask } => {
                    legal(&outputs[logits..][..n], masks.get(mask..).unwrap_or_default())
                        .reduce(|best, next| if next.1 > best.1 { next } else { best })
                        .map_or(0.0, |(i, _)| i as f32)
                }
                Part::Real { mean, .. } => outputs[mean],
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use troupe_common::space::{Space, Spaces};

    use super::*;
    use crate::Scorer;

    #[test]
    fn samples_follow_the_legal_probabilities_and_agree_with_their_score() {
        let action = Space::Tuple { items: vec![Space::vector(&[-1.0], &[1.0]), Space::discrete(4)] };
        let distribution = Distribution::new(&ActionLayout::new(&Spaces::new(Space::discrete(1), action).with_masks()));
        let (outputs, mask) = ([0.5, 2f32.ln(), 50.0, 5f32.ln(), 3f32.ln(), -1.0, 0.0], [1, 0, 1, 1]);
        let (mut rng, mut counts, mut squares, mut action) = (Rng(1), [0.0f32; 4], 0.0, [0.0; 2]);
        for _ in 0..50_000 {
            let drawn = distribution.sample(&outputs, &mask, &mut rng, &mut action);
            let (scored, _) = Scorer::new(&distribution, &action, &mask).score(&outputs, &[0]);
            assert!((drawn - scored.to_array()[0]).abs() < 1e-4);
            counts[action[1] as usize] += 1.0 / 50_000.0;
            squares += (action[0] - 0.5).powi(2) / 50_000.0;
        }
        assert!(
            counts[1] == 0.0 && counts.iter().zip([0.2, 0.0, 0.5, 0.3]).all(|(a, b)| (a - b).abs() < 0.01),
            "{counts:?}"
        );
        assert!((squares.ln() / 2.0 + 1.0).abs() < 0.02);
        distribution.greedy(&outputs, &mask, &mut action);
        assert_eq!(action, [0.5, 2.0]);
    }
}
