//! A pass as stages: layers one by one, and all the row maths between two of them as one program.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use troupe_kernels::rows::{Maths, Place, RowProgram, Source, Step};
use troupe_kernels::{Affine, Convolution, Picture, Window};

use crate::node::{Op, in_order};
use crate::plan::{Pass, SCALARS, Write};
use crate::{Parameters, Plan, Var, derivative};

/// Memory that a stage reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Binding {
    /// The block's list of rows.
    Listed,
    /// The block's matrix that comes after so many columns of others.
    Scratch(usize),
    Column(usize),
    /// From an offset on.
    Weights(Parameters, usize),
}

/// Where a value lies that is kept as a matrix.
#[derive(Clone, Copy)]
pub(super) struct Home {
    pub binding: Binding,
    pub start: usize,
    pub width: usize,
    pub stride: usize,
}

pub(super) enum Work {
    /// With the home of each input. That of an image is the home of its rows.
    Layer(Var, Vec<Home>),
    /// With the position of its program, and its buffers. The first is its own matrix, and then the written columns.
    Rows(usize, Vec<Binding>),
}

/// A stage reads only matrices that lie before its own.
pub(super) struct Stage {
    pub work: Work,
    pub first_column: usize,
    /// Whether it is the first to write its layer's part of the gradient.
    pub starts_gradient: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    pub stages: Vec<Stage>,
    pub programs: Vec<RowProgram>,
    /// Scratch words for each row.
    pub columns: usize,
    /// The columns that it writes, and their widths.
    pub written: Vec<(usize, usize)>,
    /// The parts of the gradient that a stage starts, in order.
    pub started: Vec<Range<usize>>,
    homes: HashMap<Var, Home>,
}

/// The part of the gradient that it writes.
fn gradient_part(var: Var) -> Option<Range<usize>> {
    match *var.op() {
        Op::WeightGradient(layer) => Some(layer.whole()),
        Op::FilterGradient(convolution) => Some(convolution.layer.whole()),
        Op::RecurrenceGradient { core, .. } => Some(core.layer.whole()),
        _ => None,
    }
}

/// Whether it comes from an operation on whole matrices, or is a part of such a value.
fn is_matrix(var: Var) -> bool {
    match var.op() {
        Op::Maths(Maths::Slice(_)) | Op::Detach => is_matrix(var.inputs()[0]),
        Op::Maths(_) | Op::Share | Op::Look(_) | Op::Scalar(_) | Op::Statistic { .. } | Op::Parameter { .. } => false,
        _ => true,
    }
}

impl Schedule {
    pub fn new(plan: &Plan, pass: &Pass) -> Self {
        let mut roots: Vec<Var> = pass.writes.iter().map(|write| write.value).chain(pass.summaries.clone()).collect();
        roots.extend(pass.loss.iter().flat_map(|loss| derivative::gradient(loss.value, loss.parameters)));
        let order = in_order(&roots);
        // The layers of each phase run before its row maths, and after the row maths of the phase before.
        let mut phases: HashMap<Var, usize> = HashMap::new();
        for &var in &order {
            let after = |input: &Var| phases[input] + usize::from(is_matrix(var) && !is_matrix(*input));
            phases.insert(var, var.inputs().iter().map(after).max().unwrap_or(0));
        }
        let layers =
            |phase: usize| order.iter().copied().filter(|&var| is_matrix(var) && phases[&var] == phase).collect();
        let outputs = &roots[..pass.writes.len() + pass.summaries.len()];
        let output_phase = outputs.iter().map(|var| phases[var]).max();

        let written = pass.writes.iter().map(|write| (write.column, plan.columns[write.column].width)).collect();
        let mut schedule = Self { written, ..Self::default() };
        schedule.written.dedup();
        for phase in 0..=phases.values().copied().max().unwrap_or(0) {
            let (now, next): (Vec<Var>, Vec<Var>) = (layers(phase), layers(phase + 1));
            now.into_iter().for_each(|var| schedule.add_layer(var));
            let mut wanted = Vec::new();
            for &input in next.iter().flat_map(|var| var.inputs()) {
                if !is_matrix(input) && !schedule.homes.contains_key(&input) && !wanted.contains(&input) {
                    wanted.push(input);
                }
            }
            if output_phase == Some(phase) {
                schedule.add_program(&wanted, &pass.writes, &pass.summaries);
            } else if !wanted.is_empty() {
                schedule.add_program(&wanted, &[], &[]);
            }
        }
        schedule
    }

    fn add_layer(&mut self, var: Var) {
        let inputs: Vec<Home> = var.inputs().iter().map(|input| self.homes[input]).collect();
        let width = var.width();
        let own = Home { binding: Binding::Scratch(self.columns), start: 0, width, stride: width };
        let (home, columns) = match *var.op() {
            Op::Listed => (Home { binding: Binding::Listed, ..own }, None),
            Op::Frames { .. } => (inputs[0], None),
            Op::Detach | Op::State => (Home { width, ..inputs[0] }, None),
            Op::Maths(Maths::Slice(start)) => (Home { start: inputs[0].start + start, width, ..inputs[0] }, None),
            // The rest of an `Unrolled`, and of an `UnrolledGradients`, follow the value.
            Op::Recurrence { core, .. } => {
                (Home { stride: core.state_width(), ..own }, Some(2 * core.state_width() + 2 * core.gate_width()))
            }
            Op::RecurrenceGradient { core, .. } => (own, Some(2 * core.gate_width() + core.state_width())),
            Op::Custom(_) => panic!("a custom network needs the candle engine"),
            _ => (own, Some(width)),
        };
        self.homes.insert(var, home);
        if let Some(columns) = columns {
            let is_new = |own: &Range<usize>| {
                self.layers().filter_map(gradient_part).all(|other| other.end <= own.start || own.end <= other.start)
            };
            let started = gradient_part(var).filter(|own| matches!(var.op(), Op::WeightGradient(_)) && is_new(own));
            let starts_gradient = started.is_some();
            self.started.extend(started);
            self.started.sort_by_key(|part| part.start);
            self.stages.push(Stage { work: Work::Layer(var, inputs), first_column: self.columns, starts_gradient });
            self.columns += columns;
        }
    }

    /// Row maths that an earlier program has done is done again, unless a layer wanted its result.
    fn add_program(&mut self, wanted: &[Var], writes: &[Write], summaries: &[Var]) {
        let own = Binding::Scratch(self.columns);
        let bindings =
            [own].into_iter().chain(self.written.iter().map(|&(column, _)| Binding::Column(column))).collect();
        let mut lowering =
            Lowering { homes: &self.homes, bindings, steps: HashMap::new(), program: RowProgram::default() };
        let stride = wanted.iter().map(|var| var.width()).sum();
        let mut homes = Vec::new();
        let mut start = 0;
        for &var in wanted {
            let step = lowering.step(var);
            lowering.program.writes.push((step, Place { buffer: 0, offset: start, stride }));
            homes.push((var, Home { binding: own, start, width: var.width(), stride }));
            start += var.width();
        }
        for &Write { value, column, offset } in writes {
            let step = lowering.step(value);
            let buffer = lowering.bind(Binding::Column(column));
            lowering.program.writes.push((step, Place { buffer, offset, stride: self.written[buffer - 1].1 }));
        }
        lowering.program.summaries = summaries.iter().map(|&var| lowering.step(var)).collect();
        let Lowering { bindings, program, .. } = lowering;
        self.stages.push(Stage {
            work: Work::Rows(self.programs.len(), bindings),
            first_column: self.columns,
            starts_gradient: false,
        });
        self.programs.push(program);
        self.homes.extend(homes);
        self.columns += stride;
    }

    pub fn layers(&self) -> impl Iterator<Item = Var> {
        self.stages.iter().filter_map(|stage| if let Work::Layer(var, _) = stage.work { Some(var) } else { None })
    }

    /// The layers that have weights.
    pub fn affines(&self) -> impl Iterator<Item = (Parameters, Affine)> {
        self.layers().filter_map(|var| match *var.op() {
            Op::Dense { parameters, layer, .. } => Some((parameters, layer)),
            Op::Convolution { parameters, convolution } => Some((parameters, convolution.layer)),
            Op::Recurrence { parameters, core } => Some((parameters, core.layer)),
            _ => None,
        })
    }

    /// Those of them that must stay in f32, since `can_round` refuses them or they read a column's own numbers.
    ///
    /// An observation may differ from the next by less than bf16 can tell. It tells all bytes of an image apart.
    pub fn exact_layers(&self, can_round: impl Fn(Affine, Option<Window>) -> bool) -> Vec<(Parameters, Affine)> {
        let mut raw = HashSet::new();
        let mut exact = Vec::new();
        for var in in_order(&self.layers().collect::<Vec<_>>()) {
            let (parameters, layer, window) = match *var.op() {
                Op::Dense { parameters, layer, .. } => (parameters, layer, None),
                Op::Convolution { parameters, convolution } => {
                    (parameters, convolution.layer, Some(convolution.window))
                }
                Op::Recurrence { parameters, core } => (parameters, core.layer, None),
                Op::Frames { .. } => continue,
                ref op => {
                    let is_raw = matches!(op, Op::Gather { .. } | Op::Look(_));
                    raw.extend((is_raw || var.inputs().iter().any(|input| raw.contains(input))).then_some(var));
                    continue;
                }
            };
            exact.extend((raw.contains(&var.inputs()[0]) || !can_round(layer, window)).then_some((parameters, layer)));
        }
        exact
    }

    pub fn convolutions(&self) -> impl Iterator<Item = (Convolution, Option<Picture>)> {
        self.layers().filter_map(|var| {
            let Op::Convolution { convolution, .. } = *var.op() else { return None };
            Some((
                convolution,
                if let Op::Frames { picture, .. } = *var.inputs()[0].op() { Some(picture) } else { None },
            ))
        })
    }
}

/// All that a device must compile for these.
pub(super) fn sources(schedules: &[Schedule]) -> (Vec<&RowProgram>, Vec<(Convolution, Option<Picture>)>) {
    let programs = schedules.iter().flat_map(|schedule| &schedule.programs);
    (programs.collect(), schedules.iter().flat_map(Schedule::convolutions).collect())
}

/// From values to the steps of one program.
struct Lowering<'a> {
    homes: &'a HashMap<Var, Home>,
    bindings: Vec<Binding>,
    steps: HashMap<Var, usize>,
    program: RowProgram,
}

impl Lowering<'_> {
    fn bind(&mut self, binding: Binding) -> usize {
        self.bindings.iter().position(|&known| known == binding).unwrap_or_else(|| {
            self.bindings.push(binding);
            self.bindings.len() - 1
        })
    }

    fn read(&mut self, binding: Binding, offset: usize, stride: usize) -> Source {
        Source::Read(Place { buffer: self.bind(binding), offset, stride })
    }

    fn step(&mut self, var: Var) -> usize {
        if let Some(&step) = self.steps.get(&var) {
            return step;
        }
        let home = self.homes.get(&var);
        let source = match (home, var.op()) {
            (_, Op::Frames { .. }) => panic!("only a convolution reads an image"),
            (Some(home), _) => self.read(home.binding, home.start, home.stride),
            (_, Op::Detach) => return self.step(var.inputs()[0]),
            (_, &Op::Maths(maths)) => Source::Maths(maths),
            (_, Op::Share) => Source::Share,
            (_, Op::Look(column)) => {
                Source::Look { buffer: self.bind(Binding::Column(column.id)), is_bytes: column.is_bytes }
            }
            (_, &Op::Scalar(offset)) => self.read(Binding::Column(SCALARS), offset, 0),
            (_, &Op::Parameter { parameters, offset }) => self.read(Binding::Weights(parameters, offset), 0, 0),
            (_, &Op::Statistic { totals, index, statistic }) => {
                Source::Statistic { buffer: self.bind(Binding::Column(totals.id)), index, statistic }
            }
            (_, op) => unreachable!("{op:?} is a layer, and has run before any maths that reads it"),
        };
        let inputs = var.inputs().iter().filter(|_| home.is_none()).map(|&input| self.step(input)).collect();
        self.program.steps.push(Step { source, inputs, width: var.width() });
        self.steps.insert(var, self.program.steps.len() - 1);
        self.program.steps.len() - 1
    }
}
