//! Any action space as a flat list of components, each a choice or a real number.

use anyhow::{Result, ensure};

use crate::seed::Rng;
use crate::space::{Space, Spaces};

/// A lower bound below minus this, or an upper one above it, stands for "unbounded", as `i32::MAX` does.
const WIDEST_SCALED_BOUND: f64 = 1e8;

/// One number of an action.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Component {
    /// An index in `0..n`, to which the environment adds `start`. A `MultiBinary` bit has `n` 2.
    Choice { n: usize, start: i64 },
    /// The environment gets `centre + scale * sample`, clipped. So the policy works near ±1,
    /// whatever the units of a `Box`.
    Real { centre: f32, scale: f32, low: f32, high: f32 },
}

impl Component {
    fn real(low: Option<f64>, high: Option<f64>) -> Self {
        let near = (low.filter(|low| *low >= -WIDEST_SCALED_BOUND), high.filter(|high| *high <= WIDEST_SCALED_BOUND));
        let (centre, scale) = match near {
            (Some(low), Some(high)) => ((low + high) / 2.0, (high - low) / 2.0),
            (Some(bound), None) | (None, Some(bound)) => (bound, 1.0),
            (None, None) => (0.0, 1.0),
        };
        let (low, high) = (low.map_or(f32::MIN, |x| x as f32), high.map_or(f32::MAX, |x| x as f32));
        Self::Real { centre: centre as f32, scale: scale as f32, low, high }
    }
}

/// The components of an action, in the order of its space's leaves.
#[derive(Clone, Debug)]
pub struct ActionLayout {
    pub components: Vec<Component>,
    /// Bytes in a mask: one for each value of each choice, or none where there are no masks.
    pub mask_width: usize,
}

impl ActionLayout {
    pub fn new(spaces: &Spaces) -> Self {
        let mut components = Vec::new();
        for leaf in spaces.action.leaves() {
            match &leaf.space {
                Space::Box { low, high, .. } => components
                    .extend((0..leaf.elements()).map(|i| Component::real(low[i % low.len()], high[i % high.len()]))),
                Space::MultiBinary { .. } => {
                    components.extend((0..leaf.elements()).map(|_| Component::Choice { n: 2, start: 0 }));
                }
                _ => {
                    let (starts, counts) = leaf.choices();
                    components.extend(starts.iter().zip(counts).map(|(&start, &n)| Component::Choice { n, start }));
                }
            }
        }
        let mut layout = Self { components, mask_width: 0 };
        if spaces.masked {
            layout.mask_width = layout.choices().sum();
        }
        layout
    }

    /// Numbers in one action.
    pub fn width(&self) -> usize {
        self.components.len()
    }

    /// The number of values of each choice.
    pub fn choices(&self) -> impl Iterator<Item = usize> + '_ {
        self.components.iter().filter_map(|component| match component {
            Component::Choice { n, .. } => Some(*n),
            Component::Real { .. } => None,
        })
    }

    /// Whether some real has a finite bound that is too wide to scale it by.
    pub fn has_placeholders(&self) -> bool {
        let is_placeholder = |bound: f32| f64::from(bound) > WIDEST_SCALED_BOUND && bound < f32::MAX;
        self.components.iter().any(
            |part| matches!(*part, Component::Real { low, high, .. } if is_placeholder(-low) || is_placeholder(high)),
        )
    }

    pub fn reals(&self) -> usize {
        self.width() - self.choices().count()
    }

    /// Numbers in a policy's head: a logit for each value of each choice, and a mean for each real.
    pub fn head_width(&self) -> usize {
        self.choices().sum::<usize>() + self.reals()
    }

    /// A sample with each choice uniform over its legal values, and each real standard normal.
    pub fn random(&self, mut mask: &[u8], rng: &mut Rng, sample: &mut [f32]) {
        for (component, sample) in self.components.iter().zip(sample) {
            *sample = match *component {
                Component::Real { .. } => rng.normal(),
                Component::Choice { n, .. } => {
                    let own = mask.split_off(..n).unwrap_or_default();
                    let mut legal = (0..n).filter(|&value| own.get(value) != Some(&0));
                    legal.nth(rng.below(legal.clone().count())).unwrap_or(0) as f32
                }
            };
        }
    }

    /// As [`ActionLayout::random`], with each real uniform between its bounds.
    pub fn uniform(&self, mask: &[u8], rng: &mut Rng, sample: &mut [f32]) {
        self.random(mask, rng, sample);
        for (_, sample) in self.components.iter().zip(sample).filter(|(own, _)| matches!(own, Component::Real { .. })) {
            *sample = rng.between(-1.0, 1.0) as f32;
        }
    }

    /// Whether every component is a real that samples from −1 to 1 span.
    pub fn are_bounded_reals(&self) -> bool {
        let is_near = |bound: f32| f64::from(bound) <= WIDEST_SCALED_BOUND;
        self.components
            .iter()
            .all(|own| matches!(*own, Component::Real { low, high, .. } if is_near(-low) && is_near(high)))
    }

    /// Turns the policy's sample into what the environment is given: reals scaled and clipped.
    #[inline]
    pub fn fit(&self, sample: &[f32], action: &mut [f32]) {
        for ((component, &sample), out) in self.components.iter().zip(sample).zip(action) {
            *out = match *component {
                Component::Choice { .. } => sample,
                Component::Real { centre, scale, low, high } => (centre + scale * sample).max(low).min(high),
            };
        }
    }

    /// The sample that [`ActionLayout::fit`] turns into this action.
    pub fn unfit(&self, action: &mut [f32]) {
        for (component, number) in self.components.iter().zip(action) {
            if let Component::Real { centre, scale, .. } = *component {
                *number = if scale == 0.0 { 0.0 } else { (*number - centre) / scale };
            }
        }
    }

    /// An error if `mask` leaves some choice with no legal value.
    #[inline]
    pub fn check_mask(&self, mut mask: &[u8]) -> Result<()> {
        if self.mask_width > 0 {
            for (position, n) in self.choices().enumerate() {
                let (own, rest) = mask.split_at(n);
                ensure!(
                    own.iter().any(|&legal| legal != 0),
                    "the action mask has no legal action for choice {position}"
                );
                mask = rest;
            }
        }
        Ok(())
    }

    /// Whether the policy could have drawn `sample` under `mask`.
    #[inline]
    pub fn allows(&self, sample: &[f32], mask: &[u8]) -> bool {
        let mut offset = 0;
        self.components.iter().zip(sample).all(|(component, &value)| match *component {
            Component::Real { .. } => value.is_finite(),
            Component::Choice { n, .. } => {
                let whole = value as i32;
                let index = whole as usize;
                offset += n;
                whole as f32 == value && index < n && (mask.is_empty() || mask[offset - n + index] != 0)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mixed() -> ActionLayout {
        let reals = Space::vector(&[0.0, 5.0, f32::NEG_INFINITY], &[1000.0, f32::INFINITY, f32::INFINITY]);
        let action = Space::Tuple { items: vec![Space::discrete(3), reals, Space::MultiBinary { shape: vec![1] }] };
        ActionLayout::new(&Spaces::new(Space::discrete(1), action).with_masks())
    }

    #[test]
    fn samples_near_one_span_a_bounded_box_and_stay_inside_it() {
        let mut action = [0.0; 5];
        mixed().fit(&[2.0, 0.5, -1.0, -7.0, 1.0], &mut action);
        assert_eq!(action, [2.0, 750.0, 5.0, -7.0, 1.0]);
        mixed().fit(&[0.0, 3.0, 2.0, 0.0, 0.0], &mut action);
        assert_eq!(action, [0.0, 1000.0, 7.0, 0.0, 0.0]);
    }

    #[test]
    fn only_a_vast_bound_counts_as_none_and_that_is_known() {
        let layout =
            |low: f32, high: f32| ActionLayout::new(&Spaces::new(Space::discrete(1), Space::vector(&[low], &[high])));
        assert!(matches!(layout(2e6, 6e6).components[0], Component::Real { centre: 4e6, scale: 2e6, .. }));
        assert!(matches!(layout(3.0, 1e10).components[0], Component::Real { centre: 3.0, scale: 1.0, .. }));
        assert!(layout(3.0, 1e10).has_placeholders() && !layout(2e6, f32::INFINITY).has_placeholders());
    }

    #[test]
    fn masks_cover_every_choice() {
        let layout = mixed();
        assert_eq!(layout.mask_width, 5);
        assert!(layout.check_mask(&[0, 0, 1, 1, 0]).is_ok());
        assert!(layout.check_mask(&[1, 1, 1, 0, 0]).unwrap_err().to_string().contains("choice 1"));
        assert!(layout.allows(&[2.0, 0.0, 0.0, 0.0, 0.0], &[0, 0, 1, 1, 0]));
        assert!(!layout.allows(&[2.0, 0.0, 0.0, 0.0, 1.0], &[0, 0, 1, 1, 0]));
        assert!(!layout.allows(&[-1.0, 0.0, 0.0, 0.0, 0.0], &[]));
    }
}
