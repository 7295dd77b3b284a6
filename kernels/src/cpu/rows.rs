//! Row maths on the host, an operation at a time over a run of rows that stays in L1.
//!
//! Rows have few columns, so vectors run across rows. Each column of each value has a slot of its own, which makes
//! slicing, joining and repeating free.

use std::array::from_fn;

use super::Cpu;
use super::simd::{Vector, Vectorised};
use super::slots::{LANES, RUN, Slots};
use crate::rows::{Binary, Maths, Place, Reduction, RowCall, RowProgram, Source, Statistic, Totals, Unary, transposed};

/// So many neighbouring columns are read or written faster through a transpose than one by one.
const LEAST_TRANSPOSED: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Constant(f32),
    Share,
    Statistic { buffer: usize, index: usize, statistic: Statistic },
    Read(Place),
    Look { place: Place, is_bytes: bool },
    Unary(Unary),
    Binary(Binary),
    Select,
    Write(Place),
    Summarise(usize),
}

/// On single columns. Until slots are given out, each number is that of the instruction which made the column.
#[derive(Clone, Copy)]
struct Instruction {
    operation: Operation,
    inputs: [usize; 3],
    input_count: usize,
    output: usize,
    /// How many instructions from this one on move neighbouring columns, and run as one.
    together: usize,
}

impl Instruction {
    /// Whether `later` does the same as this, so many columns further on.
    fn is_followed(&self, later: &Self, columns: usize) -> bool {
        let moved = |place: Place| Place { offset: place.offset + columns, ..place };
        match self.operation {
            Operation::Read(place) => place.stride > 0 && later.operation == Operation::Read(moved(place)),
            Operation::Write(place) => place.stride > 0 && later.operation == Operation::Write(moved(place)),
            Operation::Look { place, is_bytes: false } => {
                later.operation == Operation::Look { place: moved(place), is_bytes: false }
                    && later.inputs == self.inputs
            }
            _ => false,
        }
    }
}

pub struct Program {
    instructions: Vec<Instruction>,
    slots: usize,
}

impl Program {
    pub(super) fn new(source: &RowProgram) -> Self {
        let mut program = Self { instructions: Vec::new(), slots: 0 };
        let mut values: Vec<Vec<usize>> = Vec::new();
        for step in &source.steps {
            let inputs: Vec<&[usize]> = step.inputs.iter().map(|&input| &values[input][..]).collect();
            values.push(program.columns(step.source, &inputs, step.width));
        }
        for &(step, place) in &source.writes {
            for (column, &value) in values[step].iter().enumerate() {
                program.add(Operation::Write(Place { offset: place.offset + column, ..place }), &[value]);
            }
        }
        for (index, &step) in source.summaries.iter().enumerate() {
            program.add(Operation::Summarise(index), &values[step]);
        }
        program.give_out_slots();
        for first in 0..program.instructions.len() {
            let own = &program.instructions[first..];
            let count = (0..LANES.min(own.len())).take_while(|&i| own[0].is_followed(&own[i], i)).count();
            program.instructions[first].together = if count < LEAST_TRANSPOSED { 1 } else { count };
        }
        program
    }

    fn add(&mut self, operation: Operation, inputs: &[usize]) -> usize {
        let output = self.instructions.len();
        let padded = from_fn(|i| inputs.get(i).copied().unwrap_or(0));
        self.instructions.push(Instruction {
            operation,
            inputs: padded,
            input_count: inputs.len(),
            output,
            together: 1,
        });
        output
    }

    fn columns(&mut self, source: Source, inputs: &[&[usize]], width: usize) -> Vec<usize> {
        let operation = |column: usize| match source {
            Source::Share => Operation::Share,
            Source::Statistic { buffer, index, statistic } => Operation::Statistic { buffer, index, statistic },
            Source::Read(place) => Operation::Read(Place { offset: place.offset + column, ..place }),
            Source::Look { buffer, is_bytes } => {
                Operation::Look { place: Place { buffer, offset: column, stride: width }, is_bytes }
            }
            Source::Maths(Maths::Constant(bits)) => Operation::Constant(f32::from_bits(bits)),
            Source::Maths(Maths::Counting(period)) => Operation::Constant((column % period) as f32),
            Source::Maths(Maths::Unary(unary)) => Operation::Unary(unary),
            Source::Maths(Maths::Binary(binary)) => Operation::Binary(binary),
            Source::Maths(_) => Operation::Select,
        };
        match source {
            Source::Maths(Maths::Join) => inputs.concat(),
            Source::Maths(Maths::Slice(start)) => inputs[0][start..start + width].into(),
            Source::Maths(Maths::Repeat) => (0..width).map(|i| inputs[0][i / (width / inputs[0].len())]).collect(),
            Source::Maths(Maths::Transpose(rows, columns)) => {
                (0..width).map(|column| inputs[0][transposed(column, rows, columns)]).collect()
            }
            Source::Maths(Maths::Reduce(reduction)) => {
                inputs[0].chunks(inputs[0].len() / width).map(|group| self.reduce(reduction, group)).collect()
            }
            _ => {
                let operands =
                    |column: usize| inputs.iter().map(|input| input[column % input.len()]).collect::<Vec<_>>();
                (0..width).map(|column| self.add(operation(column), &operands(column))).collect()
            }
        }
    }

    fn reduce(&mut self, reduction: Reduction, group: &[usize]) -> usize {
        let combine = Operation::Binary(if reduction == Reduction::Sum { Binary::Add } else { Binary::Max });
        let mut so_far = group[0];
        let mut best = (reduction == Reduction::ArgMax).then(|| self.add(Operation::Constant(0.0), &[]));
        for (position, &column) in group.iter().enumerate().skip(1) {
            if let Some(best) = &mut best {
                let beats = self.add(Operation::Binary(Binary::Less), &[so_far, column]);
                let position = self.add(Operation::Constant(position as f32), &[]);
                *best = self.add(Operation::Select, &[beats, position, *best]);
            }
            so_far = self.add(combine, &[so_far, column]);
        }
        best.unwrap_or(so_far)
    }

    /// Goes backwards, so that a column takes a slot at its last use and frees it where it is made. Unused ones go.
    fn give_out_slots(&mut self) {
        let mut slot_of = vec![None; self.instructions.len()];
        let mut free = Vec::new();
        let mut kept = Vec::new();
        for mut instruction in self.instructions.drain(..).rev() {
            let has_effect = matches!(instruction.operation, Operation::Write(_) | Operation::Summarise(_));
            let output = slot_of[instruction.output];
            if output.is_none() && !has_effect {
                continue;
            }
            instruction.output = output.unwrap_or(0);
            free.extend(output);
            for input in &mut instruction.inputs[..instruction.input_count] {
                let unused = || {
                    self.slots += 1;
                    self.slots - 1
                };
                *input = *slot_of[*input].get_or_insert_with(|| free.pop().unwrap_or_else(unused));
            }
            kept.push(instruction);
        }
        self.instructions.extend(kept.into_iter().rev());
    }

    pub(super) fn spare_words(&self, rows: usize) -> usize {
        self.slots * rows.min(RUN).next_multiple_of(LANES)
    }

    #[inline(always)]
    fn move_columns<V: Vector>(together: &[Instruction], slots: &mut Slots, call: &mut RowCall<Cpu>, first: usize) {
        let is_write = matches!(together[0].operation, Operation::Write(_));
        let slot = |own: &Instruction| if is_write { own.inputs[0] } else { own.output };
        let columns = &from_fn::<_, LANES, _>(|i| together.get(i).map_or(0, slot))[..together.len()];
        match together[0].operation {
            Operation::Read(Place { buffer, offset, stride }) => {
                slots.read_columns::<V>(columns, call.buffer(buffer).floats(), |row| offset + (first + row) * stride);
            }
            Operation::Look { place: Place { buffer, offset, stride }, .. } => {
                let listed = slots.listed(together[0].inputs[0]);
                let start = |row: usize| offset + listed[row] as usize * stride;
                slots.read_columns::<V>(columns, call.buffer(buffer).floats(), start);
            }
            Operation::Write(Place { buffer, offset, stride }) => {
                let to = &mut call.writes[buffer].reborrow().into_floats()[offset + first * stride..];
                slots.write_columns::<V>(columns, to, stride);
            }
            _ => unreachable!("only moves run together"),
        }
    }

    #[inline(always)]
    fn run<V: Vector>(&self, mut call: RowCall<Cpu>) {
        let spare = call.spare.take(self.spare_words(call.rows)).into_floats();
        let totals: &mut [Totals] = bytemuck::cast_slice_mut(call.totals.take(call.totals.len()).into_floats());
        for first in (0..call.rows).step_by(RUN) {
            let rows = RUN.min(call.rows - first);
            let mut slots = Slots { vectors: spare.as_chunks_mut().0, len: rows.div_ceil(LANES), rows };
            let mut left = &self.instructions[..];
            while let Some(instruction) = left.first() {
                let together;
                (together, left) = left.split_at(instruction.together);
                if together.len() > 1 {
                    Self::move_columns::<V>(together, &mut slots, &mut call, first);
                    continue;
                }
                let [a, b, c] = instruction.inputs;
                let to = instruction.output;
                match instruction.operation {
                    Operation::Constant(value) => slots.fill(to, value),
                    Operation::Share => slots.fill(to, call.share),
                    Operation::Statistic { buffer, index, statistic } => {
                        let all: &[Totals] = bytemuck::cast_slice(call.buffer(buffer).floats());
                        slots.fill(to, all[index].get(statistic));
                    }
                    Operation::Read(Place { buffer, offset, stride }) => {
                        let from = &call.buffer(buffer).floats()[offset + first * stride..];
                        assert!(from.len() > (rows - 1) * stride);
                        match stride {
                            0 => slots.fill(to, from[0]),
                            1 => slots.padded(to).copy_from_slice(&from[..rows]),
                            _ => slots.padded(to).iter_mut().zip(from.chunks(stride)).for_each(|(x, row)| *x = row[0]),
                        }
                    }
                    Operation::Look { place: Place { buffer, offset, stride }, is_bytes } => {
                        let floats = call.buffer(buffer).floats();
                        let bytes: &[u8] = bytemuck::cast_slice(floats);
                        match is_bytes {
                            true => slots.look(to, a, |row| bytes[row * stride + offset].into()),
                            false => slots.look(to, a, |row| floats[row * stride + offset]),
                        }
                    }
                    Operation::Unary(unary) => slots.unary(unary, to, a),
                    Operation::Binary(binary) => slots.binary(binary, to, [a, b]),
                    Operation::Select => slots.map(to, [a, b, c], |[is, yes, no]| if is != 0.0 { yes } else { no }),
                    Operation::Write(Place { buffer, offset, stride }) => {
                        let to = &mut call.writes[buffer].reborrow().into_floats()[offset + first * stride..];
                        assert!(to.len() > (rows - 1) * stride);
                        match stride {
                            0 | 1 => to[..rows].copy_from_slice(slots.column(a)),
                            _ => to.chunks_mut(stride).zip(slots.column(a)).for_each(|(row, x)| row[0] = *x),
                        }
                    }
                    Operation::Summarise(index) => {
                        let so_far = if call.accumulate || first > 0 { totals[index] } else { Totals::default() };
                        totals[index] = slots.totals(a);
                        totals[index] += so_far;
                    }
                }
            }
        }
    }
}

pub(super) struct Run<'p, 'c, 'a>(pub &'p Program, pub RowCall<'c, 'a, Cpu>);

impl Vectorised for Run<'_, '_, '_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        self.0.run::<V>(self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Isa;
    use crate::rows::Step;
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
