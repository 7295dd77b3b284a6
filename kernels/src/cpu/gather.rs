//! Copying listed rows into a block, and normalising them on the way.
#![allow(unsafe_code, reason = "vector loads and stores")]

use super::Cpu;
use super::simd::{Vector, Vectorised};
use crate::{Normaliser, View, ViewMut};

pub(super) struct Gather<'a> {
    pub from: View<'a, Cpu>,
    pub rows: View<'a, Cpu>,
    pub normaliser: Option<Normaliser<'a, Cpu>>,
    pub to: ViewMut<'a, Cpu>,
}

#[inline(always)]
fn load<V: Vector>(from: &[f32], at: usize, lanes: usize) -> V {
    // SAFETY: the slice has that many floats, and the caller's `lanes` is at most a vector's.
    unsafe { V::load(from[at..][..lanes].as_ptr(), lanes) }
}

impl Vectorised for Gather<'_> {
    #[inline(always)]
    fn run<V: Vector>(mut self) {
        let cols = self.from.cols;
        for i in 0..self.to.rows {
            let row = self.rows.listed(i);
            let (from, to) = (self.from.row(row), self.to.row(i));
            let statistics = self.normaliser.as_ref().map(|Normaliser { means, scales, choice, clip }| {
                let chosen = choice.map_or(0, |choice| choice.floats()[row].to_bits() as usize);
                (means.row(chosen), scales.row(chosen), *clip)
            });
            let mut at = 0;
            while at < cols {
                let lanes = V::LANES.min(cols - at);
                let mut x: V = load(from, at, lanes);
                if let Some((means, scales, clip)) = statistics {
                    x = x.plus(load::<V>(means, at, lanes).negated()).times(load(scales, at, lanes));
                    x = x.at_least(V::splat(-clip)).at_most(V::splat(clip));
                }
                // SAFETY: as for `load`.
                unsafe { x.store(to[at..][..lanes].as_mut_ptr(), lanes) };
                at += V::LANES;
            }
        }
    }
}
