//! One row of an LSTM or GRU step, forward and backward, as loops that the compiler vectorises.
#![allow(clippy::needless_range_loop, reason = "each loop indexes many slices of one length")]

use super::simd::Lanes;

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
pub(super) fn lstm(size: usize, gates: &mut [f32], from_state: &[f32], state: &[f32], next: &mut [f32]) {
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
pub(super) fn lstm_gradient(
    size: usize,
    gates: &mut [f32],
    from_state: &mut [f32],
    state: &[f32],
    carried: &mut [f32],
) {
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
pub(super) fn gru(size: usize, gates: &mut [f32], from_state: &[f32], state: &[f32], next: &mut [f32]) {
    gates[..2 * size].iter_mut().zip(from_state).for_each(|(gate, share)| *gate = (*gate + share).sigmoid());
    let ([reset, update, candidate], [_, _, recalled]) = (parts_mut(gates, size), parts(from_state, size));
    let (state, next) = (&state[..size], &mut next[..size]);
    for i in 0..size {
        candidate[i] = Lanes::tanh(candidate[i] + reset[i] * recalled[i]);
        next[i] = candidate[i] + update[i] * (state[i] - candidate[i]);
    }
}

#[inline(always)]
pub(super) fn gru_gradient(size: usize, gates: &mut [f32], from_state: &mut [f32], state: &[f32], carried: &mut [f32]) {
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
