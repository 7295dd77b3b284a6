//! The engine whose parameters live in another process, which `python/troupe/_host/trainer/worker.py` is.
//!
//! Columns, scalars and the choice of rows stay here, with every pass that needs no parameters.

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use serde_json::{Value, json};
use troupe_common::seed::Rng;
use troupe_kernels::{Courier, Later};

use crate::candle::{BLOCK, Found};
use crate::derivative::owner;
use crate::node::in_order;
use crate::plan::{Action, Pass, Step};
use crate::{
    Candle, CandleDevice, Column, Delivery, Engine, Listing, Parameters, Plan, Scalar, Scalars, Selection, Task, Var,
    Vector,
};

/// Sends a request with its arrays, and gives the numbers that come back.
pub type Ask = Box<dyn Fn(&Value, &[&[u8]]) -> Result<Vec<f32>>>;

pub struct Remote {
    host: Candle,
    plan: Plan,
    /// For each pass that the other process runs, what it is to be sent.
    given: Vec<Option<Vec<Var>>>,
    ask: Ask,
    /// Seeds the dropout of each step.
    seeds: Rng,
}

fn outputs(pass: &Pass) -> impl Iterator<Item = Var> {
    pass.writes.iter().map(|write| write.value).chain(pass.summaries.iter().copied())
}

impl Remote {
    pub fn new(plan: &Plan, ask: Ask) -> Result<Self> {
        let mut given = Vec::new();
        let mut passes = Vec::new();
        for pass in &plan.passes {
            let roots: Vec<Var> = outputs(pass).chain(pass.loss.map(|loss| loss.value)).collect();
            if in_order(&roots).into_iter().all(|var| owner(var).is_none()) {
                given.push(None);
                passes.push(Value::Null);
                continue;
            }
            let mut listing = Listing::default();
            let roots: Vec<usize> = roots.into_iter().map(|root| listing.add(root)).collect();
            let trains = pass.loss.map(|loss| loss.parameters.0);
            passes.push(json!({ "nodes": listing.nodes, "outputs": roots, "trains": trains }));
            given.push(Some(listing.given));
        }
        let modules: Vec<_> = plan.modules.iter().map(|(parameters, module)| (parameters.0, module)).collect();
        ask(&json!({ "do": "plan", "shapes": plan.shapes, "passes": passes, "modules": modules }), &[])?;
        let host = Candle::new(CandleDevice::Cpu, &Plan { shapes: Vec::new(), ..plan.clone() }, None)?;
        Ok(Self { host, plan: plan.clone(), given, ask, seeds: Rng(0) })
    }

    /// A minibatch goes whole, since batch normalisation lets its rows meet.
    fn pass(&mut self, number: usize, listed: &[u32], length: usize) -> Result<()> {
        let pass = &self.plan.passes[number];
        let Some(given) = &self.given[number] else { return self.host.pass(pass, listed, length) };
        let (listed, length) = if pass.is_scalar { (&[0][..], 1) } else { (listed, length) };
        let mut found = Found::new(pass);
        for block in listed.chunks(if pass.loss.is_some() { listed.len() } else { BLOCK.next_multiple_of(length) }) {
            let arrays = self.host.given(given, block)?;
            // A pass with no loss leaves the stream as it is, so that dropout does not depend on how many there are.
            let aside = || Rng(self.seeds.0 ^ ((number as u64) << 32 | u64::from(block[0]))).next_u64();
            let seed = if pass.loss.is_some() { self.seeds.next_u64() } else { aside() } >> 1;
            let request = json!({ "do": "run", "number": number, "rows": block.len(), "length": length, "seed": seed });
            let numbers = (self.ask)(&request, &arrays.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
            let width: usize = outputs(pass).map(Var::width).sum();
            ensure!(numbers.len() == block.len() * width + 1, "PyTorch's reply has the wrong size");
            let (norm, mut rest) = numbers.split_last().expect("it was just counted");
            let results =
                outputs(pass).map(|var| rest.split_off(..block.len() * var.width()).unwrap_or_default().to_vec());
            self.host.keep(pass, block[0], results.collect(), &mut found);
            found.squares = f64::from(*norm).powi(2);
        }
        self.host.conclude(pass, &found);
        Ok(())
    }
}

fn vector_name(vector: Vector) -> Value {
    match vector {
        Vector::Values => "values".into(),
        Vector::Gradient => "gradient".into(),
        Vector::Moment { optimiser, which } => format!("{} {optimiser}", ["first", "second"][which]).into(),
    }
}

impl Engine for Remote {
    fn keeps_rows_apart(&self) -> bool {
        false
    }

    fn courier(&self) -> Courier {
        self.host.courier()
    }

    fn reserve(&mut self, column: Column, rows: usize) -> Result<()> {
        self.host.reserve(column, rows)
    }

    fn write(&mut self, column: Column, bytes: &[u8]) -> Result<()> {
        self.host.write(column, bytes)
    }

    fn unpack(&mut self, deliveries: &[Delivery]) -> Result<()> {
        self.host.unpack(deliveries)
    }

    fn read(&self, column: Column, to: &mut [f32]) -> Result<()> {
        self.host.read(column, to)
    }

    fn write_scalars(&mut self, scalars: &Scalars) {
        self.host.write_scalars(scalars);
    }

    fn read_scalars(&self, scalars: &mut Scalars) -> Result<()> {
        self.host.read_scalars(scalars)
    }

    fn peek(&self, scalar: Scalar) -> Option<f32> {
        self.host.peek(scalar)
    }

    fn load(&mut self, Parameters(set): Parameters, vector: Vector, values: &[f32]) -> Result<()> {
        (self.ask)(&json!({ "do": "load", "number": set, "vector": vector_name(vector) }), &[cast_slice(values)])
            .map(drop)
    }

    fn fetch(&self, Parameters(set): Parameters, vector: Vector) -> Result<Later<Vec<f32>>> {
        (self.ask)(&json!({ "do": "fetch", "number": set, "vector": vector_name(vector) }), &[]).map(Later::now)
    }

    fn shuffle(&mut self, key: u64, sequences: usize) {
        self.seeds = Rng(key);
        self.host.shuffle(key, sequences);
    }

    fn run(&mut self, task: Task, selection: Selection) -> Result<()> {
        let actions = self.plan.tasks[task.0].clone();
        let listed = self.host.list(selection, actions.length);
        for action in actions.all {
            match action {
                Action::Pass(pass) => self.pass(pass, &listed, actions.length)?,
                Action::Follow { follower, leader, share } => {
                    (self.ask)(
                        &json!({ "do": "follow", "number": follower.0, "leader": leader.0, "share": share }),
                        &[],
                    )?;
                }
                Action::Adam(Step { parameters: Parameters(set), optimiser, start, end, fields, muon }) => {
                    let request = json!({
                        "do": "descend", "number": set, "optimiser": optimiser, "start": start, "end": end,
                        "muon_factor": muon.map(troupe_kernels::MuonMatrix::rate_factor),
                    });
                    (self.ask)(&request, &[bytemuck::bytes_of(&self.host.adam_step(fields))])?;
                }
            }
        }
        Ok(())
    }
}
