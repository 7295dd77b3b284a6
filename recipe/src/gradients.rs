//! Which weights a loss can move. A term that moves none would do nothing in silence, so it is refused.

use std::collections::HashSet;

use anyhow::Result;
use troupe_common::refuse;
use troupe_graph::{Binary, Maths, Unary, Var, in_order};

use crate::symbol::is_scalar;
use crate::{Net, Recipe, Symbol};

fn is_across_rows(var: Var) -> bool {
    var.is_scan() || matches!(var.as_symbol(), Some(Symbol::Mean | Symbol::Variance | Symbol::Following))
}

/// The weights that its gradient reaches, and the values across rows at which that stops.
fn sources(formula: Var) -> (Vec<Net>, Vec<Var>) {
    let (mut nets, mut stops) = (Vec::new(), Vec::new());
    let (mut waiting, mut seen) = (vec![formula], HashSet::from([formula]));
    while let Some(var) = waiting.pop() {
        if is_across_rows(var) {
            stops.push(var);
            continue;
        }
        if let Some(Symbol::Output { net, .. } | Symbol::Parameter(net)) = var.as_symbol() {
            nets.extend((!nets.contains(&net)).then_some(net));
        }
        waiting.extend(var.gradient_inputs().iter().filter(|&&input| seen.insert(input)));
    }
    (nets, stops)
}

pub(crate) fn reached(formula: Var) -> Vec<Net> {
    sources(formula).0
}

/// A loss is averaged over rows in any case, so a mean that it only adds or scales can be left out.
pub(crate) fn for_each_row(loss: Var) -> Var {
    let is_factor = |var: Var| is_scalar(var) && sources(var) == (Vec::new(), Vec::new());
    match (loss.as_maths(), loss.inputs()) {
        (None, &[rows]) if loss.as_symbol() == Some(Symbol::Mean) => rows,
        _ if sources(loss).1.is_empty() => loss,
        (Some(Maths::Unary(Unary::Negate)), &[x]) => -for_each_row(x),
        (Some(Maths::Binary(Binary::Add)), &[a, b]) => for_each_row(a) + for_each_row(b),
        (Some(Maths::Binary(Binary::Subtract)), &[a, b]) => for_each_row(a) - for_each_row(b),
        (Some(Maths::Binary(Binary::Multiply)), &[a, b]) if is_factor(a) => a * for_each_row(b),
        (Some(Maths::Binary(Binary::Multiply)), &[a, b]) if is_factor(b) => for_each_row(a) * b,
        (Some(Maths::Binary(Binary::Divide)), &[a, b]) if is_factor(b) => for_each_row(a) / b,
        _ => loss,
    }
}

/// What it adds up.
fn addends(term: Var) -> Vec<Var> {
    let (mut found, mut waiting, mut seen) = (Vec::new(), vec![term], HashSet::new());
    while let Some(var) = waiting.pop() {
        match var.as_maths() {
            Some(Maths::Binary(Binary::Add | Binary::Subtract)) if seen.insert(var) => waiting.extend(var.inputs()),
            Some(Maths::Binary(Binary::Add | Binary::Subtract)) => {}
            _ => found.push(var),
        }
    }
    found
}

impl Recipe {
    fn names(&self, nets: &[Net]) -> String {
        nets.iter().map(|net| format!("`{}`", self.weights[net.0].name)).collect::<Vec<_>>().join(" or ")
    }

    pub(crate) fn check_term(&self, name: &str, term: Var, trained: &[Net]) -> Result<()> {
        if term.width() != 1 {
            refuse!(
                "the term `{name}` has {} numbers for each row, and a loss has one\n  fix: add .sum(-1) or .mean(-1)",
                term.width()
            );
        }
        let is_trained = |var: Var| reached(var).iter().any(|net| trained.contains(net));
        if sources(term).1.iter().any(|stop| stop.inputs().iter().any(|&input| is_trained(input))) {
            refuse!(
                "the term `{name}` is a loss across rows: its gradient would have to pass through a mean, a variance or a \
                 sum over steps\n  fix: write it for one row at a time, or .detach() that statistic"
            );
        }
        let is_constant = |var: Var| in_order(&[var]).iter().all(|var| var.as_symbol::<Symbol>().is_none());
        let is_dead = |addend: Var| !is_constant(addend) && !is_trained(addend);
        if !is_trained(term) || addends(term).into_iter().any(is_dead) {
            let what = if is_trained(term) { "a part of the term" } else { "the term" };
            let of = if trained.is_empty() { String::new() } else { format!(" of {}", self.names(trained)) };
            refuse!(
                "{what} `{name}` reaches no parameter{of}, so it would change nothing\n  fix: compute it from a network that \
                 this step trains, with no .detach(), comparison or argmax on the way; or log it instead"
            );
        }
        Ok(())
    }

    /// The sum of those terms that reach this network.
    pub(crate) fn loss_of(&self, net: Net, terms: &[Var]) -> Result<Var> {
        match terms.iter().copied().filter(|&term| reached(term).contains(&net)).reduce(|sum, term| sum + term) {
            Some(loss) => Ok(loss),
            None => refuse!(
                "the loss reaches no parameter of {}\n  fix: use it in the loss, or do not train it here",
                self.names(&[net])
            ),
        }
    }
}
