//! Adam (Kingma and Ba, 2015) on a clipped gradient. Its scalars are a graph, so a step needs nothing of the host.

use troupe_kernels::AdamStep;

use crate::plan::Action;
use crate::{Parameters, Plan, Scalar, TaskBuilder, Var};

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-5;
const FIELDS: usize = size_of::<AdamStep>() / 4;

#[derive(Clone, Copy)]
pub struct Adam {
    parameters: Parameters,
    /// Steps taken. It stops at 2²⁴, long after it has ceased to matter.
    pub steps: Scalar,
    step: [Scalar; FIELDS],
}

pub struct Descent {
    pub learning_rate: Var,
    /// The gradient's norm, and what it is clipped to.
    pub norm: Var,
    pub max_norm: f64,
    /// With 0, the parameters, the moments and the count of steps all stay as they are.
    pub is_taken: Var,
}

impl Adam {
    pub fn new(plan: &mut Plan, parameters: Parameters) -> Self {
        Self { parameters, steps: plan.scalar(), step: std::array::from_fn(|_| plan.scalar()) }
    }

    /// Adds a step against the last gradient to `task`. The same pass sets the scalars of `also`.
    pub fn descend(&self, task: &mut TaskBuilder, descent: Descent, also: &[(Scalar, Var)]) {
        let steps = self.steps.get() + descent.is_taken;
        let [first, second] = BETAS.map(|beta| 1.0 - (steps * beta.ln()).exp());
        let fields: [Var; FIELDS] = [
            descent.is_taken,
            (descent.max_norm / (descent.norm + 1e-6)).min(1.0),
            BETAS[0].into(),
            BETAS[1].into(),
            descent.learning_rate / first,
            1.0 / second.sqrt(),
            EPSILON.into(),
        ];
        let own = self.step.into_iter().zip(fields).chain([(self.steps, steps)]);
        task.set(&own.chain(also.iter().copied()).collect::<Vec<_>>());
        task.add(Action::Adam(self.parameters, self.step[0]));
    }
}
