//! Each operation's derivative against finite differences of its own value.

use troupe_common::seed::Rng;
use troupe_graph::{
    Activation, Affine, Cell, Convolution, Engine, Native, Parameters, Plan, Recurrence, Rows, Selection, Var, Vector,
    Window,
};
use troupe_kernels::cpu::Cpu;

const ROWS: usize = 6;
const LENGTH: usize = 3;
const WIDTH: usize = 18;
const PARAMETERS: usize = 400;

/// Two values that differ in each row and depend on the parameters, and one that is only data.
struct Operands {
    a: Var,
    b: Var,
    data: Var,
    parameters: Parameters,
}

impl Operands {
    /// After the parameters of `a` and `b`.
    fn layer(&self, start: usize, inputs: usize, outputs: usize) -> Affine {
        Affine::new(2 * WIDTH + start, inputs, outputs)
    }

    fn dense(&self, activation: Activation) -> Var {
        self.a.dense(self.parameters, self.layer(0, WIDTH, 4), activation)
    }

    fn recur(&self, cell: Cell) -> Var {
        let core = Recurrence { cell, layer: self.layer(0, 2, 2 * cell.gates()) };
        let keep = self.data.columns(0..1).is_above(-0.5);
        self.a
            .columns(0..core.gate_width())
            .recur(self.parameters, core, keep, self.data.columns(0..core.state_width()))
            .0
    }

    fn convolve(&self) -> Var {
        let convolution = |start, height, channels| {
            let window = Window { height, width: height, channels, size: 2, stride: 1 };
            Convolution { window, layer: self.layer(start, window.patch_len(), 3) }
        };
        self.data.convolve(self.parameters, convolution(0, 3, 2)).convolve(self.parameters, convolution(30, 2, 3))
    }
}

type Formula = fn(&Operands) -> Var;

const FORMULAS: &[(&str, Formula)] = &[
    ("negate", |x| -x.a),
    ("exp", |x| x.a.exp()),
    ("ln", |x| (x.a + 9.0).ln()),
    ("sqrt", |x| (x.a + 9.0).sqrt()),
    ("tanh", |x| x.a.tanh()),
    ("abs", |x| x.a.abs()),
    ("square", |x| x.a.square()),
    ("add", |x| x.a + x.b),
    ("subtract", |x| x.a - x.b),
    ("multiply", |x| x.a * x.b),
    ("divide", |x| x.a / (x.b + 9.0)),
    ("min", |x| x.a.min(x.b)),
    ("max", |x| x.a.max(x.b)),
    ("clamp", |x| x.a.clamp(-0.3, x.b.abs())),
    ("select", |x| x.data.is_above(0.0).select(x.a, x.b)),
    ("one column for all", |x| x.a * x.b.columns(1..2)),
    ("sums", |x| x.a.sums(3)),
    ("maxima", |x| x.a.maxima(3)),
    ("transposed", |x| x.a.transposed(2, 3)),
    ("tile", |x| x.a.tile(2)),
    ("sigmoid", |x| x.a.sigmoid()),
    ("softplus", |x| x.a.softplus()),
    ("elu", |x| x.a.elu()),
    ("silu", |x| x.a.silu()),
    ("gelu", |x| x.a.gelu()),
    ("sin", |x| (2.0 * x.a).sin()),
    ("log_softmax", |x| x.a.log_softmax(3)),
    ("sorted", |x| x.a.sorted(3)),
    ("repeat", |x| x.a.repeat(2)),
    ("one_hot", |x| x.data.argmax(3).one_hot(3) * x.a),
    ("overlapping columns", |x| x.a.columns(1..5) * x.a.columns(3..7)),
    ("join", |x| Var::join(&[x.a, x.data, x.b.columns(2..4), x.a])),
    ("side_by_side", |x| {
        Var::side_by_side(&[x.data, x.dense(Activation::Tanh)]).dense(
            x.parameters,
            x.layer(80, WIDTH + 4, 2),
            Activation::Tanh,
        )
    }),
    ("dense", |x| x.dense(Activation::Identity)),
    ("dense with tanh", |x| x.dense(Activation::Tanh)),
    ("dense with ReLU", |x| x.dense(Activation::Relu)),
    ("a layer that is read twice", |x| {
        x.dense(Activation::Tanh).dense(x.parameters, x.layer(80, 4, 4), Activation::Tanh) * x.dense(Activation::Tanh)
    }),
    ("convolutions", Operands::convolve),
    ("LSTM", |x| x.recur(Cell::Lstm)),
    ("GRU", |x| x.recur(Cell::Gru)),
];

/// Whether the gradient is right along a random direction. `None` where a kink lies too near to tell.
fn is_right(formula: Formula, seed: u64) -> Option<bool> {
    let mut plan = Plan::default();
    let parameters = plan.parameters(vec![vec![PARAMETERS]]);
    let table = plan.column(6 * WIDTH);
    let mean = plan.scalar();
    let data = |part: usize, width: usize| Rows::listed().get(table).columns(part * WIDTH..part * WIDTH + width);
    let [a, b] = [0, 1].map(|i| data(i, WIDTH) + parameters.get(i * WIDTH..(i + 1) * WIDTH));
    let result = formula(&Operands { a, b, data: data(2, WIDTH), parameters });
    let weights = Rows::listed().get(table).columns(table.width() - result.width()..table.width());
    let loss = (result * weights).sum();
    let mut task = plan.task(LENGTH);
    let (_, found) = task.differentiate(loss, parameters, &[loss]);
    task.set(&[(mean, found[0].mean())]);
    let task = task.finish();

    let mut rng = Rng(seed);
    let [rows, start, direction] =
        [ROWS * table.width(), PARAMETERS, PARAMETERS].map(|len| Vec::from_iter((0..len).map(|_| 0.5 * rng.normal())));
    let mut engine = Native::new(Cpu::new(1).unwrap(), &plan).unwrap();
    engine.write(table, bytemuck::cast_slice(&rows)).unwrap();
    const STEP: f32 = 2e-3;
    let [after, before, at] = [STEP, -STEP, 0.0].map(|step| {
        let moved: Vec<f32> = start.iter().zip(&direction).map(|(x, towards)| x + step * towards).collect();
        engine.load(parameters, Vector::Values, &moved).unwrap();
        engine.run(task, Selection::first(ROWS / LENGTH)).unwrap();
        engine.peek(mean).unwrap()
    });
    let gradient = engine.fetch(parameters, Vector::Gradient).unwrap();
    let slope: f32 = gradient.get().unwrap().iter().zip(&direction).map(|(x, towards)| x * towards).sum();
    let tolerance = 2e-3 * (1.0 + slope.abs());
    let is_smooth = ((after - at) - (at - before)).abs() / STEP < 2.0 * tolerance;
    is_smooth.then(|| (slope - (after - before) / (2.0 * STEP)).abs() < tolerance)
}

#[test]
fn every_derivative_matches_finite_differences() {
    for &(name, formula) in FORMULAS {
        let verdicts: Vec<bool> = (0..40).filter_map(|seed| is_right(formula, seed)).collect();
        assert!(verdicts.len() >= 20 && verdicts.iter().all(|&is_right| is_right), "{name}: {verdicts:?}");
    }
}

#[test]
fn a_detached_value_loses_its_share_of_the_gradient() {
    let wrong = (0..40).filter(|&seed| is_right(|x| x.a * x.b.detach(), seed) == Some(false));
    assert!(wrong.count() > 30);
}
