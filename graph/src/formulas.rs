//! Formulas as data: row maths on symbols, which can be stored, read back with every width checked, and filled in.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use troupe_kernels::rows::Maths;

use crate::Var;
use crate::node::{Op, in_order};

impl Var {
    /// Stands for a value that [`Var::filled`] will supply.
    pub fn symbol(name: &impl Serialize, inputs: &[Self], width: usize) -> Self {
        Self::new(Op::Symbol(serde_json::to_string(name).expect("a symbol is plain data")), inputs, width)
    }

    pub fn as_symbol<T: DeserializeOwned>(self) -> Option<T> {
        if let Op::Symbol(name) = self.op() { serde_json::from_str(name).ok() } else { None }
    }

    pub fn as_maths(self) -> Option<Maths> {
        if let Op::Maths(maths) = *self.op() { Some(maths) } else { None }
    }

    /// Whether it is a [`Var::discounted_sum`], which needs its rows in sequences.
    pub fn is_scan(self) -> bool {
        *self.op() == Op::Scan
    }

    /// The same formula with each symbol replaced by what `fill` makes of it and of its inputs, which are filled first.
    ///
    /// `known` has what has been filled so far. What it has is not looked into.
    pub fn filled(
        self,
        known: &mut HashMap<Self, Self>,
        fill: &mut dyn FnMut(Self, &[Self]) -> Result<Self>,
    ) -> Result<Self> {
        let mut waiting = vec![self];
        while let Some(&var) = waiting.last() {
            if known.contains_key(&var) {
                waiting.pop();
            } else if let Some(&input) = var.inputs().iter().find(|input| !known.contains_key(input)) {
                waiting.push(input);
            } else {
                let inputs: Vec<Self> = var.inputs().iter().map(|input| known[input]).collect();
                let filled = match var.op() {
                    Op::Symbol(_) => fill(var, &inputs)?,
                    op => Self::new(op.clone(), &inputs, var.width()),
                };
                assert_eq!(filled.width(), var.width(), "{:?} was filled with another width", var.op());
                known.insert(var, filled);
            }
        }
        Ok(known[&self])
    }
}

/// The most that formulas from outside the program may ask of it.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Over all operations, which each cost in proportion.
    pub columns: usize,
}

impl Limits {
    pub const OPERATIONS: usize = 20_000;
    /// Operations that each need the last. Engines follow such a chain by recursion.
    pub const DEPTH: usize = 500;

    pub fn check(self, roots: &[Var]) -> Result<()> {
        let mut depths: HashMap<Var, usize> = HashMap::new();
        let mut columns = 0usize;
        for var in in_order(roots) {
            let depth = 1 + var.inputs().iter().map(|input| depths[input]).max().unwrap_or(0);
            ensure!(depth <= Self::DEPTH, "over {} of its operations follow one another", Self::DEPTH);
            depths.insert(var, depth);
            columns = columns.saturating_add(var.width());
        }
        ensure!(depths.len() <= Self::OPERATIONS, "it has over {} operations", Self::OPERATIONS);
        ensure!(columns <= self.columns, "it computes over {} numbers for each row", self.columns);
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Maths(Maths),
    Detach,
    Symbol(serde_json::Value),
}

/// Each operation with the positions of its inputs, which come before it, and its width.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Formulas(Vec<(Kind, Vec<usize>, usize)>);

fn fits(maths: Maths, inputs: &[usize], width: usize) -> bool {
    match (maths, inputs) {
        (Maths::Constant(_), []) => width == 1,
        (Maths::Counting(period), []) => period > 0,
        (Maths::Unary(_), [_]) | (Maths::Binary(_), [_, _]) | (Maths::Select, [_, _, _]) => {
            inputs.iter().all(|&input| input == width)
        }
        (Maths::Reduce(_), [input]) => input.is_multiple_of(width),
        (Maths::Repeat, [input]) => width.is_multiple_of(*input),
        (Maths::Slice(start), [input]) => start.checked_add(width).is_some_and(|end| end <= *input),
        (Maths::Join, [_, _, ..]) => inputs.iter().sum::<usize>() == width,
        (Maths::Transpose(rows, columns), [input]) => {
            *input == width && rows.checked_mul(columns).is_some_and(|group| group > 0 && width.is_multiple_of(group))
        }
        _ => false,
    }
}

impl Formulas {
    /// With the position of each root. They must be made of symbols and row maths alone.
    pub fn of(roots: &[Var]) -> (Self, HashMap<Var, usize>) {
        let order = in_order(roots);
        let positions: HashMap<Var, usize> = order.iter().copied().zip(0..).collect();
        let operation = |var: &Var| {
            let kind = match var.op() {
                Op::Maths(maths) => Kind::Maths(*maths),
                Op::Detach => Kind::Detach,
                Op::Symbol(name) => Kind::Symbol(serde_json::from_str(name).expect("a symbol is JSON")),
                op => panic!("{op:?} cannot be stored"),
            };
            (kind, var.inputs().iter().map(|input| positions[input]).collect(), var.width())
        };
        (Self(order.iter().map(operation).collect()), positions)
    }

    /// The value at each position. `has_width` says whether a symbol may have this width. No symbol has inputs.
    pub fn read<T: Serialize + DeserializeOwned>(
        &self,
        limits: Limits,
        has_width: impl Fn(&T, usize) -> bool,
    ) -> Result<Vec<Var>> {
        ensure!(self.0.len() <= Limits::OPERATIONS, "it has over {} operations", Limits::OPERATIONS);
        let mut vars: Vec<Var> = Vec::new();
        for (position, (kind, inputs, width)) in self.0.iter().enumerate() {
            let damaged = || format!("its operation {position} does not fit its inputs");
            ensure!((1..=limits.columns).contains(width), "its operation {position} has {width} columns");
            let inputs: Vec<Var> =
                inputs.iter().map(|&input| vars.get(input).copied()).collect::<Option<_>>().with_context(damaged)?;
            let widths: Vec<usize> = inputs.iter().map(|input| input.width()).collect();
            let var = match kind {
                Kind::Maths(maths) => {
                    fits(*maths, &widths, *width).then(|| Var::new(Op::Maths(*maths), &inputs, *width))
                }
                Kind::Detach => (widths == [*width]).then(|| inputs[0].detach()),
                Kind::Symbol(name) => T::deserialize(name)
                    .ok()
                    .filter(|name| inputs.is_empty() && has_width(name, *width))
                    .map(|name| Var::symbol(&name, &[], *width)),
            };
            vars.push(var.with_context(damaged)?);
        }
        limits.check(&vars).map(|()| vars)
    }
}
