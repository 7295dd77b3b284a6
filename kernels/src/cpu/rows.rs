//! Row maths on the host, an operation at a time over a run of rows that stays in L1.
//!
//! Most values have few columns, so vectors run across rows.

use super::Cpu;
use super::instructions::{Compiler, Instruction, Operation};
use super::simd::{Vector, Vectorised};
use super::slots::{LANES, Operands, Slots};
use crate::rows::{Binary, Place, RowCall, RowProgram, Totals};

/// So many neighbouring columns are read or written faster through a transpose than one by one.
const LEAST_TRANSPOSED: usize = 4;
/// With more slots, long runs of rows would not stay in L1.
const MOST_LONG_SLOTS: usize = 64;

/// One operation on several columns in turn. For a move, they are neighbours from its place on.
struct Batch {
    operation: Operation,
    columns: Vec<Operands>,
}

impl Batch {
    /// Takes in the next instruction, if that does the same.
    fn extend(&mut self, operation: Operation, operands: Operands) -> bool {
        let last = self.columns[self.columns.len() - 1];
        let next = |place: Place| Place { offset: place.offset + self.columns.len(), ..place };
        let is_sum = operation == Operation::Binary(Binary::Add) && operands.inputs[0] == last.output;
        if is_sum && self.operation == operation && self.columns.len() == 1 {
            self.operation = Operation::Sum;
        }
        let is_same = match self.operation {
            Operation::Read(place) => operation == Operation::Read(next(place)),
            Operation::Write(place) => operation == Operation::Write(next(place)),
            Operation::Look { place, is_bytes } => {
                operation == Operation::Look { place: next(place), is_bytes } && operands.inputs == last.inputs
            }
            Operation::Sum => is_sum,
            Operation::Unary(_) | Operation::Binary(_) | Operation::Select => operation == self.operation && !is_sum,
            _ => false,
        };
        self.columns.extend(is_same.then_some(operands));
        is_same
    }

    /// On the rows from `first` on.
    #[inline(always)]
    fn run<V: Vector, const LEN: usize>(&self, slots: &mut Slots<LEN>, call: &mut RowCall<Cpu>, first: usize) {
        let (columns, rows) = (&self.columns[..], slots.rows);
        let is_wide = columns.len() >= LEAST_TRANSPOSED;
        match self.operation {
            Operation::Constant(value) => slots.fill(columns[0].output, value),
            Operation::Share => slots.fill(columns[0].output, call.share),
            Operation::Statistic { buffer, index, statistic } => {
                let all: &[Totals] = bytemuck::cast_slice(call.buffer(buffer).floats());
                slots.fill(columns[0].output, all[index].get(statistic));
            }
            Operation::Read(Place { buffer, offset, stride }) => {
                let from = &call.buffer(buffer).floats()[offset + first * stride..];
                assert!(from.len() >= (rows - 1) * stride + columns.len());
                if is_wide && stride > 0 {
                    return slots.read::<V>(columns, from, |row| row * stride);
                }
                for (i, &Operands { output, .. }) in columns.iter().enumerate() {
                    match stride {
                        0 => slots.fill(output, from[i]),
                        1 => slots.padded(output).copy_from_slice(&from[i..][..rows]),
                        _ => slots.padded(output).iter_mut().zip(from.chunks(stride)).for_each(|(x, row)| *x = row[i]),
                    }
                }
            }
            Operation::Look { place: Place { buffer, offset, stride }, is_bytes } => {
                let (floats, listed) = (call.buffer(buffer).floats(), slots.listed(columns[0].inputs[0]));
                let bytes: &[u8] = bytemuck::cast_slice(floats);
                let start = |row: usize| offset + listed.as_flattened()[row] as usize * stride;
                if is_wide && !is_bytes {
                    return slots.read::<V>(columns, floats, start);
                }
                for (i, column) in columns.iter().enumerate() {
                    for (row, x) in slots.padded(column.output).iter_mut().enumerate() {
                        *x = if is_bytes { bytes[start(row) + i].into() } else { floats[start(row) + i] };
                    }
                }
            }
            Operation::Unary(unary) => slots.unary(unary, columns),
            Operation::Binary(binary) => slots.binary(binary, columns),
            Operation::Sum => slots.add_up::<V>(columns),
            Operation::Select => slots.map(columns, |[is, yes, no]| if is != 0.0 { yes } else { no }),
            Operation::Write(Place { buffer, offset, stride }) => {
                let to = &mut call.writes[buffer].reborrow().into_floats()[offset + first * stride..];
                assert!(to.len() >= (rows - 1) * stride + columns.len());
                if is_wide && rows > 1 {
                    return slots.write::<V>(columns, to, stride);
                }
                for (i, &Operands { inputs: [from, ..], .. }) in columns.iter().enumerate() {
                    match stride {
                        0 | 1 => to[i..][..rows].copy_from_slice(slots.column(from)),
                        _ => to[i..].chunks_mut(stride).zip(slots.column(from)).for_each(|(row, x)| row[0] = *x),
                    }
                }
            }
            Operation::Summarise(index) => {
                let totals: &mut [Totals] = bytemuck::cast_slice_mut(call.totals.reborrow().into_floats());
                let so_far = if call.accumulate || first > 0 { totals[index] } else { Totals::default() };
                totals[index] = slots.totals(columns[0].inputs[0]);
                totals[index] += so_far;
            }
        }
    }
}

pub struct Program {
    batches: Vec<Batch>,
    slots: usize,
}

impl Program {
    pub(super) fn new(source: &RowProgram) -> Self {
        let Compiler { instructions, slots } = Compiler::new(source);
        let mut batches: Vec<Batch> = Vec::new();
        for Instruction { operation, inputs, output, .. } in instructions {
            let operands = Operands { inputs: inputs.map(|slot| slot as u32), output: output as u32 };
            if !batches.last_mut().is_some_and(|last| last.extend(operation, operands)) {
                batches.push(Batch { operation, columns: vec![operands] });
            }
        }
        Self { batches, slots }
    }

    /// The vectors of rows in a slot.
    fn slot_len(&self, rows: usize) -> usize {
        match rows.div_ceil(LANES) {
            ..=1 => 1,
            5.. if self.slots <= MOST_LONG_SLOTS => 8,
            _ => 2,
        }
    }

    pub(super) fn spare_words(&self, rows: usize) -> usize {
        self.slots * self.slot_len(rows) * LANES
    }

    #[inline(always)]
    fn run<V: Vector, const LEN: usize>(&self, mut call: RowCall<Cpu>) {
        let all = call.spare.take(self.spare_words(call.rows)).into_floats().as_chunks_mut().0.as_chunks_mut().0;
        for first in (0..call.rows).step_by(LEN * LANES) {
            let mut slots = Slots::<LEN> { all, rows: (LEN * LANES).min(call.rows - first) };
            for batch in &self.batches {
                batch.run::<V, LEN>(&mut slots, &mut call, first);
            }
        }
    }
}

pub(super) struct Run<'p, 'c, 'a>(pub &'p Program, pub RowCall<'c, 'a, Cpu>);

impl Vectorised for Run<'_, '_, '_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self(program, call) = self;
        match program.slot_len(call.rows) {
            1 => program.run::<V, 1>(call),
            2 => program.run::<V, 2>(call),
            _ => program.run::<V, 8>(call),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Isa;
    use crate::rows::{Maths, Source, Step};
    use crate::{Buffer, Kernels};

    #[test]
    fn values_of_any_width_are_read_looked_up_and_written_in_their_places() {
        let sizes = [(1, 1), (3, 4), (17, 5), (130, 16), (33, 37)];
        for (isa, (rows, width)) in Isa::available().into_iter().flat_map(|isa| sizes.map(|size| (isa, size))) {
            let step = |source, inputs: &[usize], width| Step { source, inputs: inputs.into(), width };
            let steps = vec![
                step(Source::Read(Place { buffer: 1, offset: 0, stride: 1 }), &[], 1),
                step(Source::Look { buffer: 2, is_bytes: false }, &[0], width),
                step(Source::Read(Place { buffer: 2, offset: 1, stride: width + 1 }), &[], width),
                step(Source::Maths(Maths::Binary(Binary::Multiply)), &[1, 2], width),
            ];
            let (cpu, stride) = (Cpu::with(isa, 1).unwrap(), width + 2);
            let writes = vec![(3, Place { buffer: 0, offset: 1, stride })];
            let program = Program::new(&RowProgram { steps, writes, summaries: Vec::new() });
            let [mut written, mut listed, mut table, mut totals, mut spare] =
                [rows * stride, rows, rows * stride, Totals::WORDS, program.spare_words(rows)]
                    .map(|len| cpu.alloc(len).unwrap());
            listed.iter_mut().zip((0..rows as u32).rev()).for_each(|(own, row)| *own = f32::from_bits(row));
            table.iter_mut().enumerate().for_each(|(i, x)| *x = 1.0 + i as f32);
            let (writes, reads) = (&mut [written.words_mut()], &[listed.words(), table.words()]);
            let (totals, spare) = (totals.words_mut(), spare.words_mut());
            cpu.run(&program, RowCall { rows, share: 1.0, writes, reads, totals, accumulate: false, spare });
            for (row, found) in written.chunks(stride).enumerate() {
                let product = |i| table[(rows - 1 - row) * width + i] * table[1 + row * (width + 1) + i];
                let expected: Vec<f32> = [0.0].into_iter().chain((0..width).map(product)).chain([0.0]).collect();
                assert_eq!(found, expected, "{isa:?}, row {row} of {rows}");
            }
        }
    }
}
