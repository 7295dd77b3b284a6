//! A graph as the nodes of an ONNX model, for rows that are each a sequence of one step.

mod model;

use std::collections::HashMap;

use troupe_common::space::Dtype;
use troupe_kernels::rows::{Binary, Maths, Reduction, Unary, transposed};
use troupe_kernels::{Activation, Affine, Cell, Convolution, Recurrence};

pub use self::model::{Graph, int, ints};
use crate::node::Op;
use crate::{Column, Var};

pub struct Printer<'a> {
    graph: &'a mut Graph,
    parameters: &'a [f32],
    /// The model's floats for each column that is read. For a column of frames, those of the whole image.
    columns: &'a HashMap<Column, String>,
    printed: HashMap<Var, String>,
    /// Each recurrence's whole state.
    states: HashMap<Var, String>,
}

impl<'a> Printer<'a> {
    /// All layers must be of the one flat vector `parameters`.
    pub fn new(graph: &'a mut Graph, parameters: &'a [f32], columns: &'a HashMap<Column, String>) -> Self {
        Self { graph, parameters, columns, printed: HashMap::new(), states: HashMap::new() }
    }

    /// The name of its `[batch, columns]` floats. One that is the same for every row has a batch of 1.
    pub fn print(&mut self, var: Var) -> String {
        if !self.printed.contains_key(&var) {
            let name = self.add(var);
            self.printed.insert(var, name);
        }
        self.printed[&var].clone()
    }

    fn add(&mut self, var: Var) -> String {
        let input = |printer: &mut Self, position: usize| printer.print(var.inputs()[position]);
        match *var.op() {
            Op::Look(column) | Op::Frames { frames: column, .. } => self.columns[&column].clone(),
            Op::Gather { column, start, normaliser: None } => {
                self.graph.columns(&self.columns[&column], start, var.width())
            }
            Op::Parameter { offset, .. } => {
                self.graph.floats(&[1, var.width()], &self.parameters[offset..][..var.width()])
            }
            Op::Detach => input(self, 0),
            Op::Maths(maths) => self.maths(maths, var),
            Op::SideBySide => self.maths(Maths::Join, var),
            Op::Dense { layer, activation, .. } => {
                let x = input(self, 0);
                let sum = self.affine(layer, &x);
                if activation == Activation::Identity {
                    sum
                } else {
                    self.graph.apply(&format!("{activation:?}"), &[&sum])
                }
            }
            Op::Convolution { convolution, .. } => {
                let x = input(self, 0);
                self.convolve(convolution, &x)
            }
            Op::Recurrence { core, .. } => {
                let [from_input, before] = [0, 2].map(|position| input(self, position));
                let after = self.cell(core, &from_input, &before);
                self.states.insert(var, self.graph.join(&after));
                after[0].clone()
            }
            Op::State => {
                input(self, 0);
                self.states[&var.inputs()[0]].clone()
            }
            // `python/troupe/_host/trainer/splice.py` puts the user's network in its place.
            Op::Custom(_) => {
                let inputs: Vec<String> = (0..var.inputs().len()).map(|position| input(self, position)).collect();
                self.graph.apply("Encoder", &inputs.iter().map(String::as_str).collect::<Vec<_>>())
            }
            ref op => panic!("{op:?} has no place in a model"),
        }
    }

    fn maths(&mut self, maths: Maths, var: Var) -> String {
        let names: Vec<String> = var.inputs().iter().map(|&input| self.print(input)).collect();
        let inputs: Vec<&str> = names.iter().map(String::as_str).collect();
        let (graph, width) = (&mut *self.graph, var.width());
        let operator = match maths {
            Maths::Constant(bits) => return graph.floats(&[1, 1], &[f32::from_bits(bits)]),
            Maths::Counting(period) => {
                return graph.floats(&[1, width], &(0..width).map(|i| (i % period) as f32).collect::<Vec<_>>());
            }
            Maths::Slice(start) => return graph.columns(inputs[0], start, width),
            Maths::Join => return graph.join(&names),
            Maths::Repeat => {
                let times = width / var.inputs()[0].width();
                let sources = graph.integers(&(0..width).map(|i| (i / times) as i64).collect::<Vec<_>>());
                return graph.with("Gather", &[inputs[0], &sources], [int("axis", 1)]);
            }
            Maths::Transpose(rows, columns) => {
                let sources = (0..width).map(|column| transposed(column, rows, columns) as i64);
                let sources = graph.integers(&sources.collect::<Vec<_>>());
                return graph.with("Gather", &[inputs[0], &sources], [int("axis", 1)]);
            }
            Maths::Select => {
                let is = graph.cast(inputs[0], Dtype::Bool);
                return graph.apply("Where", &[&is, inputs[1], inputs[2]]);
            }
            Maths::Reduce(reduction) => {
                let groups = graph.reshape(inputs[0], &[width, var.inputs()[0].width() / width]);
                let flat = int("keepdims", 0);
                let reduced = match reduction {
                    Reduction::Max => graph.with("ReduceMax", &[&groups], [ints("axes", &[2]), flat]),
                    Reduction::ArgMax => graph.with("ArgMax", &[&groups], [int("axis", 2), flat]),
                    Reduction::Sum => {
                        let axes = graph.integers(&[2]);
                        graph.with("ReduceSum", &[&groups, &axes], [flat])
                    }
                };
                return graph.cast(&reduced, Dtype::Float32);
            }
            Maths::Binary(comparison @ (Binary::Less | Binary::Equal)) => {
                let holds = graph.apply(&format!("{comparison:?}"), &inputs);
                return graph.cast(&holds, Dtype::Float32);
            }
            Maths::Unary(Unary::Negate) => "Neg",
            Maths::Unary(Unary::Exp) => "Exp",
            Maths::Unary(Unary::Ln) => "Log",
            Maths::Unary(Unary::Sqrt) => "Sqrt",
            Maths::Unary(Unary::Tanh) => "Tanh",
            Maths::Binary(Binary::Add) => "Add",
            Maths::Binary(Binary::Subtract) => "Sub",
            Maths::Binary(Binary::Multiply) => "Mul",
            Maths::Binary(Binary::Divide) => "Div",
            Maths::Binary(Binary::Min) => "Min",
            Maths::Binary(Binary::Max) => "Max",
        };
        graph.apply(operator, &inputs)
    }

    fn affine(&mut self, layer: Affine, x: &str) -> String {
        let weight = self.graph.floats(&[layer.outputs, layer.inputs], &self.parameters[layer.weight()]);
        let bias = self.graph.floats(&[layer.outputs], &self.parameters[layer.bias()]);
        self.graph.with("Gemm", &[x, &weight, &bias], [int("transB", 1)])
    }

    fn convolve(&mut self, convolution: Convolution, x: &str) -> String {
        let (Convolution { window, layer }, graph) = (convolution, &mut *self.graph);
        let image = graph.reshape(x, &[window.height, window.width, window.channels]);
        let filters =
            graph.floats(&[layer.outputs, window.size, window.size, window.channels], &self.parameters[layer.weight()]);
        let [image, filters] =
            [image, filters].map(|last| graph.with("Transpose", &[&last], [ints("perm", &[0, 3, 1, 2])]));
        let bias = graph.floats(&[layer.outputs], &self.parameters[layer.bias()]);
        let shape = [ints("strides", &[window.stride; 2]), ints("kernel_shape", &[window.size; 2])];
        let map = graph.with("Conv", &[&image, &filters, &bias], shape);
        let map = graph.apply("Relu", &[&map]);
        let map = graph.with("Transpose", &[&map], [ints("perm", &[0, 2, 3, 1])]);
        graph.reshape(&map, &[convolution.map_len()])
    }

    /// The parts of the next state.
    fn cell(&mut self, core: Recurrence, from_input: &str, state: &str) -> Vec<String> {
        let size = core.size();
        let hidden = self.graph.columns(state, 0, size);
        let from_state = self.affine(core.layer, &hidden);
        let graph = &mut *self.graph;
        let sums = graph.apply("Add", &[from_input, &from_state]);
        let mut gate = |operator: &str, position: usize| {
            let sum = graph.columns(&sums, position * size, size);
            graph.apply(operator, &[&sum])
        };
        match core.cell {
            Cell::Lstm => {
                let [input, forget, output] = [0, 1, 3].map(|position| gate("Sigmoid", position));
                let candidate = gate("Tanh", 2);
                let cell = graph.columns(state, size, size);
                let kept = graph.apply("Mul", &[&forget, &cell]);
                let added = graph.apply("Mul", &[&input, &candidate]);
                let cell = graph.apply("Add", &[&kept, &added]);
                let squashed = graph.apply("Tanh", &[&cell]);
                vec![graph.apply("Mul", &[&output, &squashed]), cell]
            }
            Cell::Gru => {
                let [reset, update] = [0, 1].map(|position| gate("Sigmoid", position));
                let [fresh, recalled] = [from_input, &from_state].map(|gates| graph.columns(gates, 2 * size, size));
                let recalled = graph.apply("Mul", &[&reset, &recalled]);
                let candidate = graph.apply("Add", &[&fresh, &recalled]);
                let candidate = graph.apply("Tanh", &[&candidate]);
                let gap = graph.apply("Sub", &[&hidden, &candidate]);
                let kept = graph.apply("Mul", &[&update, &gap]);
                vec![graph.apply("Add", &[&candidate, &kept])]
            }
        }
    }
}
