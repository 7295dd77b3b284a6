//! A loss's gradient as more graph, by reverse-mode differentiation.

use std::collections::{HashMap, HashSet};

use troupe_kernels::rows::{Binary, Maths, Reduction, Unary};
use troupe_kernels::{Activation, Affine};

use crate::node::{Op, in_order};
use crate::{Parameters, Var};

/// What flows back to one value from those that use it.
#[derive(Default)]
struct Flows {
    /// Gradients of the columns from these on.
    pieces: Vec<(usize, Var)>,
    /// Dense layers that read it, with their own gradients. One operation takes them all, and the activation.
    layers: Vec<((Parameters, Affine), Var)>,
    /// Gradients that have already gone through its activation.
    derived: Vec<Var>,
}

impl Flows {
    /// The gradient of `var` before its activation, if it has one.
    fn total(mut self, var: Var) -> Option<Var> {
        let activation = match *var.op() {
            Op::Dense { activation, .. } => activation,
            Op::Convolution { .. } => Activation::Relu,
            _ => Activation::Identity,
        };
        let is_activated = activation != Activation::Identity;
        if !self.layers.is_empty() {
            let (layers, mut inputs): (Vec<_>, Vec<_>) = self.layers.into_iter().unzip();
            inputs.extend(is_activated.then_some(var));
            self.derived.push(Var::new(Op::InputGradient { layers, through: activation }, &inputs, var.width()));
        }
        for whole in padded(self.pieces, var.width()) {
            let derive = || Var::new(Op::Derive(activation), &[var, whole], var.width());
            self.derived.push(if is_activated { derive() } else { whole });
        }
        self.derived.into_iter().reduce(|sum, term| sum + term)
    }
}

/// The pieces as few values of the whole width as they fit in, side by side with zeros between.
fn padded(mut pieces: Vec<(usize, Var)>, width: usize) -> Vec<Var> {
    let zeros = |count: usize| (count > 0).then(|| Var::from(0.0).repeat(count));
    let mut wholes: Vec<(Vec<Var>, usize)> = Vec::new();
    pieces.sort_by_key(|(start, _)| *start);
    for (start, piece) in pieces {
        let position = wholes.iter().position(|(_, end)| *end <= start).unwrap_or(wholes.len());
        wholes.resize_with(wholes.len().max(position + 1), Default::default);
        let (parts, end) = &mut wholes[position];
        parts.extend(zeros(start - *end).into_iter().chain([piece]));
        *end = start + piece.width();
    }
    let whole = |(mut parts, end): (Vec<Var>, usize)| {
        parts.extend(zeros(width - end));
        Var::join(&parts)
    };
    wholes.into_iter().map(whole).collect()
}

/// The gradient of one input of `y`, from the gradient `dy`.
fn of_maths(maths: Maths, y: Var, dy: Var, position: usize) -> Var {
    let x = y.inputs()[position];
    let other = || y.inputs()[1 - position];
    let is_first = position == 0;
    let if_chosen = |second_wins: Var| if is_first { second_wins.select(0.0, dy) } else { second_wins.select(dy, 0.0) };
    match maths {
        Maths::Unary(Unary::Negate) => -dy,
        Maths::Unary(Unary::Exp) => dy * y,
        Maths::Unary(Unary::Ln) => dy / x,
        Maths::Unary(Unary::Sqrt) => 0.5 * dy / y,
        Maths::Unary(Unary::Tanh) => dy * (1.0 - y.square()),
        Maths::Binary(Binary::Subtract) if !is_first => -dy,
        Maths::Binary(Binary::Add | Binary::Subtract) | Maths::Slice(_) => dy,
        Maths::Binary(Binary::Multiply) => dy * other(),
        Maths::Binary(Binary::Divide) if is_first => dy / other(),
        Maths::Binary(Binary::Divide) => -(dy * y / x),
        Maths::Binary(Binary::Min) => if_chosen(y.inputs()[1].is_below(y.inputs()[0])),
        Maths::Binary(Binary::Max) => if_chosen(y.inputs()[1].is_above(y.inputs()[0])),
        Maths::Select if position == 1 => y.inputs()[0].select(dy, 0.0),
        Maths::Select => y.inputs()[0].select(0.0, dy),
        Maths::Reduce(Reduction::Sum) => dy.repeat(x.width() / y.width()),
        Maths::Reduce(Reduction::Max) => {
            let group = x.width() / y.width();
            let is_largest = x.equals(y.repeat(group));
            is_largest * (dy / is_largest.sums(group)).repeat(group)
        }
        Maths::Repeat => dy.sums(y.width() / x.width()),
        Maths::Transpose(rows, columns) => dy.transposed(columns, rows),
        Maths::Join => own_columns(y, dy, position),
        Maths::Constant(_)
        | Maths::Counting(_)
        | Maths::Binary(Binary::Less | Binary::Equal)
        | Maths::Reduce(Reduction::ArgMax) => unreachable!("no gradient flows through {maths:?}"),
    }
}

fn own_columns(joined: Var, gradient: Var, position: usize) -> Var {
    let start: usize = joined.inputs()[..position].iter().map(|part| part.width()).sum();
    gradient.columns(start..start + joined.inputs()[position].width())
}

/// The positions of the inputs that a gradient can flow back to.
fn open_inputs(var: Var) -> std::ops::Range<usize> {
    match var.op() {
        Op::Maths(Maths::Binary(Binary::Less | Binary::Equal) | Maths::Reduce(Reduction::ArgMax)) => 0..0,
        Op::Maths(Maths::Select) => 1..3,
        Op::Maths(_) | Op::SideBySide | Op::Symbol(_) => 0..var.inputs().len(),
        Op::Dense { .. } | Op::Convolution { .. } | Op::Recurrence { .. } => 0..1,
        Op::Detach | Op::Scan | Op::State => 0..0,
        // These have no inputs but the numbers of rows.
        Op::Share | Op::Listed | Op::Look(_) | Op::Scalar(_) | Op::Statistic { .. } | Op::Parameter { .. } => 0..0,
        Op::Gather { .. } | Op::Frames { .. } => 0..0,
        op => panic!("{op:?} has no rule for its derivative"),
    }
}

impl Var {
    /// The inputs that its gradient flows back to. Of a symbol, all.
    pub fn gradient_inputs(self) -> &'static [Self] {
        &self.inputs()[open_inputs(self)]
    }
}

pub(crate) fn owner(var: Var) -> Option<Parameters> {
    match *var.op() {
        Op::Parameter { parameters, .. }
        | Op::Custom(parameters)
        | Op::Dense { parameters, .. }
        | Op::Convolution { parameters, .. }
        | Op::Recurrence { parameters, .. } => Some(parameters),
        _ => None,
    }
}

/// The operations that add the gradient of the mean of `loss` to that of `trained`.
pub(crate) fn gradient(loss: Var, trained: Parameters) -> Vec<Var> {
    let order = in_order(&[loss]);
    let mut varying = HashSet::new();
    for &var in &order {
        if owner(var) == Some(trained) || var.inputs()[open_inputs(var)].iter().any(|input| varying.contains(input)) {
            varying.insert(var);
        }
    }
    let mut flows: HashMap<Var, Flows> = HashMap::new();
    flows.entry(loss).or_default().pieces.push((0, Var::new(Op::Share, &[], 1)));
    let mut effects = Vec::new();
    for &y in order.iter().rev() {
        let Some(mut dy) = flows.remove(&y).and_then(|own| own.total(y)) else { continue };
        let is_trained = owner(y) == Some(trained);
        let effect = match *y.op() {
            Op::Parameter { offset, .. } => {
                Some(Var::new(Op::WeightGradient(Affine::new(offset, 0, y.width())), &[dy], 0))
            }
            Op::Dense { layer, .. } => Some(Var::new(Op::WeightGradient(layer), &[dy, y.inputs()[0]], 0)),
            Op::Convolution { convolution, .. } => {
                Some(Var::new(Op::FilterGradient(convolution), &[dy, y.inputs()[0]], 0))
            }
            Op::Recurrence { parameters, core } => {
                let op = Op::RecurrenceGradient { parameters, core, is_trained };
                dy = Var::new(op, &[dy, y.inputs()[1], y], core.gate_width());
                Some(dy)
            }
            _ => None,
        };
        effects.extend(effect.filter(|_| is_trained));
        for position in open_inputs(y).filter(|&position| varying.contains(&y.inputs()[position])) {
            let x = y.inputs()[position];
            let to = flows.entry(x).or_default();
            match *y.op() {
                Op::Maths(Maths::Slice(start)) => to.pieces.push((start, dy)),
                Op::Maths(maths) => to.pieces.push((0, of_maths(maths, y, dy, position))),
                Op::SideBySide => to.pieces.push((0, own_columns(y, dy, position))),
                Op::Dense { parameters, layer, .. } => to.layers.push(((parameters, layer), dy)),
                Op::Convolution { parameters, convolution } => {
                    assert!(
                        matches!(x.op(), Op::Convolution { .. }),
                        "only a convolution takes a gradient from another"
                    );
                    to.derived.push(Var::new(Op::MapGradient { parameters, convolution }, &[dy, x], x.width()));
                }
                _ => to.pieces.push((0, dy)),
            }
        }
    }
    effects
}
