//! Adam (Kingma and Ba, 2015) on a clipped gradient. Its scalars are a graph, so a step needs nothing of the host.

use std::ops::Range;

use troupe_kernels::AdamStep;

use crate::plan::{Action, Step};
use crate::{Parameters, Plan, Scalar, TaskBuilder, Var, Vector};

const FIELDS: usize = size_of::<AdamStep>() / 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamSettings {
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// What the gradient's norm is clipped to.
    pub max_norm: f64,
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
                let fields: [Var; FIELDS] = [
                    is_taken,
                    (settings.max_norm / (norm + 1e-6)).min(1.0),
                    settings.betas[0].into(),
                    settings.betas[1].into(),
                    rate / first,
                    1.0 / second.sqrt(),
                    settings.epsilon.into(),
                    1.0 - rate * settings.weight_decay,
                ];
                let places = fields.map(|_| task.scalar());
                scalars.extend(places.into_iter().zip(fields));
                let (start, end) = (range.start, range.end);
                actions.push(Action::Adam(Step { parameters, optimiser, start, end, fields: places[0] }));
            }
            scalars.push((count, steps));
        }
        task.set(&scalars);
        actions.into_iter().for_each(|action| task.add(action));
    }
}
