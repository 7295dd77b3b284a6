//! Each of [`Kernels`]' operations as launches, once its shapes have been checked.
#![allow(unsafe_code, reason = "FFI")]

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::card::Stream;
use super::fusing::{Launch, Work};
use super::handles::Function;
use super::launch::{Argument, BLOCK, elements, launch, parts, span, threads};
use super::memory::Span;
use super::race::Race;
use super::transit::Staged;
use super::{Cuda, DeviceBuffer, Precision, SHARES, print};
use crate::rows::{Place, RowCall, RowProgram, Source, Totals};
use crate::transfer::Contents;
use crate::{
    Activation, AdamStep, Affine, Buffer, Capacity, Cell, Convolution, Courier, Cursor, Delivery, Images, Kernels,
    Later, MuonMatrix, Normaliser, Picture, Recurrence, Unrolled, UnrolledGradients, View, ViewMut, Weights, Window,
    Words, WordsMut,
};

/// A layer with more weights goes to cuBLAS.
const SMALL_LAYER: usize = 128 * 128;
/// The side of a block's square in `dense.cu`.
const TILE: usize = 32;
/// The most blocks along a grid's second axis.
const GRID_HEIGHT: usize = 65_535;

pub struct Program {
    number: usize,
    function: Function,
    source: RowProgram,
    wide_columns: usize,
}

fn is_small(layer: Affine) -> bool {
    layer.inputs * layer.outputs <= SMALL_LAYER
}

fn tiles(rows: usize, cols: usize) -> [usize; 3] {
    [rows.div_ceil(TILE), cols.div_ceil(TILE), 1]
}

/// Those tiles, with a sum's rows shared out among as many blocks as help and as the workspace has room for.
fn shared_out([x, y, _]: [usize; 3], rows: usize, least_rows: usize) -> [usize; 3] {
    [x, y, (rows / least_rows).min(SHARES / (x * y)).clamp(1, 256)]
}

impl Cuda {
    pub(super) fn large_affine(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        x: View<Self>,
        by: Activation,
        mut y: ViewMut<Self>,
    ) {
        let (weight, bias) = parts(layer, weights.flat.words());
        self.multiply(layer, (x, false), (weight, true), false, y.reborrow());
        launch!(stage [] -> y, self, "activate", elements(&y), bias, by as usize, y);
    }

    pub(super) fn large_weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, gradient: WordsMut<Self>) {
        let (weight, bias) = parts(layer, gradient);
        self.multiply(layer, (dy, true), (x, false), true, weight);
        self.bias_gradient(dy, bias);
    }

    pub(super) fn bias_gradient(&self, dy: View<Self>, bias: WordsMut<Self>) {
        launch!(sum bias, self, "bias_gradient", shared_out(tiles(dy.cols, 1), dy.rows, 256), dy, bias, self.workspace());
    }
}

impl Kernels for Cuda {
    type Buffer = DeviceBuffer;
    type Program = Program;
    type Recording = Race;

    /// cuBLAS takes its fastest kernels only for matrices that start on such a boundary.
    const ALIGNMENT: usize = 32;
    const PACKS: bool = false;
    const REPLACES_GRADIENTS: bool = false;
    /// cuBLAS picks its kernels by the shape of a product.
    const KEEPS_ROWS_APART: bool = false;

    fn capacity(&self) -> Capacity {
        let memory = self.card.budget.load(Relaxed);
        Capacity { threads: 1, spare_words: (memory / 32).min(1 << 29), memory: Some(memory) }
    }

    fn rounds(&self, layer: Affine, window: Option<Window>) -> bool {
        self.mode.precision == Precision::Bf16 && (window.is_some() || !is_small(layer))
    }

    fn for_each<W: Send, T: Send>(&self, workers: &mut [W], tasks: &mut [T], work: impl Fn(&mut W, &mut T) + Sync) {
        tasks.iter_mut().for_each(|task| work(&mut workers[0], task));
    }

    fn alloc(&self, words: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::new(&self.card, 4 * words)
    }

    fn upload(&self, from: &[u8], to: WordsMut<Self>) {
        if !from.is_empty() {
            self.transit.upload(from, to);
        }
    }

    fn download(&self, from: Words<Self>, to: &mut [f32]) -> Result<()> {
        if to.is_empty() { Ok(()) } else { self.transit.download(from, bytemuck::cast_slice_mut(to)) }
    }

    fn fetch(&self, from: Words<Self>) -> Result<Later<Vec<f32>>> {
        self.transit.fetch(from)
    }

    fn courier(&self) -> Courier {
        Courier(Some(self.transit.clone()))
    }

    fn unpack(&self, deliveries: &[Delivery], buffers: &mut [DeviceBuffer]) -> Result<()> {
        let mut parcels: Vec<&Staged> = Vec::new();
        let mut moves = Vec::new();
        for delivery in deliveries {
            let Contents::Card(parcel) = &delivery.parcel.0 else { panic!("the parcel was not sent to a GPU") };
            let (from, bytes) = parcel.part(delivery.part);
            assert!(delivery.at + bytes <= buffers[delivery.buffer].bytes);
            moves.push([from, buffers[delivery.buffer].start + delivery.at as u64, bytes as u64]);
            parcels.push(parcel);
        }
        parcels.dedup_by(|a, b| std::ptr::eq(*a, *b));
        moves.retain(|[_, _, bytes]| *bytes > 0);
        Staged::around(&parcels, || {
            for moves in moves.chunks(GRID_HEIGHT) {
                // Kernels on one stream run in turn, so the partial sums' workspace is free.
                let table = WordsMut::<Self>::lent(self.workspaces[1].start as usize, self.workspaces[1].bytes / 4);
                self.upload(bytemuck::cast_slice(moves), table);
                let longest = moves.iter().map(|[_, _, bytes]| *bytes as usize).max().unwrap_or(0);
                launch!(
                    self,
                    "unpack",
                    [longest.div_ceil(256 * BLOCK).min(256), moves.len(), 1],
                    self.workspaces[1].words()
                );
            }
        });
        self.card.check()
    }

    fn compile(
        &mut self,
        programs: &[&RowProgram],
        convolutions: &[(Convolution, Option<Picture>)],
    ) -> Result<Vec<Program>> {
        let fused = (self.mode.fuses && self.can_record()).then(|| print::fused_source(programs));
        let implicit = self.mode.is_implicit.then(|| print::implicit_source(convolutions));
        for source in [print::source(programs, convolutions)].into_iter().chain(fused).chain(implicit) {
            let mut modules = self.modules.lock().expect("no holder panics");
            if !modules.contains_key(&source) {
                modules.insert(source.clone(), Function::load_all(&self.card, &source)?);
            }
            self.functions.extend(modules[&source].clone());
        }
        let program = |(number, &source): (usize, &&RowProgram)| Program {
            number,
            function: self.functions[&print::rows_name(number)].clone(),
            source: source.clone(),
            wide_columns: print::wide_columns(source),
        };
        Ok(programs.iter().enumerate().map(program).collect())
    }

    fn can_record(&self) -> bool {
        self.mode.captures && self.why_no_graphs().is_none()
    }

    fn record(&self, work: impl FnMut() -> Result<()>) -> Result<Race> {
        self.race(work).map_err(|error| {
            let cause = format!("{error:#}").lines().next().unwrap_or_default().to_owned();
            anyhow::anyhow!(
                self.card.why_no_graphs.get_or_init(|| format!("a CUDA graph cannot be made: {cause}")).clone()
            )
        })
    }

    fn replay(&self, race: &Race) {
        race.launch();
    }

    fn end_block(&self) {
        self.flush();
    }

    fn check(&self) -> Result<()> {
        self.card.check()
    }

    fn zero(&self, words: WordsMut<Self>) {
        if !words.is_empty() {
            self.card.note("zeroing", self.card.stream(Stream::Work).memset_zeros(&mut Span::of(&self.card, &words)));
        }
    }

    fn copy(&self, from: View<Self>, to: ViewMut<Self>) {
        assert_eq!(from.size(), to.size());
        launch!(stage [from] -> to, self, "copy_rows", elements(&to), from, to);
    }

    fn count(&self, first: usize, rows: WordsMut<Self>) {
        launch!(self, "count_rows", threads(rows.len()), first, rows);
    }

    fn draw(&self, cursor: WordsMut<Self>, length: usize, rows: WordsMut<Self>) {
        assert!(cursor.len() == Cursor::WORDS && rows.len().is_multiple_of(length));
        launch!(self, "draw", threads(rows.len()), cursor, length, rows, self.workspace());
    }

    fn gather(&self, from: View<Self>, rows: View<Self>, normaliser: Option<Normaliser<Self>>, to: ViewMut<Self>) {
        assert!(rows.cols == 1 && to.size() == (rows.rows, from.cols));
        let [means, scales, choice, clip] = normaliser.map_or([Argument::none(); 4], |own| {
            assert!(own.means.size() == own.scales.size() && own.means.cols == from.cols && own.means.rows > 0);
            [own.means.into(), own.scales.into(), own.choice.map_or(Argument::none(), Argument::from), own.clip.into()]
        });
        launch!(stage [rows] -> to, self, "gather", elements(&to), from, rows, means, scales, choice, clip, to);
    }

    fn spare_words(program: &Program, rows: usize) -> usize {
        program.wide_columns * rows
    }

    fn run(&self, program: &Program, call: RowCall<Self>) {
        let RowProgram { steps, writes, summaries } = &program.source;
        let holds = |place: Place, width: usize| {
            place.offset + (call.rows - 1) * place.stride + width <= call.buffer(place.buffer).len()
        };
        assert!(steps.iter().all(|step| match step.source {
            Source::Read(place) => holds(place, step.width),
            Source::Statistic { buffer, index, .. } => (index + 1) * Totals::WORDS <= call.buffer(buffer).len(),
            _ => true,
        }));
        assert!(
            writes.iter().all(|&(step, place)| place.buffer < call.writes.len() && holds(place, steps[step].width))
        );
        assert!(call.totals.len() >= summaries.len() * Totals::WORDS);
        assert!(call.spare.len() >= Self::spare_words(program, call.rows));
        let mut arguments = vec![
            call.rows.into(),
            call.share.into(),
            usize::from(call.accumulate).into(),
            call.totals.shared().into(),
            self.workspace(),
            call.spare.shared().into(),
        ];
        arguments.extend((0..print::buffers(&program.source)).map(|number| Argument::from(call.buffer(number))));
        let launch = Launch {
            function: program.function.clone(),
            blocks: [call.rows.div_ceil(BLOCK).min(SHARES), 1, 1],
            arguments,
        };
        // SAFETY: these are the parameters that `print` gives it. It checks its own look-ups, and the rest is checked above.
        unsafe { self.stage(Work::Program(launch, program.number, summaries.len()), call.rows, &[]) }
    }

    fn scan(&self, length: usize, terms: View<Self>, factors: View<Self>, sums: ViewMut<Self>) {
        assert_eq!([terms.size(), factors.size(), sums.size()], [(sums.rows, 1); 3]);
        launch!(self, "scan", threads(sums.rows / length), length, terms, factors, sums);
    }

    fn pack(&self, _: Affine, _: &mut Weights<Self>) {}

    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>) {
        assert_eq!((x.cols, y.size()), (layer.inputs, (x.rows, layer.outputs)));
        if !is_small(layer) {
            return self.large_affine(layer, weights, x, activation, y);
        }
        let (weight, bias) = parts(layer, weights.flat.words());
        launch!(stage [x] -> y, self, "dense", tiles(y.rows, y.cols), x, weight, bias, activation as usize, y);
    }

    fn derive(&self, activation: Activation, y: View<Self>, dy: View<Self>, dx: ViewMut<Self>) {
        assert_eq!([y.size(), dy.size()], [dx.size(); 2]);
        launch!(stage [y, dy] -> dx, self, "derive", elements(&dx), activation as usize, y, dy, dx);
    }

    fn input_gradient(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        dy: View<Self>,
        accumulate: bool,
        through: Option<(Activation, View<Self>)>,
        mut dx: ViewMut<Self>,
    ) {
        assert_eq!((dy.cols, dx.size()), (layer.outputs, (dy.rows, layer.inputs)));
        assert!(through.is_none_or(|(_, x)| x.size() == dx.size()));
        let (weight, _) = parts(layer, weights.flat.words());
        let gate = through.map_or(dy, |(_, x)| x);
        let (activation, x) = through.map_or((Activation::Identity, Argument::none()), |(by, x)| (by, x.into()));
        if is_small(layer) {
            let accumulate = usize::from(accumulate);
            launch!(
                stage [dy, gate] -> dx,
                self,
                "dense_input_gradient",
                tiles(dx.rows, dx.cols),
                dy,
                weight,
                accumulate,
                activation as usize,
                x,
                dx
            );
        } else {
            self.multiply(layer, (dy, false), (weight, false), accumulate, dx.reborrow());
            if activation != Activation::Identity {
                launch!(stage [gate] -> dx, self, "derive", elements(&dx), activation as usize, x, dx.shared(), dx);
            }
        }
    }

    fn weight_gradient(
        &self,
        layer: Affine,
        x: View<Self>,
        dy: View<Self>,
        accumulate: bool,
        gradient: WordsMut<Self>,
    ) {
        assert!(accumulate);
        assert_eq!((x.cols, dy.size()), (layer.inputs, (x.rows, layer.outputs)));
        if !is_small(layer) {
            return self.large_weight_gradient(layer, x, dy, gradient);
        }
        let (weight, bias) = parts(layer, gradient);
        let blocks = shared_out(tiles(layer.outputs, layer.inputs + 1), dy.rows, 128);
        launch!(sum bias, self, "dense_weight_gradient", blocks, x, dy, weight, bias, self.workspace());
    }

    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: WordsMut<Self>,
        y: ViewMut<Self>,
    ) {
        self.apply_filters(convolution, weights, images, spare, y);
    }

    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: WordsMut<Self>,
        dy: View<Self>,
        gradient: WordsMut<Self>,
    ) {
        self.filter_gradient(convolution, images, spare, dy, gradient);
    }

    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        spare: WordsMut<Self>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    ) {
        self.map_gradient(convolution, weights, dy, spare, maps, dx);
    }

    fn recur(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        [from_input, keep, first]: [View<Self>; 3],
        spare: WordsMut<Self>,
        unrolled: Unrolled<ViewMut<Self>>,
    ) {
        let rows = keep.rows;
        assert_eq!([first.size(), unrolled.after.size(), unrolled.before.size()], [(rows, core.state_width()); 3]);
        assert_eq!(
            [from_input.size(), unrolled.gates.size(), unrolled.from_state.size()],
            [(rows, core.gate_width()); 3]
        );
        let (weight, bias) = parts(core.layer, weights.flat.words());
        let transposed = spare.matrix(weight.cols, weight.rows);
        launch!(self, "transpose", elements(&weight), weight, transposed.shared());
        let is_lstm = usize::from(core.cell == Cell::Lstm);
        launch!(
            self,
            "recur",
            [rows / length, 1, 1],
            is_lstm,
            length,
            transposed,
            bias,
            from_input,
            keep,
            first,
            &unrolled
        );
    }

    fn recur_back(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        [output_gradient, keep]: [View<Self>; 2],
        unrolled: &Unrolled<View<Self>>,
        UnrolledGradients { from_input, from_state, carried }: UnrolledGradients<Self>,
    ) {
        let rows = keep.rows;
        assert_eq!([unrolled.after.size(), unrolled.before.size()], [(rows, core.state_width()); 2]);
        let gates = [from_input.size(), from_state.size(), unrolled.gates.size(), unrolled.from_state.size()];
        assert_eq!(gates, [(rows, core.gate_width()); 4]);
        assert_eq!(
            [output_gradient.size(), carried.size()],
            [(rows, core.size()), (rows / length, core.state_width())]
        );
        let (weight, _) = parts(core.layer, weights.flat.words());
        let is_lstm = usize::from(core.cell == Cell::Lstm);
        let blocks = [rows / length, 1, 1];
        launch!(
            self,
            "recur_back",
            blocks,
            is_lstm,
            length,
            weight,
            output_gradient,
            keep,
            unrolled,
            from_input,
            from_state,
            carried
        );
    }

    fn add(&self, parts: &[DeviceBuffer], _: WordsMut<Self>) {
        assert!(parts.is_empty(), "a GPU takes a minibatch in one lane");
    }

    fn add_totals(&self, parts: &[DeviceBuffer], total: WordsMut<Self>) {
        self.add(parts, total);
    }

    fn sum_squares(&self, values: Words<Self>, totals: WordsMut<Self>) {
        assert!(totals.len() >= Totals::WORDS);
        launch!(
            self,
            "sum_squares",
            [values.len().div_ceil(8 * BLOCK).min(SHARES), 1, 1],
            values,
            totals,
            self.workspace()
        );
    }

    fn blend(&self, share: f32, from: Words<Self>, to: WordsMut<Self>) {
        assert_eq!(from.len(), to.len());
        launch!(self, "blend", threads(to.len()), share, from, to);
    }

    fn adam(&self, step: Words<Self>, gradient: Words<Self>, moments: [WordsMut<Self>; 2], parameters: WordsMut<Self>) {
        let [first, second] = moments;
        assert!(
            [gradient.len(), first.len(), second.len()] == [parameters.len(); 3]
                && 4 * step.len() == size_of::<AdamStep>()
        );
        launch!(self, "adam", threads(parameters.len()), step, gradient, first, second, parameters);
    }

    fn muon(&self, step: Words<Self>, shape: MuonMatrix, gradient: Words<Self>, changed: [WordsMut<Self>; 3]) {
        assert_eq!([gradient.len(), changed[0].len(), changed[1].len()], [shape.rows * shape.cols; 3]);
        assert_eq!(4 * step.len(), size_of::<AdamStep>());
        self.muon_step(step, shape, gradient, changed);
    }
}
