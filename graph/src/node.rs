//! The operations that a graph is made of.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, Mutex};

use troupe_kernels::rows::{Maths, Statistic};
use troupe_kernels::{Activation, Affine, Convolution, Picture, Recurrence};

use crate::{Column, Parameters};

/// Turns `x` into `(x − mean) × scale`, clipped to ± `clip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Normaliser {
    /// Each row has a mean for each column of the source, and then a scale for each.
    pub statistics: Column,
    /// Which of those rows each row of the source takes. With `None`, the first.
    pub choice: Option<Column>,
    pub clip: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Maths(Maths),
    /// Its input, with no gradient.
    Detach,
    /// What a higher layer will replace before any engine sees it. The text is JSON, which only that layer reads.
    Symbol(String),
    /// One over the number of rows in the pass.
    Share,
    /// The numbers of the rows that the pass runs on.
    Listed,
    /// The row of a column that its input names.
    Look(Column),
    /// The same numbers for every row.
    Scalar(usize),
    Statistic {
        totals: Column,
        index: usize,
        statistic: Statistic,
    },
    Parameter {
        parameters: Parameters,
        offset: usize,
    },

    // The rest work on whole matrices.
    /// As `Look`, from this column of the rows on, for a layer to read.
    Gather {
        column: Column,
        start: usize,
        normaliser: Option<Normaliser>,
    },
    /// An image for a convolution to read, as `[height][width][channel]`.
    Frames {
        picture: Picture,
        frames: Column,
        stacks: Column,
    },
    /// As `Maths::Join`, for a layer to read.
    SideBySide,
    /// Of terms and factors.
    Scan,
    Dense {
        parameters: Parameters,
        layer: Affine,
        activation: Activation,
    },
    Convolution {
        parameters: Parameters,
        convolution: Convolution,
    },
    /// Of the input's share of each gate, `keep`, and first states. Its value is each step's output.
    Recurrence {
        parameters: Parameters,
        core: Recurrence,
    },
    /// A recurrence's whole state after each step. It has no gradient.
    State,
    /// A user's network, which only the engine that was given it can run.
    Custom(Parameters),

    // Only derivatives have these. The gradient of a layer's result is that before its activation.
    /// Of an activation's result and its gradient.
    Derive(Activation),
    /// Of the gradient of each layer that reads one value, and then of that value if `through` is not the identity.
    InputGradient {
        layers: Vec<(Parameters, Affine)>,
        through: Activation,
    },
    /// Of the gradient, and of the layer's input if it has one. It has no value.
    WeightGradient(Affine),
    /// Of the gradient, and of the maps that the convolution read.
    MapGradient {
        parameters: Parameters,
        convolution: Convolution,
    },
    /// Of the gradient, and of the images. It has no value.
    FilterGradient(Convolution),
    /// Of the gradient, `keep` and the recurrence. Its value is the gradient of the input's share of each gate.
    RecurrenceGradient {
        parameters: Parameters,
        core: Recurrence,
        is_trained: bool,
    },
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Var>,
    pub width: usize,
}

/// A value with some columns, for each row of a pass. Arithmetic on it builds a graph, and computes nothing.
///
/// Equal formulas are the same `Var`, so a layer that two heads share is run once.
#[derive(Clone, Copy, Debug)]
pub struct Var(pub(crate) &'static Node);

impl PartialEq for Var {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Var {}

impl Hash for Var {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl Var {
    /// Nodes are never freed, which is what lets a `Var` be `Copy`. A process makes a few hundred distinct ones.
    pub(crate) fn new(op: Op, inputs: &[Self], width: usize) -> Self {
        static NODES: LazyLock<Mutex<HashSet<&'static Node>>> = LazyLock::new(Mutex::default);
        let node = Node { op, inputs: inputs.into(), width };
        let mut nodes = NODES.lock().expect("no holder panics");
        let known = nodes.get(&node).copied();
        let node = known.unwrap_or_else(|| Box::leak(Box::new(node)));
        nodes.insert(node);
        Self(node)
    }

    #[inline]
    pub fn width(self) -> usize {
        self.0.width
    }

    #[inline]
    pub(crate) fn op(self) -> &'static Op {
        &self.0.op
    }

    pub fn inputs(self) -> &'static [Self] {
        &self.0.inputs
    }
}

/// All that `roots` are made from, each after its own inputs. The order depends on the formulas alone.
pub fn in_order(roots: &[Var]) -> Vec<Var> {
    let mut seen = HashSet::new();
    let mut order = Vec::new();
    let mut stack: Vec<(Var, bool)> = roots.iter().rev().map(|&root| (root, false)).collect();
    while let Some((var, has_inputs)) = stack.pop() {
        if has_inputs {
            order.push(var);
        } else if seen.insert(var) {
            stack.push((var, true));
            stack.extend(var.inputs().iter().rev().map(|&input| (input, false)));
        }
    }
    order
}
