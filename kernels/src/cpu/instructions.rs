//! From a row program's steps to instructions on single columns.
//!
//! Each column of each value has a slot of its own, which makes slicing, joining and repeating free.

use std::array::from_fn;

use crate::rows::{Binary, Maths, Place, Reduction, RowProgram, Source, Statistic, Unary, transposed};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    Constant(f32),
    Share,
    Statistic {
        buffer: usize,
        index: usize,
        statistic: Statistic,
    },
    Read(Place),
    Look {
        place: Place,
        is_bytes: bool,
    },
    Unary(Unary),
    Binary(Binary),
    /// Additions that each add to the sum of the one before.
    Sum,
    Select,
    Write(Place),
    Summarise(usize),
}

/// On single columns. Until slots are given out, each number is that of the instruction which made the column.
#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub operation: Operation,
    pub inputs: [usize; 3],
    input_count: usize,
    pub output: usize,
}

pub(super) struct Compiler {
    pub instructions: Vec<Instruction>,
    pub slots: usize,
}

impl Compiler {
    pub fn new(source: &RowProgram) -> Self {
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
}
