//! The random numbers that a recipe reads, which the host draws for each row.

use troupe_common::seed::Rng;
use troupe_graph::{Column, Plan, Rows, Var};
use troupe_policy::distributions::Noise;
use troupe_recipe::{Recipe, noise_in};

#[derive(Clone)]
pub(crate) struct NoiseColumn {
    pub column: Column,
    draws: Vec<(Var, Noise, usize)>,
}

impl NoiseColumn {
    /// Normal numbers come in pairs, so its width is even. `least` keeps the draws of stored runs as they were.
    pub fn new(plan: &mut Plan, recipe: &Recipe, least: usize) -> Self {
        let draws = noise_in(&recipe.formulas());
        let width = draws.last().map_or(0, |(var, _, start)| start + var.width());
        Self { column: plan.column(width.max(least).next_multiple_of(2)), draws }
    }

    pub fn get(&self, rows: Rows, symbol: Var) -> Var {
        let (.., start) = self.draws.iter().find(|(var, ..)| *var == symbol).expect("each draw has its columns");
        rows.get(self.column).columns(*start..start + symbol.width())
    }

    /// Appends so many rows.
    pub fn draw(&self, rng: &mut Rng, rows: usize, to: &mut Vec<f32>) {
        let (first, width) = (to.len(), self.column.width());
        to.extend((0..rows * width / 2).flat_map(|_| rng.normals()));
        for (var, _, start) in self.draws.iter().filter(|(_, kind, _)| *kind == Noise::Uniform) {
            to[first..].chunks_mut(width).for_each(|row| row[*start..][..var.width()].fill_with(|| rng.open_unit()));
        }
    }
}
