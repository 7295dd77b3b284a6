//! The columns that a row program works on, each a run of rows, and the operations on them.
#![allow(unsafe_code, reason = "vector loads and stores")]

use std::array::from_fn;

use super::functions::{exp, ln};
use super::simd::{Lanes, Vector, transpose};
use crate::rows::{Binary, Totals, Unary};

pub(super) const LANES: usize = 16;
/// Rows in a slot.
pub(super) const RUN: usize = 128;

pub(super) struct Slots<'a> {
    pub vectors: &'a mut [[f32; LANES]],
    /// Vectors in a slot.
    pub len: usize,
    pub rows: usize,
}

impl Slots<'_> {
    #[inline(always)]
    pub fn column(&mut self, slot: usize) -> &mut [f32] {
        &mut self.vectors[slot * self.len..].as_flattened_mut()[..self.rows]
    }

    /// Clears the lanes after the last row, which could otherwise hold numbers that are slow to compute with.
    #[inline(always)]
    pub fn padded(&mut self, slot: usize) -> &mut [f32] {
        self.vectors[(slot + 1) * self.len - 1] = [0.0; LANES];
        self.column(slot)
    }

    #[inline(always)]
    pub fn fill(&mut self, slot: usize, value: f32) {
        self.vectors[slot * self.len..][..self.len].fill([value; LANES]);
    }

    /// A copy of the rows' numbers in a slot, since what is read by them may go to that slot.
    #[inline(always)]
    pub fn listed(&mut self, slot: usize) -> [u32; RUN] {
        let mut listed = [0; RUN];
        listed[..self.rows].copy_from_slice(bytemuck::cast_slice(self.column(slot)));
        listed
    }

    /// Fills a slot for each of some neighbouring columns. `start` says where they are in `from`, for each row.
    #[inline(always)]
    pub fn read_columns<V: Vector>(&mut self, to: &[usize], from: &[f32], start: impl Fn(usize) -> usize) {
        let (floats, room) = (self.vectors.as_flattened_mut(), self.len * LANES);
        for (part, slots) in to.chunks(V::LANES).enumerate() {
            for first in (0..room).step_by(V::LANES) {
                let mut square = [V::splat(0.0); 16];
                for (i, line) in square[..V::LANES].iter_mut().enumerate() {
                    let row = &from[start((first + i).min(self.rows - 1)) + part * V::LANES..][..slots.len()];
                    // SAFETY: the slice has so many floats, and a chunk no more than a vector.
                    *line = unsafe { V::load(row.as_ptr(), row.len()) };
                }
                for (i, line) in transpose(square)[..V::LANES].iter().enumerate() {
                    if let Some(slot) = slots.get(i) {
                        // SAFETY: the slice has so many floats.
                        unsafe { line.store(floats[slot * room + first..][..V::LANES].as_mut_ptr(), V::LANES) }
                    }
                }
            }
        }
    }

    /// Writes slots as neighbouring columns, at the start of each of `to`'s rows.
    #[inline(always)]
    pub fn write_columns<V: Vector>(&self, from: &[usize], to: &mut [f32], stride: usize) {
        let (floats, room) = (self.vectors.as_flattened(), self.len * LANES);
        for (part, slots) in from.chunks(V::LANES).enumerate() {
            for first in (0..self.rows).step_by(V::LANES) {
                let mut square = [V::splat(0.0); 16];
                for (i, line) in square[..V::LANES].iter_mut().enumerate() {
                    let column = &floats[slots[i.min(slots.len() - 1)] * room + first..][..V::LANES];
                    // SAFETY: the slice has so many floats.
                    *line = unsafe { V::load(column.as_ptr(), V::LANES) };
                }
                for (i, line) in transpose(square)[..V::LANES].iter().enumerate() {
                    if first + i < self.rows {
                        let row = &mut to[(first + i) * stride + part * V::LANES..][..slots.len()];
                        // SAFETY: the slice has so many floats, and a chunk no more than a vector.
                        unsafe { line.store(row.as_mut_ptr(), row.len()) }
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub fn look(&mut self, to: usize, rows: usize, read: impl Fn(usize) -> f32) {
        let listed = self.listed(rows);
        self.padded(to).iter_mut().zip(&listed).for_each(|(x, &row)| *x = read(row as usize));
    }

    #[inline(always)]
    pub fn map<const N: usize>(&mut self, to: usize, from: [usize; N], function: impl Fn([f32; N]) -> f32) {
        for i in 0..self.len {
            let mut inputs = [[0.0; LANES]; N];
            inputs.iter_mut().zip(from).for_each(|(input, slot)| *input = self.vectors[slot * self.len + i]);
            let output = &mut self.vectors[to * self.len + i];
            for lane in 0..LANES {
                output[lane] = function(from_fn(|input| inputs[input][lane]));
            }
        }
    }

    #[inline(always)]
    pub fn unary(&mut self, unary: Unary, to: usize, from: usize) {
        match unary {
            Unary::Negate => self.map(to, [from], |[x]| -x),
            Unary::Exp => self.map(
                to,
                [from],
                #[inline(always)]
                |[x]| exp(x),
            ),
            Unary::Ln => self.map(
                to,
                [from],
                #[inline(always)]
                |[x]| ln(x),
            ),
            Unary::Sqrt => self.map(to, [from], |[x]| x.sqrt()),
            Unary::Tanh => self.map(
                to,
                [from],
                #[inline(always)]
                |[x]| Lanes::tanh(x),
            ),
        }
    }

    #[inline(always)]
    pub fn binary(&mut self, binary: Binary, to: usize, from: [usize; 2]) {
        match binary {
            Binary::Add => self.map(to, from, |[a, b]| a + b),
            Binary::Subtract => self.map(to, from, |[a, b]| a - b),
            Binary::Multiply => self.map(to, from, |[a, b]| a * b),
            Binary::Divide => self.map(to, from, |[a, b]| a / b),
            Binary::Min => self.map(to, from, |[a, b]| a.at_most(b)),
            Binary::Max => self.map(to, from, |[a, b]| a.at_least(b)),
            Binary::Less => self.map(to, from, |[a, b]| if a < b { 1.0 } else { 0.0 }),
            Binary::Equal => self.map(to, from, |[a, b]| if a == b { 1.0 } else { 0.0 }),
        }
    }

    #[inline(always)]
    pub fn totals(&mut self, slot: usize) -> Totals {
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
