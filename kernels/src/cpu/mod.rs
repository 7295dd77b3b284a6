//! The kernels on the host: vectorised for the instruction set found at run time, and threaded.

mod buffer;
mod cells;
mod convolution;
mod dense;
mod operands;
mod pool;
mod product;
mod simd;
mod sums;

use anyhow::{Context, Result};

pub use self::buffer::Aligned;
use self::pool::Pool;
pub use self::simd::Isa;
use crate::{
    Activation, AdamStep, Affine, Appetite, Cell, CellStep, Convolution, Element, Images, Kernels, View, ViewMut,
    Weights,
};

/// Elements in one thread's share of a pass over all parameters.
const SHARE: usize = 1 << 15;

pub struct Cpu {
    isa: Isa,
    pool: Pool,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        Self::with(Isa::available()[0], threads)
    }

    pub fn with(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads).with_context(|| format!("cannot start {threads} threads"))? })
    }

    /// Calls `work` on each part: on all threads, unless there is only one part.
    fn share<T: Send>(&self, parts: impl ExactSizeIterator<Item = T>, work: impl Fn(usize, &mut T) + Sync) {
        if parts.len() < 2 || self.pool.threads() < 2 {
            return parts.enumerate().for_each(|(i, mut part)| work(i, &mut part));
        }
        let mut parts: Vec<T> = parts.collect();
        self.pool.for_each(&mut vec![(); self.pool.threads()], &mut parts, |(), i, part| work(i, part));
    }
}

impl Kernels for Cpu {
    type Buffer<T: Element> = Aligned<T>;

    const PACKS: bool = true;
    const KEEPS_ROWS_APART: bool = true;

    fn appetite(&self) -> Appetite {
        Appetite { threads: self.pool.threads(), spare_floats: 1 << 17, room: None }
    }

    fn for_each<W: Send, T: Send>(
        &self,
        workers: &mut [W],
        tasks: &mut [T],
        work: impl Fn(&mut W, usize, &mut T) + Sync,
    ) {
        self.pool.for_each(workers, tasks, work);
    }

    fn alloc<T: Element>(&self, len: usize) -> Result<Aligned<T>> {
        Aligned::zeroed(len)
    }

    fn upload<T: Element>(&self, from: &[T], to: &mut Aligned<T>) {
        to[..from.len()].copy_from_slice(from);
    }

    fn download(&self, from: &Aligned<f32>, offset: usize, to: &mut [f32]) -> Result<()> {
        to.copy_from_slice(&from[offset..][..to.len()]);
        Ok(())
    }

    fn zero(&self, buffer: &mut Aligned<f32>) {
        buffer.fill(0.0);
    }

    fn copy(&self, from: View<Self>, scale: Option<View<Self>>, mut to: ViewMut<Self>) {
        assert_eq!(from.at.size(), to.at.size());
        for row in 0..from.at.rows {
            let scale = scale.map_or(1.0, |scale| scale.row(row)[0]);
            to.row(row).iter_mut().zip(from.row(row)).for_each(|(to, from)| *to = from * scale);
        }
    }

    fn gather(&self, from: View<Self>, rows: &Aligned<u32>, mut to: ViewMut<Self>) {
        assert_eq!(from.at.cols, to.at.cols);
        for (i, &row) in rows[..to.at.rows].iter().enumerate() {
            match (to.row(i), from.row(row as usize)) {
                ([to], [from]) => *to = *from,
                (to, from) => to.copy_from_slice(from),
            }
        }
    }

    fn pack(&self, layer: Affine, weights: &mut Weights<Self>) {
        self.pack_panels(layer, weights);
    }

    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>) {
        assert_eq!((x.at.cols, y.at.size()), (layer.inputs, (x.at.rows, layer.outputs)));
        self.dense(layer, weights, x, activation, y);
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
        assert!(dy.at.size() == (dx.at.rows, layer.outputs) && dx.at.cols <= layer.inputs);
        self.dense_input_gradient(layer, weights, dy, accumulate, through, dx);
    }

    fn weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, gradient: &mut Aligned<f32>) {
        assert_eq!((x.at.cols, dy.at.size()), (layer.inputs, (x.at.rows, layer.outputs)));
        self.dense_weight_gradient(layer, x, dy, gradient);
    }

    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: &mut Aligned<f32>,
        y: ViewMut<Self>,
    ) {
        self.convolve_in_place(convolution, weights, images, spare, y);
    }

    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: &mut Aligned<f32>,
        dy: View<Self>,
        gradient: &mut Aligned<f32>,
    ) {
        self.filter_gradient(convolution, images, spare, dy, gradient);
    }

    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        _: &mut Aligned<f32>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    ) {
        self.map_gradient(convolution, weights, dy, maps, dx);
    }

    fn cell(&self, mut step: CellStep<Self>, mut next_state: ViewMut<Self>) {
        let (rows, size) = step.checked_size(next_state.at);
        self.isa.loops(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (gates, from_state, state) =
                        (step.from_input.row(row), step.from_state.row(row), step.state.row(row));
                    match step.cell {
                        Cell::Lstm => cells::lstm(size, gates, from_state, state, next_state.row(row)),
                        Cell::Gru => cells::gru(size, gates, from_state, state, next_state.row(row)),
                    }
                }
            },
        );
    }

    fn cell_gradient(
        &self,
        mut step: CellStep<Self>,
        output_gradient: View<Self>,
        keep: View<Self>,
        mut carried: ViewMut<Self>,
    ) {
        let (rows, size) = step.checked_size(carried.at);
        self.isa.loops(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (gates, from_state, state) =
                        (step.from_input.row(row), step.from_state.row(row), step.state.row(row));
                    let (carried, keep) = (carried.row(row), keep.row(row)[0]);
                    carried.iter_mut().for_each(|x| *x *= keep);
                    carried.iter_mut().zip(output_gradient.row(row)).for_each(|(x, output)| *x += output);
                    match step.cell {
                        Cell::Lstm => cells::lstm_gradient(size, gates, from_state, state, carried),
                        Cell::Gru => cells::gru_gradient(size, gates, from_state, state, carried),
                    }
                }
            },
        );
    }

    fn add(&self, parts: &[&Aligned<f32>], total: &mut Aligned<f32>) {
        let len = (SHARE / parts.len().max(1)).next_multiple_of(1024);
        self.share(total.chunks_mut(len), |share, total| {
            self.isa.loops(
                #[inline(always)]
                || {
                    for part in parts {
                        total.iter_mut().zip(&part[share * len..]).for_each(|(total, part)| *total += part);
                    }
                },
            );
        });
    }

    fn sum_of_squares(&self, buffer: &Aligned<f32>) -> Result<f64> {
        let (whole, rest) = buffer.as_chunks::<32>();
        let mut sums = [0.0; 32];
        self.isa.loops(
            #[inline(always)]
            || {
                for chunk in whole {
                    sums = std::array::from_fn(|i| sums[i] + f64::from(chunk[i]).powi(2));
                }
            },
        );
        Ok(sums.into_iter().chain(rest.iter().map(|&x| f64::from(x).powi(2))).sum())
    }

    fn adam(
        &self,
        step: AdamStep,
        gradient: &Aligned<f32>,
        moments: &mut [Aligned<f32>; 2],
        parameters: &mut Aligned<f32>,
    ) {
        let [first, second] = moments;
        let shares = parameters
            .chunks_mut(SHARE)
            .zip(gradient.chunks(SHARE))
            .zip(first.chunks_mut(SHARE).zip(second.chunks_mut(SHARE)));
        self.share(shares, |_, ((parameters, gradient), (first, second))| {
            self.isa.loops(
                #[inline(always)]
                || step.apply(gradient, first, second, parameters),
            );
        });
    }
}

impl AdamStep {
    /// The step on host memory.
    #[inline(always)]
    pub fn apply(self, gradient: &[f32], first: &mut [f32], second: &mut [f32], parameters: &mut [f32]) {
        // An unused weight's moments would decay into denormal numbers, which many CPUs are slow on.
        let flushed = |x: f32| if x.abs() < 1e-30 { 0.0 } else { x };
        for ((parameter, gradient), (first, second)) in
            parameters.iter_mut().zip(gradient).zip(first.iter_mut().zip(second))
        {
            let gradient = gradient * self.gradient_scale;
            *first = flushed(self.beta1 * *first + (1.0 - self.beta1) * gradient);
            *second = flushed(self.beta2 * *second + (1.0 - self.beta2) * gradient * gradient);
            *parameter -= self.rate * *first / (second.sqrt() * self.root_correction + self.epsilon);
        }
    }
}
