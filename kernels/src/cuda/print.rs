//! The CUDA source of what depends on a graph: a kernel for each row program, and for each convolution's shape.

use std::collections::BTreeMap;

use super::convolution::can_be_implicit;
use crate::rows::{MOST_SUMMARIES, Maths, Place, Reduction, RowProgram, Source};
use crate::{Convolution, Picture, Window};

const START: &str =
    concat!(include_str!("source/shared.cu"), include_str!("source/rows.cu"), include_str!("source/convolution.cu"));
/// A value with more columns is kept in memory, since it would not fit in registers.
const WIDEST_IN_REGISTERS: usize = 24;
/// Columns that may be in registers at once. A thread has 255, and needs many for addresses and sums.
const MOST_IN_REGISTERS: usize = 128;

/// Each kernel's parameters and body, by its name.
type Printed = BTreeMap<String, (String, String)>;

fn module(start: &str, kernels: Printed) -> String {
    let kernel = |(name, (parameters, body)): (String, (String, String))| {
        format!("extern \"C\" __global__ void {name}({parameters}) {{\n{body}\n}}\n")
    };
    [start.into()].into_iter().chain(kernels.into_iter().map(kernel)).collect()
}

/// The types of a window, and of the images that it slides over.
fn types(Window { height, width, channels, size, stride }: Window, picture: Option<Picture>) -> [String; 2] {
    let shape = format!("Window<{height}, {width}, {channels}, {size}, {stride}>");
    let images = picture.map_or(format!("Maps<{shape}>"), |own| format!("Frames<{shape}, {}>", own.depth));
    [shape, images]
}

pub fn source(programs: &[&RowProgram], convolutions: &[(Convolution, Option<Picture>)]) -> String {
    let mut kernels = Printed::new();
    for &(Convolution { window, .. }, picture) in convolutions {
        let [shape, images] = types(window, picture);
        let parameters = format!("{images} images, Matrix patches");
        kernels.insert(cut_name(window, picture), (parameters, "images.cut(patches);".into()));
        if picture.is_none() {
            let body = format!("{shape}::unpatch(patches, maps, gradient);");
            kernels.insert(unpatch_name(window), ("Matrix patches, Matrix maps, Matrix gradient".into(), body));
        }
    }
    kernels.extend(programs.iter().enumerate().map(|(number, program)| (rows_name(number), rows(program))));
    module(START, kernels)
}

/// It compiles only for compute capability 8.0 and later.
pub fn implicit_source(convolutions: &[(Convolution, Option<Picture>)]) -> String {
    const START: &str = concat!(
        include_str!("source/shared.cu"),
        include_str!("source/convolution.cu"),
        include_str!("source/tensor_cores.cu"),
        include_str!("source/implicit.cu")
    );
    let mut kernels = Printed::new();
    for &(convolution, picture) in convolutions.iter().filter(|own| can_be_implicit(own)) {
        let [shape, images] = types(convolution.window, picture);
        let mut add = |product: &str, parameters: &[&str]| {
            let names: Vec<_> = parameters.iter().filter_map(|own| own.rsplit([' ', '*']).next()).collect();
            let body = format!("Implicit<{shape}, {}>::{product}({});", convolution.layer.outputs, names.join(", "));
            kernels.insert(implicit_name(product, convolution, picture), (parameters.join(", "), body));
        };
        let images = &format!("{images} images");
        add("convolve", &[images, "const float *weight", "Matrix y"]);
        add("share_gradient", &[images, "Matrix dy", "float *shares"]);
        add("join_gradient", &[images, "const float *shares", "unsigned count", "float *weight"]);
        if picture.is_none() {
            add("map_gradient", &["const float *weight", "Matrix dy", "Matrix maps", "Matrix dx"]);
        }
    }
    module(START, kernels)
}

/// The two kernels that `fusing.rs` launches, for these programs.
pub fn fused_source(programs: &[&RowProgram]) -> String {
    const START: &str = concat!(
        include_str!("source/shared.cu"),
        include_str!("source/rows.cu"),
        include_str!("source/layers.cu"),
        include_str!("source/fused.cu")
    );
    let case = |(number, program): (usize, &&RowProgram)| {
        let buffer = |buffer| format!("const Words b{buffer} = stage.words({});", buffer + 6);
        let row = one_row(program, |index, x| format!("values[{index} * rows + row] = {x};"));
        format!(
            "if (stage.kind() == PROGRAMS + {number}) {{ {}\n{row}}}\n",
            String::from_iter((0..buffers(program)).map(buffer))
        )
    };
    format!(
        "{START}extern \"C\" __global__ void fused_sums(const Stages stages) {{ run_sums(stages); }}\n\
         extern \"C\" __launch_bounds__(BLOCK, 1) __global__ void fused_rows(const Stages stages, unsigned rows, float *values) {{\n\
         run_stages(stages, rows, [&](const Stage &stage, unsigned row) {{\n\
         const float share = stage.real(1); float *spare = stage.start(5);\n{}}});\n}}\n",
        String::from_iter(programs.iter().enumerate().map(case))
    )
}

fn shape_name(Window { height, width, channels, size, stride }: Window) -> String {
    format!("{height}_{width}_{channels}_{size}_{stride}")
}

pub(super) fn cut_name(window: Window, picture: Option<Picture>) -> String {
    format!("cut_{}_{}", shape_name(window), picture.map_or(0, |picture| picture.depth))
}

pub(super) fn implicit_name(
    product: &str,
    Convolution { window, layer }: Convolution,
    picture: Option<Picture>,
) -> String {
    format!("{product}_{}_{}_{}", shape_name(window), picture.map_or(0, |picture| picture.depth), layer.outputs)
}

pub(super) fn unpatch_name(window: Window) -> String {
    format!("unpatch_{}", shape_name(window))
}

pub(super) fn rows_name(number: usize) -> String {
    format!("rows_{number}")
}

/// Whether a step's columns are kept, and not worked out from their sources at each use.
fn is_kept(source: Source) -> bool {
    !matches!(
        source,
        Source::Share
            | Source::Read(_)
            | Source::Maths(Maths::Constant(_) | Maths::Counting(_) | Maths::Slice(_) | Maths::Repeat)
            | Source::Maths(Maths::Transpose(..))
    )
}

/// The width of the widest values that this program can keep in registers.
fn widest(program: &RowProgram) -> usize {
    let end = program.steps.len();
    let mut last_use = vec![0; end];
    program.writes.iter().map(|(step, _)| step).chain(&program.summaries).for_each(|&step| last_use[step] = end);
    for (number, step) in program.steps.iter().enumerate().rev() {
        let until = if is_kept(step.source) { number } else { last_use[number] };
        step.inputs.iter().for_each(|&input| last_use[input] = last_use[input].max(until));
    }
    let alive = |widest: usize, now: usize| -> usize {
        let kept =
            program.steps[..=now].iter().zip(&last_use).filter(|(step, until)| is_kept(step.source) && **until >= now);
        kept.map(|(step, _)| step.width).filter(|&width| width <= widest).sum()
    };
    let fits = |&widest: &usize| (0..end).all(|now| alive(widest, now) <= MOST_IN_REGISTERS);
    [WIDEST_IN_REGISTERS, 8, 4, 1].into_iter().find(fits).unwrap_or(0)
}

/// Spare words for each row.
pub(super) fn wide_columns(program: &RowProgram) -> usize {
    let kept = program.steps.iter().filter(|step| is_kept(step.source));
    let widest = widest(program);
    kept.map(|step| step.width).filter(|&width| width > widest).sum()
}

pub(super) fn buffers(program: &RowProgram) -> usize {
    let read = program.steps.iter().filter_map(|step| match step.source {
        Source::Read(Place { buffer, .. }) | Source::Look { buffer, .. } | Source::Statistic { buffer, .. } => {
            Some(buffer)
        }
        Source::Maths(_) | Source::Share => None,
    });
    read.chain(program.writes.iter().map(|(_, place)| place.buffer)).max().map_or(0, |last| last + 1)
}

fn placed(Place { buffer, offset, stride }: Place, column: &str) -> String {
    format!("b{buffer}.start[{offset}ull + row * {stride}ull + {column}]")
}

/// The expression for one column of a step.
fn element(program: &RowProgram, number: usize, column: &str) -> String {
    let step = &program.steps[number];
    match step.source {
        Source::Share => "share".into(),
        Source::Read(place) => placed(place, column),
        Source::Maths(Maths::Constant(bits)) => format!("__uint_as_float({bits:#x}u)"),
        Source::Maths(Maths::Counting(period)) => format!("(float)({column} % {period})"),
        Source::Maths(Maths::Slice(start)) => element(program, step.inputs[0], &format!("({column} + {start})")),
        Source::Maths(Maths::Repeat) => {
            let times = step.width / program.steps[step.inputs[0]].width;
            element(program, step.inputs[0], &format!("({column} / {times})"))
        }
        Source::Maths(Maths::Transpose(rows, columns)) => {
            element(program, step.inputs[0], &format!("Transposed<{rows}, {columns}>({column})"))
        }
        _ => format!("v{number}[{column}]"),
    }
}

/// Only an unrolled loop can index registers. Any other must stay a loop, or its values would end up in them too.
fn repeated(variable: &str, count: usize, is_unrolled: bool, body: &str) -> String {
    let times = if is_unrolled { "" } else { " 1" };
    format!("\n#pragma unroll{times}\nfor (unsigned {variable} = 0; {variable} < {count}; {variable}++) {{ {body} }}\n")
}

/// The statements that work out a step which is kept.
fn statements(program: &RowProgram, number: usize, widest: usize) -> String {
    let each = |variable, count, width: usize, body: &str| repeated(variable, count, width <= widest, body);
    let step = &program.steps[number];
    let input = |position: usize, column: &str| element(program, step.inputs[position], column);
    let input_width = |position: usize| program.steps[step.inputs[position]].width;
    let value = match step.source {
        Source::Look { buffer, is_bytes } => {
            let kind = if is_bytes { "unsigned char" } else { "float" };
            format!("look<{kind}>(b{buffer}, {}, {}, i)", input(0, "0"), step.width)
        }
        Source::Statistic { buffer, index, statistic } => {
            format!("{statistic:?}(((const Totals *)b{buffer}.start)[{index}])")
        }
        Source::Maths(Maths::Unary(unary)) => format!("{unary:?}({})", input(0, "i")),
        Source::Maths(Maths::Binary(binary)) => format!("{binary:?}({}, {})", input(0, "i"), input(1, "i")),
        Source::Maths(Maths::Select) => format!("{} != 0.0f ? {} : {}", input(0, "i"), input(1, "i"), input(2, "i")),
        Source::Maths(Maths::Reduce(reduction)) => {
            let group = input_width(0) / step.width;
            let next = input(0, &format!("(i * {group} + j + 1)"));
            let (combine, result) = match reduction {
                Reduction::Sum => (format!("so_far += {next};"), "so_far"),
                Reduction::Max => (format!("so_far = Max(so_far, {next});"), "so_far"),
                Reduction::ArgMax => (format!("if (so_far < {next}) so_far = {next}, best = j + 1;"), "best"),
            };
            let best = if reduction == Reduction::ArgMax { "unsigned best = 0;" } else { "" };
            let start = format!("float so_far = {}; {best}", input(0, &format!("(i * {group})")));
            let rest = if group > 1 { each("j", group - 1, input_width(0), &combine) } else { String::new() };
            return each("i", step.width, step.width, &format!("{start}{rest}v{number}[i] = {result};"));
        }
        _ => {
            let start = |position: usize| (0..position).map(input_width).sum::<usize>();
            let part = |position: usize| {
                let body = format!("v{number}[{} + i] = {};", start(position), input(position, "i"));
                each("i", input_width(position), input_width(position), &body)
            };
            return (0..step.inputs.len()).map(part).collect();
        }
    };
    each("i", step.width, step.width, &format!("v{number}[i] = {value};"))
}

/// The statements for one row. `summarise` gives that for a summary, from its position and its expression.
fn one_row(program: &RowProgram, summarise: impl Fn(usize, String) -> String) -> String {
    assert!(program.summaries.len() <= MOST_SUMMARIES, "a pass has at most {MOST_SUMMARIES} summaries");
    let mut row = String::new();
    let mut spare_columns = 0;
    let widest = widest(program);
    for (number, step) in program.steps.iter().enumerate().filter(|(_, step)| is_kept(step.source)) {
        if step.width > widest {
            row += &format!("const Wide v{number}{{spare + {spare_columns}ull * rows + row, rows}};");
            spare_columns += step.width;
        } else {
            row += &format!("float v{number}[{}];", step.width);
        }
        row += &statements(program, number, widest);
    }
    for (index, &step) in program.summaries.iter().enumerate() {
        row += &summarise(index, element(program, step, "0"));
    }
    // A value that is only read may be in a place that is written, so all such are taken first.
    let is_single = |step: usize| program.steps[step].width == 1;
    for (position, &(step, _)) in program.writes.iter().enumerate().filter(|(_, (step, _))| is_single(*step)) {
        row += &format!("const float w{position} = {};\n", element(program, step, "0"));
    }
    for (position, &(step, place)) in program.writes.iter().enumerate() {
        let value = if is_single(step) { format!("w{position}") } else { element(program, step, "i") };
        let width = program.steps[step].width;
        row += &repeated("i", width, width <= widest, &format!("{} = {value};", placed(place, "i")));
    }
    row
}

/// The parameters and the body of a kernel in which a thread takes whole rows.
fn rows(program: &RowProgram) -> (String, String) {
    let add = |index, x| format!("{{ const double x = {x}; own[2 * {index}] += x; own[2 * {index} + 1] += x * x; }}\n");
    let row = one_row(program, add);
    let mut body = format!("for (unsigned row = thread_number(); row < rows; row += gridDim.x * BLOCK) {{\n{row}}}");
    if let count @ 1.. = program.summaries.len() {
        body = format!(
            "double own[2 * {count}] = {{}};\n{body}\nsummarise(own_grid(), own, workspace, totals, accumulate, rows);"
        );
    }
    let buffers: String = (0..buffers(program)).map(|buffer| format!(", Words b{buffer}")).collect();
    (
        format!(
            "unsigned rows, float share, int accumulate, Totals *totals, Workspace workspace, float *spare{buffers}"
        ),
        body,
    )
}
