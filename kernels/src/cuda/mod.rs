//! The kernels on a GPU: cuBLAS for products and `kernels.cu` for the rest, all loaded at run time.

mod api;
mod card;
mod compile;
pub mod discovery;
pub mod libraries;
mod memory;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

pub use self::card::Context;
use self::card::{Card, Matrix};
pub use self::compile::compile;
pub use self::memory::DeviceBuffer;
use crate::{
    Activation, AdamStep, Affine, Appetite, Cell, CellStep, Convolution, Element, Images, Kernels, Region, View,
    ViewMut, Weights, Window,
};

/// Rows that one product with a vector of ones adds up.
const ONES: usize = 1 << 14;
/// Partial sums in the first pass of a sum of squares.
const PARTS: usize = 1 << 12;

pub struct Cuda {
    card: Arc<Card>,
    ones: DeviceBuffer<f32>,
    partial_sums: DeviceBuffer<f64>,
}

/// Launches a kernel of `kernels.cu` on `$threads` threads.
macro_rules! launch {
    ($cuda:expr, $name:expr, $threads:expr, $($argument:expr),+) => {{
        let (name, threads) = ($name, $threads);
        // The values live until the end of the `match`.
        match &mut [$(std::ptr::from_ref(&$argument).cast_mut().cast()),+] {
            // SAFETY: each use lists its kernel's parameters in order, with addresses that were
            // checked against their buffers; tests run every kernel against its twin on the CPU.
            arguments => unsafe { $cuda.card.launch(name, threads, arguments) },
        }
    }};
}

impl Cuda {
    /// cuBLAS and NVRTC are looked for on the loader's path, and then in `folders`.
    pub fn open(context: Context, folders: &[PathBuf]) -> Result<Self> {
        Self::on(Arc::new(Card::open(context, folders)?))
    }

    /// The kernels on the same card again, with no second context or compilation.
    pub fn try_clone(&self) -> Result<Self> {
        Self::on(self.card.clone())
    }

    /// `cap` gets the card's size, and gives the most that all buffers on it may take from now on.
    pub fn limit(&self, cap: impl FnOnce(usize) -> usize) {
        self.card.budget.store(cap(self.card.total).min(memory::most_of(self.card.total)), Relaxed);
    }

    fn on(card: Arc<Card>) -> Result<Self> {
        let mut ones = DeviceBuffer::zeroed(&card, ONES)?;
        ones.write(&vec![1.0; ONES]);
        Ok(Self { ones, partial_sums: DeviceBuffer::zeroed(&card, PARTS)?, card })
    }
}

impl View<'_, Cuda> {
    fn matrix(self) -> Matrix {
        self.buffer.matrix(self.at)
    }
}

impl ViewMut<'_, Cuda> {
    fn matrix(&self) -> Matrix {
        self.buffer.matrix(self.at)
    }
}

fn weight(layer: Affine) -> Region {
    Region { offset: layer.offset, ..Region::new(layer.outputs, layer.inputs) }
}

fn window_fields(w: Window) -> [usize; 7] {
    [w.height, w.width, w.channels, w.size, w.stride, w.out_height(), w.out_width()]
}

impl Cuda {
    /// Writes one row for each position of the window on each image.
    fn patches(&self, window: Window, images: Images<Self>, patches: ViewMut<Self>) {
        let (count, threads) = (patches.at.rows.div_ceil(window.positions()), patches.at.rows * patches.at.cols);
        assert_eq!(patches.at.cols, window.patch_len());
        match images {
            Images::Maps(maps) => {
                assert_eq!(maps.at.size(), (count, window.image_len()));
                launch!(self, "cut_maps", threads, window_fields(window), maps.matrix(), patches.matrix());
            }
            Images::Frames { frames, stride, offset, rows, first, scale } => {
                let (frames, rows) =
                    (frames.address(offset..offset + window.image_len()), rows.address(first..first + count));
                launch!(
                    self,
                    "cut_frames",
                    threads,
                    window_fields(window),
                    frames,
                    stride,
                    rows,
                    scale,
                    patches.matrix()
                );
            }
        }
    }

    /// Sums the patches' gradients into their images', and zeroes those where `maps` is not positive.
    fn unpatch(&self, window: Window, patches: View<Self>, maps: View<Self>, gradient: ViewMut<Self>) {
        let (count, len) = (maps.at.rows, window.image_len());
        assert_eq!([maps.at.size(), gradient.at.size()], [(count, len); 2]);
        assert_eq!(patches.at.size(), (count * window.positions(), window.patch_len()));
        launch!(
            self,
            "unpatch",
            count * len,
            window_fields(window),
            patches.matrix(),
            maps.matrix(),
            gradient.matrix()
        );
    }
}

impl Kernels for Cuda {
    type Buffer<T: Element> = DeviceBuffer<T>;

    const PACKS: bool = false;
    /// cuBLAS picks its kernels by the shape of a product.
    const KEEPS_ROWS_APART: bool = false;

    fn appetite(&self) -> Appetite {
        let room = self.card.budget.load(Relaxed);
        Appetite { threads: 1, spare_floats: (room / 32).min(1 << 26), room: Some(room) }
    }

    fn for_each<W: Send, T: Send>(
        &self,
        workers: &mut [W],
        tasks: &mut [T],
        work: impl Fn(&mut W, usize, &mut T) + Sync,
    ) {
        tasks.iter_mut().enumerate().for_each(|(i, task)| work(&mut workers[0], i, task));
    }

    fn alloc<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeroed(&self.card, len)
    }

    fn upload<T: Element>(&self, from: &[T], to: &mut DeviceBuffer<T>) {
        to.write(from);
    }

    fn download(&self, from: &DeviceBuffer<f32>, offset: usize, to: &mut [f32]) -> Result<()> {
        from.read(offset, to)
    }

    fn zero(&self, buffer: &mut DeviceBuffer<f32>) {
        buffer.zero();
    }

    fn copy(&self, from: View<Self>, scale: Option<View<Self>>, to: ViewMut<Self>) {
        assert!(from.at.size() == to.at.size() && scale.is_none_or(|scale| scale.at.size() == (to.at.rows, 1)));
        let scale = scale.map(View::matrix).unwrap_or_default();
        launch!(self, "copy_rows", to.at.rows * to.at.cols, from.matrix(), scale, to.matrix());
    }

    fn gather(&self, from: View<Self>, rows: &DeviceBuffer<u32>, to: ViewMut<Self>) {
        assert_eq!(from.at.cols, to.at.cols);
        launch!(self, "gather", to.at.rows * to.at.cols, from.matrix(), rows.address(0..to.at.rows), to.matrix());
    }

    fn pack(&self, _: Affine, _: &mut Weights<Self>) {}

    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>) {
        self.card.multiply((x.matrix(), false), (weights.flat.matrix(weight(layer)), true), false, y.matrix());
        let (bias, summed) = (weights.flat.address(layer.bias()), i32::from(layer.inputs > 0));
        launch!(self, "activate", y.at.rows * y.at.cols, y.matrix(), bias, summed, (activation as i32));
    }

    fn input_gradient(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        dy: View<Self>,
        accumulate: bool,
        through: Option<(Activation, View<Self>)>,
        dx: ViewMut<Self>,
    ) {
        let used = weights.flat.matrix(weight(layer).cols(0..dx.at.cols));
        self.card.multiply((dy.matrix(), false), (used, false), accumulate, dx.matrix());
        if let Some((activation, x)) = through.filter(|(activation, _)| *activation != Activation::Identity) {
            assert_eq!(x.at.size(), dx.at.size());
            launch!(self, "derive", dx.at.rows * dx.at.cols, x.matrix(), (activation as i32), dx.matrix());
        }
    }

    fn weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, gradient: &mut DeviceBuffer<f32>) {
        self.card.multiply((dy.matrix(), true), (x.matrix(), false), true, gradient.matrix(weight(layer)));
        let bias = gradient.matrix(Region { offset: layer.bias().start, ..Region::new(1, layer.outputs) });
        for first in (0..dy.at.rows).step_by(ONES) {
            let part = dy.buffer.matrix(dy.at.rows(first..dy.at.rows.min(first + ONES)));
            self.card.multiply((self.ones.matrix(Region::new(1, part.rows)), false), (part, false), true, bias);
        }
    }

    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: &mut DeviceBuffer<f32>,
        y: ViewMut<Self>,
    ) {
        let patches = Region::new(y.at.rows, convolution.layer.inputs);
        self.patches(convolution.window, images, patches.of_mut(spare));
        self.affine(convolution.layer, weights, patches.of(spare), Activation::Relu, y);
    }

    /// Patches are cut again: keeping them would take several times the memory of the maps.
    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: &mut DeviceBuffer<f32>,
        dy: View<Self>,
        gradient: &mut DeviceBuffer<f32>,
    ) {
        let patches = Region::new(dy.at.rows, convolution.layer.inputs);
        self.patches(convolution.window, images, patches.of_mut(spare));
        self.weight_gradient(convolution.layer, patches.of(spare), dy, gradient);
    }

    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        spare: &mut DeviceBuffer<f32>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    ) {
        let patches = Region::new(dy.at.rows, convolution.layer.inputs);
        self.input_gradient(convolution.layer, weights, dy, false, None, patches.of_mut(spare));
        self.unpatch(convolution.window, patches.of(spare), maps, dx);
    }

    fn cell(&self, step: CellStep<Self>, next_state: ViewMut<Self>) {
        let (rows, size) = step.checked_size(next_state.at);
        let (gates, from_state, state) = (step.from_input.matrix(), step.from_state.matrix(), step.state.matrix());
        let name = if step.cell == Cell::Lstm { "lstm" } else { "gru" };
        launch!(self, name, rows * size, size, gates, from_state, state, next_state.matrix());
    }

    fn cell_gradient(
        &self,
        step: CellStep<Self>,
        output_gradient: View<Self>,
        keep: View<Self>,
        carried: ViewMut<Self>,
    ) {
        let (rows, size) = step.checked_size(carried.at);
        assert_eq!([output_gradient.at.size(), keep.at.size()], [(rows, size), (rows, 1)]);
        let (gates, from_state, state) = (step.from_input.matrix(), step.from_state.matrix(), step.state.matrix());
        let name = if step.cell == Cell::Lstm { "lstm_gradient" } else { "gru_gradient" };
        launch!(
            self,
            name,
            rows * size,
            size,
            gates,
            from_state,
            state,
            output_gradient.matrix(),
            keep.matrix(),
            carried.matrix()
        );
    }

    fn add(&self, parts: &[&DeviceBuffer<f32>], total: &mut DeviceBuffer<f32>) {
        let len = total.len();
        for part in parts {
            launch!(self, "add", len, len, part.address(0..len), total.whole());
        }
    }

    fn sum_of_squares(&self, buffer: &DeviceBuffer<f32>) -> Result<f64> {
        launch!(self, "sum_squares", PARTS, buffer.len(), buffer.whole(), PARTS, self.partial_sums.whole());
        let mut sums = [0.0; PARTS];
        self.partial_sums.read(0, &mut sums)?;
        Ok(sums.iter().sum())
    }

    fn adam(
        &self,
        step: AdamStep,
        gradient: &DeviceBuffer<f32>,
        moments: &mut [DeviceBuffer<f32>; 2],
        parameters: &mut DeviceBuffer<f32>,
    ) {
        let len = parameters.len();
        let [gradient, first, second] = [gradient, &moments[0], &moments[1]].map(|buffer| buffer.address(0..len));
        launch!(self, "adam", len, len, step, gradient, first, second, parameters.whole());
    }
}
