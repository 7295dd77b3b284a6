//! Row maths on the host, an operation at a time over a run of rows that stays in L1.
//!
//! Rows have few columns, so vectors run across rows. Each column of each value has a slot of its own, which makes
//! slicing, joining and repeating free.

use std::array::from_fn;

use super::Cpu;
use super::functions::{exp, ln};
use super::simd::Lanes;
use crate::rows::{Binary, Maths, Place, Reduction, RowCall, RowProgram, Source, Statistic, Totals, Unary, transposed};

const LANES: usize = 16;
/// Rows in a slot.
const RUN: usize = 128;
type Vector = [f32; LANES];

#[derive(Clone, Copy)]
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
        program
    }

    fn add(&mut self, operation: Operation, inputs: &[usize]) -> usize {
        let output = self.instructions.len();
        let padded = from_fn(|i| inputs.get(i).copied().unwrap_or(0));
        self.instructions.push(Instruction { operation, inputs: padded, input_count: inputs.len(), output });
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
    pub(super) fn run(&self, mut call: RowCall<Cpu>) {
        let spare = call.spare.take(self.spare_words(call.rows)).into_floats();
        let totals: &mut [Totals] = bytemuck::cast_slice_mut(call.totals.take(call.totals.len()).into_floats());
        for first in (0..call.rows).step_by(RUN) {
            let rows = RUN.min(call.rows - first);
            let mut slots = Slots { vectors: spare.as_chunks_mut().0, len: rows.div_ceil(LANES), rows };
            for instruction in &self.instructions {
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

struct Slots<'a> {
    vectors: &'a mut [Vector],
    /// Vectors in a slot.
    len: usize,
    rows: usize,
}

impl Slots<'_> {
    #[inline(always)]
    fn column(&mut self, slot: usize) -> &mut [f32] {
        &mut self.vectors[slot * self.len..].as_flattened_mut()[..self.rows]
    }

    /// Clears the lanes after the last row, which could otherwise hold numbers that are slow to compute with.
    #[inline(always)]
    fn padded(&mut self, slot: usize) -> &mut [f32] {
        self.vectors[(slot + 1) * self.len - 1] = [0.0; LANES];
        self.column(slot)
    }

    #[inline(always)]
    fn fill(&mut self, slot: usize, value: f32) {
        self.vectors[slot * self.len..][..self.len].fill([value; LANES]);
    }

    #[inline(always)]
    fn look(&mut self, to: usize, rows: usize, read: impl Fn(usize) -> f32) {
        // `to` may be the same slot.
        let mut listed = [0u32; RUN];
        listed[..self.rows].copy_from_slice(bytemuck::cast_slice(self.column(rows)));
        self.padded(to).iter_mut().zip(&listed).for_each(|(x, &row)| *x = read(row as usize));
    }

    #[inline(always)]
    fn map<const N: usize>(&mut self, to: usize, from: [usize; N], function: impl Fn([f32; N]) -> f32) {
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
    fn unary(&mut self, unary: Unary, to: usize, from: usize) {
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
    fn binary(&mut self, binary: Binary, to: usize, from: [usize; 2]) {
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
    fn totals(&mut self, slot: usize) -> Totals {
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
