//! Adam (Kingma and Ba, 2015) on a clipped gradient, with Muon for matrices if that is asked for.
//!
//! Its scalars are a graph, so a step needs nothing of the host.

use std::ops::Range;

use troupe_kernels::AdamStep;

use crate::plan::{Action, Step};
use crate::{Parameters, Plan, Scalar, TaskBuilder, Var, Vector};

const FIELDS: usize = size_of::<AdamStep>() / 4;
const MUON_MOMENTUM: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamSettings {
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// What the gradient's norm is clipped to.
    pub max_norm: f64,
    /// Whether Muon takes the matrices. It keeps its momentum in the place of their first moment.
    pub uses_muon: bool,
}

#[derive(Clone, Copy)]
pub struct Adam {
    pub parameters: Parameters,
    /// Its position among those that train the same parameters. Each has its own moments.
    optimiser: usize,
    settings: AdamSettings,
    /// Steps taken. It stops at 2²⁴, long after it has ceased to matter.
    pub steps: Scalar,
}

pub struct Descent {
    /// The parts of the parameters, each with its learning rate.
    pub rates: Vec<(Range<usize>, Var)>,
    /// The gradient's norm.
    pub norm: Var,
    /// With 0, the parameters, the moments and the count of steps all stay as they are.
    pub is_taken: Var,
}

impl Adam {
    pub fn new(plan: &mut Plan, parameters: Parameters, settings: AdamSettings) -> Self {
        let optimiser = plan.optimisers(parameters);
        plan.optimised.push(parameters);
        Self { parameters, optimiser, settings, steps: plan.scalar() }
    }

    pub fn moments(&self) -> [Vector; 2] {
        [0, 1].map(|which| Vector::Moment { optimiser: self.optimiser, which })
    }

    /// Adds a step of each of these against its last gradient to `task`. The pass before them sets `scalars` too.
    pub fn descend(task: &mut TaskBuilder, descents: Vec<(Self, Descent)>, mut scalars: Vec<(Scalar, Var)>) {
        let mut actions = Vec::new();
        for (Self { parameters, optimiser, settings, steps: count }, Descent { rates, norm, is_taken }) in descents {
            let steps = count.get() + is_taken;
            let power = |beta: f64| if beta > 0.0 { (steps * beta.ln()).exp() } else { 0.0.into() };
            let [first, second] = settings.betas.map(|beta| 1.0 - power(beta));
            for (range, rate) in rates {
                let mut matrices = if settings.uses_muon { task.matrices(parameters) } else { Vec::new() };
                matrices.retain(|(start, _)| range.contains(start));
                let mut fields_for = |beta1: f64, corrected_rate: Var| {
                    let fields: [Var; FIELDS] = [
                        is_taken,
                        (settings.max_norm / (norm + 1e-6)).min(1.0),
                        beta1.into(),
                        settings.betas[1].into(),
                        corrected_rate,
                        1.0 / second.sqrt(),
                        settings.epsilon.into(),
                        1.0 - rate * settings.weight_decay,
                    ];
                    let places = fields.map(|_| task.scalar());
                    scalars.extend(places.into_iter().zip(fields));
                    places[0]
                };
                let fields = fields_for(settings.betas[0], rate / first);
                let mut rest = Step { parameters, optimiser, start: range.start, end: range.end, fields, muon: None };
                let fields = if matrices.is_empty() { fields } else { fields_for(MUON_MOMENTUM, rate) };
                for (start, shape) in matrices {
                    let end = start + shape.rows * shape.cols;
                    actions
                        .extend([Step { end: start, ..rest }, Step { start, end, fields, muon: Some(shape), ..rest }]);
                    rest.start = end;
                }
                actions.push(rest);
            }
            scalars.push((count, steps));
        }
        task.set(&scalars);
        actions.into_iter().filter(|step| step.start < step.end).for_each(|step| task.add(Action::Adam(step)));
    }
}
