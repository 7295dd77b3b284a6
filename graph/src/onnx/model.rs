//! The few messages of `onnx.proto` that a model needs, and a graph to add nodes to.

use prost::Message;
use troupe_common::space::Dtype;

const IR_VERSION: i64 = 8;
const OPSET: i64 = 17;

#[derive(Message)]
struct Model {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(string, tag = "2")]
    producer_name: String,
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, optional, tag = "8")]
    opset_import: Option<OperatorSet>,
    #[prost(message, repeated, tag = "14")]
    metadata_props: Vec<Property>,
}

#[derive(Clone, Message)]
struct Property {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Clone, Message)]
struct OperatorSet {
    #[prost(int64, tag = "2")]
    version: i64,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    inputs: Vec<Port>,
    #[prost(message, repeated, tag = "12")]
    outputs: Vec<Port>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, tag = "2")]
    output: String,
    #[prost(string, tag = "4")]
    op_type: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    int: Option<i64>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

pub fn int(name: &str, value: i64) -> Attribute {
    Attribute { name: name.into(), int: Some(value), ints: Vec::new(), kind: 2 }
}

pub fn ints(name: &str, values: &[usize]) -> Attribute {
    Attribute { name: name.into(), int: None, ints: values.iter().map(|&value| value as i64).collect(), kind: 7 }
}

#[derive(Message)]
struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes, tag = "9")]
    raw_data: Vec<u8>,
}

/// `ValueInfoProto`.
#[derive(Message)]
struct Port {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    kind: Option<Type>,
}

#[derive(Message)]
struct Type {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    element: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dimensions: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    size: Option<i64>,
    #[prost(string, optional, tag = "2")]
    symbol: Option<String>,
}

fn data_type(dtype: Dtype) -> i32 {
    use Dtype::*;
    let numbers = [
        (Float32, 1),
        (Uint8, 2),
        (Int8, 3),
        (Uint16, 4),
        (Int16, 5),
        (Int32, 6),
        (Int64, 7),
        (Bool, 9),
        (Float16, 10),
        (Float64, 11),
        (Uint32, 12),
        (Uint64, 13),
    ];
    numbers.into_iter().find(|(known, _)| *known == dtype).expect("ONNX has every dtype").1
}

fn port(name: &str, dtype: Dtype, shape: &[usize]) -> Port {
    let sizes = shape.iter().map(|&size| Dimension { size: Some(size as i64), symbol: None });
    let dimensions = [Dimension { size: None, symbol: Some("batch".into()) }].into_iter().chain(sizes).collect();
    let tensor = Some(TensorType { element: data_type(dtype), shape: Some(Shape { dimensions }) });
    Port { name: name.into(), kind: Some(Type { tensor }) }
}

/// Each method returns the name of the value that it makes. Every shape leaves out the batch axis, but a constant's.
impl Graph {
    pub fn input(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> String {
        self.inputs.push(port(name, dtype, shape));
        name.into()
    }

    pub fn output(&mut self, name: &str, value: &str, dtype: Dtype, shape: &[usize]) {
        let shaped = self.reshape(value, shape);
        self.cast(&shaped, dtype);
        self.nodes.last_mut().expect("one was just added").output = name.into();
        self.outputs.push(port(name, dtype, shape));
    }

    fn constant(&mut self, dtype: Dtype, shape: &[usize], bytes: &[u8]) -> String {
        let (name, dims) =
            (format!("troupe/constant{}", self.initializers.len()), shape.iter().map(|&size| size as i64).collect());
        self.initializers.push(Tensor {
            dims,
            data_type: data_type(dtype),
            name: name.clone(),
            raw_data: bytes.into(),
        });
        name
    }

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.constant(Dtype::Float32, shape, bytemuck::cast_slice(values))
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.constant(Dtype::Int64, &[values.len()], bytemuck::cast_slice(values))
    }

    pub fn with<const N: usize>(&mut self, operator: &str, inputs: &[&str], attributes: [Attribute; N]) -> String {
        let (output, inputs) =
            (format!("troupe/{operator}{}", self.nodes.len()), inputs.iter().map(|&name| name.into()).collect());
        self.nodes.push(Node {
            inputs,
            output: output.clone(),
            op_type: operator.into(),
            attributes: attributes.into(),
        });
        output
    }

    pub fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.with(operator, inputs, [])
    }

    /// Applies each operator in turn, with its row of constants as the second operand.
    pub fn chain<const N: usize>(&mut self, start: String, steps: [(&str, &[f32]); N]) -> String {
        steps.into_iter().fold(start, |value, (operator, row)| {
            let row = self.floats(&[row.len()], row);
            self.apply(operator, &[&value, &row])
        })
    }

    /// Clips in float64, to one bound for all columns or one for each.
    pub fn clip_exactly(&mut self, value: &str, low: &[Option<f64>], high: &[Option<f64>]) -> String {
        let start = self.cast(value, Dtype::Float64);
        [("Max", low, f64::MIN), ("Min", high, f64::MAX)].into_iter().fold(start, |value, (operator, bounds, none)| {
            let bounds: Vec<f64> = bounds.iter().map(|bound| bound.unwrap_or(none)).collect();
            let bounds = self.constant(Dtype::Float64, &[bounds.len()], bytemuck::cast_slice(&bounds));
            self.apply(operator, &[&value, &bounds])
        })
    }

    /// In float64.
    pub fn subtract_exactly(&mut self, value: &str, offsets: &[f64]) -> String {
        let wide = self.cast(value, Dtype::Float64);
        let offsets = self.constant(Dtype::Float64, &[offsets.len()], bytemuck::cast_slice(offsets));
        self.apply("Sub", &[&wide, &offsets])
    }

    pub fn cast(&mut self, value: &str, dtype: Dtype) -> String {
        self.with("Cast", &[value], [int("to", data_type(dtype).into())])
    }

    pub fn reshape(&mut self, value: &str, shape: &[usize]) -> String {
        let shape = self.integers(&[-1].into_iter().chain(shape.iter().map(|&size| size as i64)).collect::<Vec<_>>());
        self.apply("Reshape", &[value, &shape])
    }

    pub fn columns(&mut self, value: &str, first: usize, count: usize) -> String {
        let [start, end, axis] = [first, first + count, 1].map(|number| self.integers(&[number as i64]));
        self.apply("Slice", &[value, &start, &end, &axis])
    }

    pub fn join(&mut self, parts: &[String]) -> String {
        self.with("Concat", &parts.iter().map(String::as_str).collect::<Vec<_>>(), [int("axis", 1)])
    }

    pub fn into_model(self, metadata: &[(&str, String)]) -> Vec<u8> {
        let metadata_props =
            metadata.iter().map(|(key, value)| Property { key: key.to_string(), value: value.clone() }).collect();
        let (graph, opset_import) =
            (Some(Self { name: "policy".into(), ..self }), Some(OperatorSet { version: OPSET }));
        Model { ir_version: IR_VERSION, producer_name: "troupe".into(), graph, opset_import, metadata_props }
            .encode_to_vec()
    }
}
