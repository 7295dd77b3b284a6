//! An LSTM or a GRU along sequences, forward and backward. A row is loops that the compiler vectorises.
#![allow(clippy::needless_range_loop, reason = "each loop indexes many slices of one length")]

use super::Cpu;
use super::simd::Lanes;
use crate::{Activation, Cell, Recurrence, Unrolled, UnrolledGradients, View, ViewMut, Weights};

impl Cpu {
    pub(super) fn unroll(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        [from_input, keep, first]: [View<Self>; 3],
        Unrolled { mut after, mut before, mut gates, mut from_state }: Unrolled<ViewMut<Self>>,
    ) {
        for step in 0..length {
            let rows = (step..from_input.rows).step_by(length);
            for row in rows.clone() {
                let (state, kept) =
                    if step == 0 { (first.row(row), 1.0) } else { (&*after.row(row - 1), keep.row(row - 1)[0]) };
                before.row(row).iter_mut().zip(state).for_each(|(before, state)| *before = state * kept);
            }
            let hidden = before.shared().step(step, length).cols(0..core.size());
            self.dense(core.layer, weights, hidden, Activation::Identity, from_state.reborrow().step(step, length));
            self.isa.loops(
                #[inline(always)]
                || {
                    for row in rows {
                        let gates = gates.row(row);
                        gates.copy_from_slice(from_input.row(row));
                        match core.cell {
                            Cell::Lstm => {
                                lstm(core.size(), gates, from_state.row(row), before.row(row), after.row(row))
                            }
                            Cell::Gru => gru(core.size(), gates, from_state.row(row), before.row(row), after.row(row)),
                        }
                    }
                },
            );
        }
    }

    pub(super) fn unroll_back(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        [output_gradient, keep]: [View<Self>; 2],
        unrolled: &Unrolled<View<Self>>,
        UnrolledGradients { mut from_input, mut from_state, mut carried }: UnrolledGradients<Self>,
    ) {
        carried.reborrow().into_slice().fill(0.0);
        for step in (0..length).rev() {
            self.isa.loops(
                #[inline(always)]
                || {
                    for sequence in 0..carried.rows {
                        let row = sequence * length + step;
                        let (gates, from_state, carried) =
                            (from_input.row(row), from_state.row(row), carried.row(sequence));
                        let (state, kept) = (unrolled.before.row(row), keep.row(row)[0]);
                        gates.copy_from_slice(unrolled.gates.row(row));
                        carried.iter_mut().for_each(|x| *x *= kept);
                        carried.iter_mut().zip(output_gradient.row(row)).for_each(|(x, output)| *x += output);
                        match core.cell {
                            Cell::Lstm => lstm_gradient(core.size(), gates, from_state, state, carried),
                            Cell::Gru => {
                                from_state.copy_from_slice(unrolled.from_state.row(row));
                                gru_gradient(core.size(), gates, from_state, state, carried);
                            }
                        }
                    }
                },
            );
            let hidden = carried.reborrow().cols(0..core.size());
            self.dense_input_gradient(core.layer, weights, from_state.shared().step(step, length), true, None, hidden);
        }
    }
}

/// `N` consecutive slices of `size` elements.
#[inline(always)]
fn parts<const N: usize>(row: &[f32], size: usize) -> [&[f32]; N] {
    std::array::from_fn(|part| &row[part * size..][..size])
}

#[inline(always)]
fn parts_mut<const N: usize>(mut row: &mut [f32], size: usize) -> [&mut [f32]; N] {
    std::array::from_fn(|_| {
        let (part, rest) = std::mem::take(&mut row).split_at_mut(size);
        row = rest;
        part
    })
}

#[inline(always)]
fn lstm(size: usize, gates: &mut [f32], from_state: &[f32], state: &[f32], next: &mut [f32]) {
    gates.iter_mut().zip(from_state).for_each(|(gate, share)| *gate += share);
    let [input, forget, candidate, output] = parts_mut(gates, size);
    for gate in [&mut *input, &mut *forget, &mut *output] {
        gate.iter_mut().for_each(|x| *x = x.sigmoid());
    }
    candidate.iter_mut().for_each(|x| *x = Lanes::tanh(*x));
    let ([_, cell], [next_hidden, next_cell]) = (parts(state, size), parts_mut(next, size));
    for i in 0..size {
        next_cell[i] = forget[i] * cell[i] + input[i] * candidate[i];
        next_hidden[i] = output[i] * Lanes::tanh(next_cell[i]);
    }
}

/// `carried` comes in as the whole gradient of the step's new state.
#[inline(always)]
fn lstm_gradient(size: usize, gates: &mut [f32], from_state: &mut [f32], state: &[f32], carried: &mut [f32]) {
    let [input, forget, candidate, output] = parts_mut(gates, size);
    let ([_, cell], [d_hidden, d_cell]) = (parts(state, size), parts_mut(carried, size));
    for at in 0..size {
        let (i, f, g, o) = (input[at], forget[at], candidate[at], output[at]);
        let squashed = Lanes::tanh(f * cell[at] + i * g);
        let dc = d_cell[at] + d_hidden[at] * o * (1.0 - squashed * squashed);
        input[at] = dc * g * i * (1.0 - i);
        forget[at] = dc * cell[at] * f * (1.0 - f);
        candidate[at] = dc * i * (1.0 - g * g);
        output[at] = d_hidden[at] * squashed * o * (1.0 - o);
        (d_hidden[at], d_cell[at]) = (0.0, dc * f);
    }
    from_state.copy_from_slice(gates);
}

#[inline(always)]
fn gru(size: usize, gates: &mut [f32], from_state: &[f32], state: &[f32], next: &mut [f32]) {
    gates[..2 * size].iter_mut().zip(from_state).for_each(|(gate, share)| *gate = (*gate + share).sigmoid());
    let ([reset, update, candidate], [_, _, recalled]) = (parts_mut(gates, size), parts(from_state, size));
    let (state, next) = (&state[..size], &mut next[..size]);
    for i in 0..size {
        candidate[i] = Lanes::tanh(candidate[i] + reset[i] * recalled[i]);
        next[i] = candidate[i] + update[i] * (state[i] - candidate[i]);
    }
}

#[inline(always)]
fn gru_gradient(size: usize, gates: &mut [f32], from_state: &mut [f32], state: &[f32], carried: &mut [f32]) {
    let ([reset, update, candidate], [_, _, recalled]) = (parts_mut(gates, size), parts_mut(from_state, size));
    let (state, carried) = (&state[..size], &mut carried[..size]);
    for i in 0..size {
        let (r, z, n, dh) = (reset[i], update[i], candidate[i], carried[i]);
        let dn = dh * (1.0 - z) * (1.0 - n * n);
        reset[i] = dn * recalled[i] * r * (1.0 - r);
        update[i] = dh * (state[i] - n) * z * (1.0 - z);
        (candidate[i], recalled[i], carried[i]) = (dn, dn * r, dh * z);
    }
    from_state[..2 * size].copy_from_slice(&gates[..2 * size]);
}
