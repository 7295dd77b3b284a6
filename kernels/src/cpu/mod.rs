//! The kernels on the host: vectorised for the instruction set found at run time, and threaded.

mod buffer;
mod cells;
mod pool;
mod product;
mod simd;
mod windows;

use anyhow::{Context, Result};

pub use self::buffer::Aligned;
use self::pool::Pool;
use self::product::{Dots, Finish, Product, Start, Strided};
pub use self::simd::Isa;
use crate::{
    Activation, AdamStep, Affine, Appetite, Cell, CellStep, Element, Images, Kernels, View, ViewMut, Weights, Window,
};

/// Packed weights are `[input][output]`, in panels of this many outputs.
const PANEL: usize = 64;
/// A layer with at most this many outputs uses dot products.
const FEW_OUTPUTS: usize = 4;
/// A layer with at most this many inputs has its weights' gradient computed transposed.
const FEW_INPUTS: usize = 31;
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

fn uses_dots(layer: Affine) -> bool {
    layer.outputs <= FEW_OUTPUTS && layer.inputs > 0
}

impl Kernels for Cpu {
    type Buffer<T: Element> = Aligned<T>;

    const PACKS: bool = true;

    fn appetite(&self) -> Appetite {
        Appetite { threads: self.pool.threads(), patch_floats: 1 << 16, room: None }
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
        if layer.inputs == 0 {
            return;
        }
        let (inputs, panel_len) = (layer.inputs, PANEL * layer.inputs);
        let panels =
            weights.flat[layer.weight()].chunks(panel_len).zip(weights.packed[layer.weight()].chunks_mut(panel_len));
        self.share(panels, |_, (rows, panel)| {
            let width = rows.len() / inputs;
            // Sixteen inputs at a time, so that each cache line of `rows` is read once.
            for (block, lines) in panel.chunks_mut(16 * width).enumerate() {
                for (output, row) in rows.chunks_exact(inputs).enumerate() {
                    lines
                        .chunks_exact_mut(width)
                        .zip(&row[16 * block..])
                        .for_each(|(line, weight)| line[output] = *weight);
                }
            }
        });
    }

    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>) {
        let (rows, c_step) = (x.at.rows, y.at.stride);
        assert_eq!((x.at.cols, y.at.size()), (layer.inputs, (rows, layer.outputs)));
        let (x, y, bias) = (x.strided(), y.into_slice(), &weights.flat[layer.bias()]);
        if uses_dots(layer) && activation == Activation::Identity {
            return self.isa.run(Dots { rows, x, weight: &weights.flat[layer.weight()], bias, y, y_step: c_step });
        }
        for (first, bias) in (0..).step_by(PANEL).zip(bias.chunks(PANEL)) {
            self.isa.run(Product {
                size: [rows, bias.len(), layer.inputs],
                a: x,
                b: Strided::rows(&weights.packed[layer.offset + first * layer.inputs..], bias.len()),
                c: &mut y[first..],
                c_step,
                start: Start::Bias(bias),
                finish: Finish::Activate(activation),
            });
        }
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
        self.isa.run(Product {
            size: [dx.at.rows, dx.at.cols, layer.outputs],
            a: dy.strided(),
            b: Strided::rows(&weights.flat[layer.weight()], layer.inputs),
            c_step: dx.at.stride,
            c: dx.into_slice(),
            start: if accumulate { Start::Output } else { Start::Zero },
            finish: through.map_or(Finish::Activate(Activation::Identity), |(by, x)| Finish::Derive(by, x.strided())),
        });
    }

    fn weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, gradient: &mut Aligned<f32>) {
        let (rows, Affine { inputs, outputs, .. }) = (x.at.rows, layer);
        assert_eq!((x.at.cols, dy.at.size()), (inputs, (rows, outputs)));
        let (x, dy, finish) = (x.strided(), dy.strided(), Finish::Activate(Activation::Identity));
        let ones = Strided { data: &[1.0], row_step: 0, col_step: 0 };
        let (weight, bias) = gradient[layer.offset..layer.bias().end].split_at_mut(inputs * outputs);
        let start = Start::Output;
        self.isa.run(Product { size: [1, outputs, rows], a: ones, b: dy, c: bias, c_step: outputs, start, finish });
        if inputs > FEW_INPUTS || outputs <= inputs {
            let (size, a) = ([outputs, inputs, rows], dy.transposed());
            return self.isa.run(Product { size, a, b: x, c: weight, c_step: inputs, start, finish });
        }
        let mut transposed = [0.0; FEW_INPUTS * PANEL];
        for (first, panel) in (0..).step_by(PANEL).zip(weight.chunks_mut(PANEL * inputs.max(1))) {
            let (size, b) = ([inputs, panel.len() / inputs, rows], Strided::rows(&dy.data[first..], dy.row_step));
            self.isa.run(Product {
                size,
                a: x.transposed(),
                b,
                c: &mut transposed,
                c_step: PANEL,
                start: Start::Zero,
                finish,
            });
            for (output, row) in panel.chunks_exact_mut(inputs).enumerate() {
                row.iter_mut().zip(transposed.as_chunks::<PANEL>().0).for_each(|(sum, part)| *sum += part[output]);
            }
        }
    }

    fn patches(&self, window: Window, images: Images<Self>, patches: ViewMut<Self>) {
        assert_eq!([patches.at.cols, patches.at.stride], [window.patch_len(); 2]);
        let each_image = patches.into_slice().chunks_exact_mut(window.positions() * window.patch_len());
        self.isa.loops(
            #[inline(always)]
            || {
                for (i, out) in each_image.enumerate() {
                    match images {
                        Images::Maps(maps) => windows::cut(window, maps.row(i), out, |value| value),
                        Images::Frames { frames, stride, offset, rows, first, scale } => {
                            let image = &frames[rows[first + i] as usize * stride + offset..][..window.image_len()];
                            windows::cut(window, image, out, |value| f32::from(value) * scale);
                        }
                    }
                }
            },
        );
    }

    fn unpatch(&self, window: Window, patches: View<Self>, maps: View<Self>, mut gradient: ViewMut<Self>) {
        assert_eq!([patches.at.cols, patches.at.stride], [window.patch_len(); 2]);
        let each_image = patches.strided().data.chunks_exact(window.positions() * window.patch_len());
        self.isa.loops(
            #[inline(always)]
            || {
                for (i, patches) in each_image.enumerate() {
                    windows::sum_back(window, patches, maps.row(i), gradient.row(i));
                }
            },
        );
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
        self.share(total.chunks_mut(SHARE), |share, total| {
            self.isa.loops(
                #[inline(always)]
                || {
                    for part in parts {
                        total.iter_mut().zip(&part[share * SHARE..]).for_each(|(total, part)| *total += part);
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
