//! The engine of troupe's own kernels, on a CPU or a GPU.

mod block;
mod layout;
mod pass;
mod schedule;

use std::collections::HashMap;

use anyhow::Result;
use troupe_common::say;
use troupe_kernels::{
    AdamStep, Affine, Buffer, Convolution, Courier, Cursor, Kernels, Later, MuonMatrix, OutOfMemory, Picture, Weights,
};

use self::block::Scratch;
use self::layout::Layout;
use self::pass::{Compiled, Cut};
use self::schedule::Schedule;
use crate::plan::{Action, Actions, SCALARS, Step};
use crate::{Column, Delivery, Engine, Parameters, Plan, Scalar, Scalars, Selection, Task, Vector};

const MOST_LANES: usize = 16;

/// Every buffer. Those that go with parameters are by their number.
struct Memory<K: Kernels> {
    columns: Vec<K::Buffer>,
    weights: Vec<Weights<K>>,
    layouts: Vec<Layout>,
    /// Each lane's. The first becomes their sum.
    gradients: Vec<Vec<K::Buffer>>,
    /// Each Adam's.
    moments: Vec<Vec<[K::Buffer; 2]>>,
    /// One for each thread.
    scratch: Vec<Scratch<K>>,
    listed: K::Buffer,
    cursor: K::Buffer,
    muon_spare: K::Buffer,
    /// The most rows in a block, once a GPU's memory has run out.
    most_rows: usize,
}

impl<K: Kernels> Memory<K> {
    fn parameter_words(&self) -> usize {
        let moments = self.moments.iter().flatten().map(|[first, _]| 3 * first.words().len());
        self.weights.iter().map(|weights| weights.flat.words().len()).chain(moments).sum()
    }

    fn descend(
        &mut self,
        kernels: &K,
        Step { parameters: Parameters(number), optimiser, start, end, fields, muon }: Step,
    ) {
        let Self { columns, weights, layouts, gradients, moments, muon_spare, .. } = self;
        let part = layouts[number].place(start)..layouts[number].place(end - 1) + 1;
        let step = columns[SCALARS].words().part(fields.0..fields.0 + size_of::<AdamStep>() / 4);
        let gradient = gradients[number][0].words().part(part.clone());
        let [first, second] = moments[number][optimiser].each_mut().map(|moment| moment.words_mut().part(part.clone()));
        let weights = weights[number].flat.words_mut().part(part);
        match muon {
            Some(shape) => kernels.muon(step, shape, gradient, [first, weights, muon_spare.words_mut()]),
            None => kernels.adam(step, gradient, [first, second], weights),
        }
    }
}

/// What running a task changes.
struct Machine<K: Kernels> {
    memory: Memory<K>,
    passes: Vec<Compiled<K>>,
    /// The layers of each set of parameters that some pass runs.
    layers: Vec<Vec<Affine>>,
}

pub struct Native<K: Kernels> {
    /// They hold buffers' addresses, so all go when any buffer does. `None` is for a task that has run once.
    recordings: HashMap<(Task, Selection), Option<K::Recording>>,
    machine: Machine<K>,
    tasks: Vec<Actions>,
    /// For each task, the sequences that it was last prepared for, and how its passes were cut.
    prepared: Vec<Option<(usize, Vec<Cut>)>>,
    kernels: K,
    has_told_of_split: bool,
}

fn schedules(plan: &Plan) -> Vec<Schedule> {
    plan.passes.iter().map(|pass| Schedule::new(plan, pass)).collect()
}

/// The sources that a GPU would compile for this plan: the plain kernels', and the fused ones'.
pub fn cuda_sources(plan: &Plan) -> [String; 2] {
    let schedules = schedules(plan);
    let (programs, convolutions) = schedule::sources(&schedules);
    [troupe_kernels::cuda::source(&programs, &convolutions), troupe_kernels::cuda::fused_source(&programs)]
}

/// Each convolution that this plan runs, with the picture that it reads if it is a first layer.
pub fn convolutions(plan: &Plan) -> Vec<(Convolution, Option<Picture>)> {
    schedule::sources(&schedules(plan)).1
}

impl<K: Kernels> Native<K> {
    pub fn new(mut kernels: K, plan: &Plan) -> Result<Self> {
        let schedules = schedules(plan);
        let (programs, convolutions) = schedule::sources(&schedules);
        let mut programs = kernels.compile(&programs, &convolutions)?.into_iter();
        let mut layers = vec![Vec::new(); plan.shapes.len()];
        for (parameters, layer) in schedules.iter().flat_map(Schedule::affines) {
            if !layers[parameters.0].contains(&layer) {
                layers[parameters.0].push(layer);
            }
        }
        let can_round = |layer, window| kernels.rounds(layer, window);
        let exact: Vec<_> = schedules.iter().flat_map(|schedule| schedule.exact_layers(can_round)).collect();
        let mut passes = Vec::new();
        for (pass, schedule) in plan.passes.iter().zip(schedules) {
            let own = programs.by_ref().take(schedule.programs.len()).collect();
            passes.push(Compiled::new(&kernels, pass.clone(), schedule, own)?);
        }
        let muon_words = plan.tasks.iter().flat_map(|task| &task.all).filter_map(|action| match action {
            Action::Adam(step) => step.muon.map(MuonMatrix::spare_words),
            _ => None,
        });
        let mut memory = Memory {
            muon_spare: kernels.alloc(muon_words.max().unwrap_or(0))?,
            columns: plan.columns.iter().map(|_| kernels.alloc(0)).collect::<Result<_>>()?,
            weights: Vec::new(),
            layouts: Vec::new(),
            gradients: Vec::new(),
            moments: Vec::new(),
            scratch: Vec::new(),
            listed: kernels.alloc(0)?,
            cursor: kernels.alloc(Cursor::WORDS)?,
            most_rows: usize::MAX,
        };
        for column in plan.fixed_columns() {
            memory.columns[column.id] = kernels.alloc(column.width)?;
        }
        for parameters in (0..plan.shapes.len()).map(Parameters) {
            // A target network must lie as its leader does, whichever of its layers run.
            let alike = plan.shapes.iter().zip(&layers).filter(|(shapes, _)| **shapes == plan.shapes[parameters.0]);
            let all_layers: Vec<Affine> = alike.flat_map(|(_, own)| own).copied().collect();
            let mut layout = Layout::new(plan.len(parameters), &all_layers, K::ALIGNMENT);
            layout.rounded.extend(layers[parameters.0].iter().filter(|&&layer| !exact.contains(&(parameters, layer))));
            let len = layout.len();
            memory.layouts.push(layout);
            let trained = if plan.is_trained(parameters) { len } else { 0 };
            memory
                .weights
                .push(Weights { flat: kernels.alloc(len)?, packed: kernels.alloc(if K::PACKS { len } else { 0 })? });
            memory.gradients.push(vec![kernels.alloc(trained)?]);
            let moments = |_| Ok([kernels.alloc(len)?, kernels.alloc(len)?]);
            memory.moments.push((0..plan.optimisers(parameters)).map(moments).collect::<Result<_>>()?);
        }
        let machine = Machine { memory, passes, layers };
        let (tasks, prepared) = (plan.tasks.clone(), vec![None; plan.tasks.len()]);
        Ok(Self { recordings: HashMap::new(), machine, tasks, prepared, kernels, has_told_of_split: false })
    }

    /// Frees the scratch, which may have taken all of a device's spare memory.
    fn give_way(&mut self) {
        self.recordings.clear();
        self.machine.memory.scratch.clear();
        self.prepared.fill(None);
    }

    /// Cuts each pass of the task, and makes every buffer that they need, since a capture cannot.
    fn prepare(&mut self, task: Task, sequences: usize) -> Result<Vec<Cut>> {
        let Machine { memory, passes, .. } = &mut self.machine;
        let (kernels, actions) = (&self.kernels, &self.tasks[task.0]);
        let had = memory.scratch.first().map(|own| [own.matrices.words().len(), own.spare.words().len()]);
        let mut needed = had.unwrap_or_default();
        let mut cuts = Vec::new();
        for &action in &actions.all {
            let Action::Pass(pass) = action else { continue };
            let cut = passes[pass].cut(kernels.capacity(), memory, sequences, actions.length);
            passes[pass].add_lanes(kernels, memory, cut.lanes)?;
            needed.iter_mut().zip(passes[pass].scratch_words(cut)).for_each(|(all, own)| *all = own.max(*all));
            let is_split =
                kernels.capacity().memory.is_some() && passes[pass].pass.loss.is_some() && cut.block_rows < cut.rows;
            if is_split && memory.most_rows == usize::MAX && !std::mem::replace(&mut self.has_told_of_split, true) {
                say::note(format_args!(
                    "a minibatch of {} steps does not fit in the GPU's memory, so it is split in {} and the gradients are summed",
                    cut.rows,
                    cut.rows.div_ceil(cut.block_rows)
                ));
            }
            cuts.push(cut);
        }
        if memory.listed.words().len() < sequences * actions.length {
            self.recordings.clear();
            memory.listed = kernels.alloc(sequences * actions.length)?;
        }
        if had != Some(needed) {
            self.recordings.clear();
            self.prepared.fill(None);
            memory.scratch.clear();
            let scratch = |_| Ok(Scratch { matrices: kernels.alloc(needed[0])?, spare: kernels.alloc(needed[1])? });
            memory.scratch = (0..kernels.capacity().threads.min(MOST_LANES)).map(scratch).collect::<Result<_>>()?;
        }
        Ok(cuts)
    }

    /// `done` counts the parts that have really run, so that another try goes on from the one that failed.
    fn try_to_run(&mut self, task: Task, selection: Selection, done: &mut usize) -> Result<()> {
        if self.prepared[task.0].as_ref().is_none_or(|(sequences, _)| *sequences != selection.count()) {
            self.prepared[task.0] = Some((selection.count(), self.prepare(task, selection.count())?));
        }
        let (kernels, actions) = (&self.kernels, &self.tasks[task.0]);
        let (_, cuts) = self.prepared[task.0].as_ref().expect("it was just prepared");
        // The first run is not captured, since cuBLAS may load code or allocate for a shape that is new to it.
        if kernels.can_record() && self.recordings.insert((task, selection), None).is_some() {
            match kernels.record(|| self.machine.perform(kernels, actions, cuts, selection, &mut 0)) {
                Ok(recording) => {
                    kernels.replay(&recording);
                    self.recordings.insert((task, selection), Some(recording));
                    return Ok(());
                }
                Err(why) => say::warning(format_args!(
                    "{why}. The run goes on without graphs, more slowly and with the same results\n  \
                     fix: update the driver and cuBLAS, or set train.graphs = false"
                )),
            }
        }
        self.machine.perform(kernels, actions, cuts, selection, done)
    }

    /// The rows in the task's largest block that could be smaller.
    fn largest_block(&self, task: Task, selection: Selection) -> Option<usize> {
        let (Machine { memory, passes, .. }, actions) = (&self.machine, &self.tasks[task.0]);
        let cuts = actions.all.iter().filter_map(|action| match action {
            Action::Pass(pass) => {
                Some(passes[*pass].cut(self.kernels.capacity(), memory, selection.count(), actions.length))
            }
            Action::Adam(..) | Action::Follow { .. } => None,
        });
        cuts.filter(|cut| cut.block_rows > cut.length).map(|cut| cut.block_rows).max()
    }
}

impl<K: Kernels> Machine<K> {
    fn perform(
        &mut self,
        kernels: &K,
        actions: &Actions,
        cuts: &[Cut],
        selection: Selection,
        done: &mut usize,
    ) -> Result<()> {
        if *done == 0 {
            let listed = self.memory.listed.words_mut().part(0..selection.count() * actions.length);
            match selection {
                Selection::Range { first, .. } => kernels.count(first, listed),
                Selection::Shuffled(_) => kernels.draw(self.memory.cursor.words_mut(), actions.length, listed),
                Selection::Again(_) => {}
            }
            *done = 1;
        }
        let mut cuts = cuts.iter();
        for (position, &action) in actions.all.iter().enumerate() {
            let cut = if matches!(action, Action::Pass(_)) { cuts.next() } else { None };
            if position + 1 < *done {
                continue;
            }
            match action {
                Action::Pass(pass) => {
                    let pass = &mut self.passes[pass];
                    let first_row = match selection {
                        Selection::Range { first, .. } => first,
                        _ if pass.pass.is_scalar || pass.pass.writes.is_empty() => 0,
                        _ => panic!("only a range of rows is written"),
                    };
                    pass.run(kernels, &mut self.memory, *cut.expect("each pass is cut"), first_row);
                }
                Action::Adam(step) => {
                    self.memory.descend(kernels, step);
                    let next = actions.all.get(position + 1);
                    if !matches!(next, Some(Action::Adam(next)) if next.parameters == step.parameters) {
                        self.pack(kernels, step.parameters);
                    }
                }
                Action::Follow { follower, leader, share } => {
                    let [to, from] =
                        self.memory.weights.get_disjoint_mut([follower.0, leader.0]).expect("they are two");
                    kernels.blend(share, from.flat.words(), to.flat.words_mut());
                    // Where both have the same layers, that is quicker than packing again, and gives the same bits.
                    let is_exact = [follower, leader].iter().all(|set| self.memory.layouts[set.0].rounded.is_empty());
                    if K::PACKS
                        && is_exact
                        && self.layers[follower.0].iter().all(|own| self.layers[leader.0].contains(own))
                    {
                        kernels.blend(share, from.packed.words(), to.packed.words_mut());
                    } else {
                        self.pack(kernels, follower);
                    }
                }
            }
            kernels.check()?;
            *done += 1;
        }
        Ok(())
    }

    fn pack(&mut self, kernels: &K, Parameters(number): Parameters) {
        let Memory { weights, layouts, .. } = &mut self.memory;
        self.layers[number].iter().for_each(|&layer| kernels.pack(layouts[number].layer(layer), &mut weights[number]));
    }
}

impl<K: Kernels> Engine for Native<K> {
    fn keeps_rows_apart(&self) -> bool {
        K::KEEPS_ROWS_APART
    }

    fn courier(&self) -> Courier {
        self.kernels.courier()
    }

    fn reserve(&mut self, column: Column, rows: usize) -> Result<()> {
        let words = |rows: usize| (rows * column.row_bytes()).div_ceil(4);
        if self.machine.memory.columns[column.id].words().len() < words(rows) {
            self.give_way();
            let buffer = &mut self.machine.memory.columns[column.id];
            *buffer = self.kernels.alloc(0)?;
            *buffer = self.kernels.alloc(words(rows + rows / 32))?;
        }
        Ok(())
    }

    fn write(&mut self, column: Column, bytes: &[u8]) -> Result<()> {
        if 4 * self.machine.memory.columns[column.id].words().len() < bytes.len() {
            self.reserve(column, bytes.len() / column.row_bytes())?;
        }
        self.kernels.upload(bytes, self.machine.memory.columns[column.id].words_mut());
        Ok(())
    }

    fn unpack(&mut self, deliveries: &[Delivery]) -> Result<()> {
        let deliveries: Vec<_> = deliveries.iter().map(Delivery::in_bytes).collect();
        self.kernels.unpack(&deliveries, &mut self.machine.memory.columns)
    }

    fn read(&self, column: Column, to: &mut [f32]) -> Result<()> {
        self.kernels.download(self.machine.memory.columns[column.id].words(), to)
    }

    fn write_scalars(&mut self, scalars: &Scalars) {
        self.kernels.upload(bytemuck::cast_slice(&scalars.0), self.machine.memory.columns[SCALARS].words_mut());
    }

    fn read_scalars(&self, scalars: &mut Scalars) -> Result<()> {
        self.kernels.download(self.machine.memory.columns[SCALARS].words(), &mut scalars.0)
    }

    fn peek(&self, scalar: Scalar) -> Option<f32> {
        let mut value = [0.0];
        let is_near = self.kernels.capacity().memory.is_none();
        let words = self.machine.memory.columns[SCALARS].words().skip(scalar.0);
        (is_near && self.kernels.download(words, &mut value).is_ok()).then_some(value[0])
    }

    fn load(&mut self, parameters: Parameters, vector: Vector, values: &[f32]) -> Result<()> {
        let memory = &mut self.machine.memory;
        let buffer = match vector {
            Vector::Values => &mut memory.weights[parameters.0].flat,
            Vector::Gradient => &mut memory.gradients[parameters.0][0],
            Vector::Moment { optimiser, which } => &mut memory.moments[parameters.0][optimiser][which],
        };
        let values = memory.layouts[parameters.0].spread(values);
        assert_eq!(values.len(), buffer.words().len());
        self.kernels.upload(bytemuck::cast_slice(&values), buffer.words_mut());
        if vector == Vector::Values {
            self.machine.pack(&self.kernels, parameters);
        }
        self.kernels.check()
    }

    fn fetch(&self, Parameters(number): Parameters, vector: Vector) -> Result<Later<Vec<f32>>> {
        let memory = &self.machine.memory;
        let buffer = match vector {
            Vector::Values => &memory.weights[number].flat,
            Vector::Gradient => &memory.gradients[number][0],
            Vector::Moment { optimiser, which } => &memory.moments[number][optimiser][which],
        };
        let (fetched, layout) = (self.kernels.fetch(buffer.words())?, memory.layouts[number].clone());
        Ok(if layout.has_gaps() { Later::new(move || Ok(layout.gather(fetched.get()?))) } else { fetched })
    }

    fn shuffle(&mut self, key: u64, sequences: usize) {
        self.kernels.upload(bytemuck::bytes_of(&Cursor::new(key, sequences)), self.machine.memory.cursor.words_mut());
    }

    /// Not all of a card that seems free can be had, so a task that runs out is run again on half the rows.
    fn run(&mut self, task: Task, selection: Selection) -> Result<()> {
        if let Some(Some(recording)) = self.recordings.get(&(task, selection)) {
            self.kernels.replay(recording);
            return Ok(());
        }
        let mut done = 0;
        loop {
            let Err(error) = self.try_to_run(task, selection, &mut done) else { return Ok(()) };
            let Some(rows) = self.largest_block(task, selection).filter(|_| error.is::<OutOfMemory>()) else {
                return Err(error);
            };
            self.give_way();
            if std::mem::replace(&mut self.machine.memory.most_rows, rows / 2) == usize::MAX {
                say::warning(
                    "the GPU ran out of memory, so fewer rows are taken at a time. This run will not repeat bit for bit\n  \
                     fix: for one that does, free the card, or set train.gpu_memory to what is free",
                );
            }
        }
    }
}
