//! The columns that a row program works on, each a run of rows, and the operations on them.
#![allow(unsafe_code, reason = "vector loads and stores")]

use std::array::from_fn;

use super::functions::{exp, ln};
use super::simd::{Lanes, Vector, transpose};
use crate::rows::{Binary, Totals, Unary};

pub(super) const LANES: usize = 16;

/// The slots that one column's operation reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub inputs: [u32; 3],
    pub output: u32,
}

/// Each slot has room for `LEN` vectors of rows.
pub(super) struct Slots<'a, const LEN: usize> {
    pub all: &'a mut [[[f32; LANES]; LEN]],
    pub rows: usize,
}

impl<const LEN: usize> Slots<'_, LEN> {
    #[inline(always)]
    pub fn column(&mut self, slot: u32) -> &mut [f32] {
        &mut self.all[slot as usize].as_flattened_mut()[..self.rows]
    }

    /// Clears the lanes after the last row, which could otherwise hold numbers that are slow to compute with.
    #[inline(always)]
    pub fn padded(&mut self, slot: u32) -> &mut [f32] {
        if self.rows < LEN * LANES {
            self.fill(slot, 0.0);
        }
        self.column(slot)
    }

    #[inline(always)]
    pub fn fill(&mut self, slot: u32, value: f32) {
        self.all[slot as usize] = [[value; LANES]; LEN];
    }

    /// A copy of the rows' numbers in a slot, since what is read by them may go to that slot.
    #[inline(always)]
    pub fn listed(&self, slot: u32) -> [[u32; LANES]; LEN] {
        let mut listed = [[0; LANES]; LEN];
        listed.as_flattened_mut().copy_from_slice(bytemuck::cast_slice(self.all[slot as usize].as_flattened()));
        listed
    }

    /// Fills a slot for each of some neighbouring columns. `start` says where they are in `from`, for each row.
    #[inline(always)]
    pub fn read<V: Vector>(&mut self, columns: &[Operands], from: &[f32], start: impl Fn(usize) -> usize) {
        for (part, columns) in columns.chunks(V::LANES).enumerate() {
            for first in (0..LEN * LANES).step_by(V::LANES) {
                let mut square = [V::splat(0.0); 16];
                for (i, line) in square[..V::LANES].iter_mut().enumerate() {
                    let row = &from[start((first + i).min(self.rows - 1)) + part * V::LANES..][..columns.len()];
                    // SAFETY: the slice has so many floats, and a chunk no more than a vector.
                    *line = unsafe { V::load(row.as_ptr(), row.len()) };
                }
                for (i, line) in transpose(square)[..V::LANES].iter().enumerate() {
                    if let Some(column) = columns.get(i) {
                        let to = &mut self.all[column.output as usize].as_flattened_mut()[first..][..V::LANES];
                        // SAFETY: the slice has so many floats.
                        unsafe { line.store(to.as_mut_ptr(), V::LANES) }
                    }
                }
            }
        }
    }

    /// Writes slots as neighbouring columns, at the start of each of `to`'s rows.
    #[inline(always)]
    pub fn write<V: Vector>(&self, columns: &[Operands], to: &mut [f32], stride: usize) {
        for (part, columns) in columns.chunks(V::LANES).enumerate() {
            for first in (0..self.rows).step_by(V::LANES) {
                let mut square = [V::splat(0.0); 16];
                for (i, line) in square[..V::LANES].iter_mut().enumerate() {
                    let slot = &self.all[columns[i.min(columns.len() - 1)].inputs[0] as usize];
                    // SAFETY: the slice has so many floats.
                    *line = unsafe { V::load(slot.as_flattened()[first..][..V::LANES].as_ptr(), V::LANES) };
                }
                for (i, line) in transpose(square)[..V::LANES].iter().enumerate() {
                    if first + i < self.rows {
                        let row = &mut to[(first + i) * stride + part * V::LANES..][..columns.len()];
                        // SAFETY: the slice has so many floats, and a chunk no more than a vector.
                        unsafe { line.store(row.as_mut_ptr(), row.len()) }
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub fn map<const N: usize>(&mut self, columns: &[Operands], function: impl Fn([f32; N]) -> f32) {
        for &Operands { inputs: from, output: to } in columns {
            for i in 0..LEN {
                let mut inputs = [[0.0; LANES]; N];
                inputs.iter_mut().zip(from).for_each(|(input, slot)| *input = self.all[slot as usize][i]);
                let output = &mut self.all[to as usize][i];
                for lane in 0..LANES {
                    output[lane] = function(from_fn(|input| inputs[input][lane]));
                }
            }
        }
    }

    /// Additions whose first input is the output of the one before, which so stays in a register.
    #[inline(always)]
    pub fn add_up<V: Vector>(&mut self, columns: &[Operands]) {
        for first in (0..LEN * LANES).step_by(V::LANES) {
            macro_rules! place {
                ($slot:expr) => {
                    self.all[$slot as usize].as_flattened_mut()[first..][..V::LANES].as_mut_ptr()
                };
            }
            // SAFETY: each place is the start of a slice of so many floats.
            unsafe {
                let mut so_far = V::load(place!(columns[0].inputs[0]), V::LANES);
                for column in columns {
                    so_far = so_far.plus(V::load(place!(column.inputs[1]), V::LANES));
                    so_far.store(place!(column.output), V::LANES);
                }
            }
        }
    }

    #[inline(always)]
    pub fn unary(&mut self, unary: Unary, columns: &[Operands]) {
        match unary {
            Unary::Negate => self.map(columns, |[x]| -x),
            Unary::Exp => self.map(
                columns,
                #[inline(always)]
                |[x]| exp(x),
            ),
            Unary::Ln => self.map(
                columns,
                #[inline(always)]
                |[x]| ln(x),
            ),
            Unary::Sqrt => self.map(columns, |[x]| x.sqrt()),
            Unary::Tanh => self.map(
                columns,
                #[inline(always)]
                |[x]| Lanes::tanh(x),
            ),
        }
    }

    #[inline(always)]
    pub fn binary(&mut self, binary: Binary, columns: &[Operands]) {
        match binary {
            Binary::Add => self.map(columns, |[a, b]| a + b),
            Binary::Subtract => self.map(columns, |[a, b]| a - b),
            Binary::Multiply => self.map(columns, |[a, b]| a * b),
            Binary::Divide => self.map(columns, |[a, b]| a / b),
            Binary::Min => self.map(columns, |[a, b]| a.at_most(b)),
            Binary::Max => self.map(columns, |[a, b]| a.at_least(b)),
            Binary::Less => self.map(columns, |[a, b]| if a < b { 1.0 } else { 0.0 }),
            Binary::Equal => self.map(columns, |[a, b]| if a == b { 1.0 } else { 0.0 }),
        }
    }

    #[inline(always)]
    pub fn totals(&mut self, slot: u32) -> Totals {
        let (whole, rest) = self.column(slot).as_chunks::<8>();
        let (mut sums, mut squares) = ([0.0; 8], [0.0; 8]);
        for chunk in whole {
            sums = from_fn(|i| sums[i] + f64::from(chunk[i]));
            squares = from_fn(|i| squares[i] + f64::from(chunk[i]).powi(2));
        }
        let rest = rest.iter().map(|&x| f64::from(x));
        Totals {
            sum: sums.into_iter().chain(rest.clone()).sum(),
            squares: squares.into_iter().chain(rest.map(|x| x * x)).sum(),
            count: self.rows as f64,
        }
    }
}
