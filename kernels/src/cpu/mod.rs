//! The kernels on the host: vectorised for the instruction set found at run time, and threaded.

mod arrange;
mod buffer;
mod convolution;
mod dense;
mod functions;
mod gather;
mod instructions;
mod muon;
mod operands;
mod pool;
mod product;
mod recurrent;
mod rows;
mod simd;
mod slots;
mod sums;

use anyhow::{Context, Result};

pub use self::buffer::Aligned;
use self::pool::Pool;
pub use self::simd::Isa;
use crate::rows::{RowCall, RowProgram, Totals};
use crate::{
    Activation, AdamStep, Affine, Capacity, Convolution, Courier, Cursor, Delivery, Images, Kernels, Later, MuonMatrix,
    Normaliser, Picture, Recurrence, Unrolled, UnrolledGradients, View, ViewMut, Weights, Window, Words, WordsMut,
};

/// Elements in one thread's share of a pass over all parameters.
const SHARE: usize = 1 << 15;

/// A thinner layer stays in f32, since rounding its factors would cost what bf16 saves.
const THINNEST_ROUNDED: usize = 32;
const WHICH_INSTRUCTIONS: &str = "TROUPE_INSTRUCTIONS";

pub struct Cpu {
    isa: Isa,
    pool: Pool,
    is_bf16: bool,
}

impl Isa {
    /// The best that this CPU has, unless the user names another.
    pub fn chosen() -> Result<Self> {
        let (all, asked) = (Self::available(), std::env::var(WHICH_INSTRUCTIONS).unwrap_or_default());
        let found = all.iter().find(|isa| asked.is_empty() || asked.trim().eq_ignore_ascii_case(isa.name()));
        found.copied().with_context(|| {
            let names: Vec<_> = all.iter().map(|isa| isa.name()).collect();
            format!("{WHICH_INSTRUCTIONS} is `{asked}`, which this CPU lacks\n  fix: use one of {}", names.join(", "))
        })
    }
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        Self::with(Isa::chosen()?, threads)
    }

    pub fn with(isa: Isa, threads: usize) -> Result<Self> {
        let pool = Pool::new(threads).with_context(|| format!("cannot start {threads} threads"))?;
        Ok(Self { isa, pool, is_bf16: false })
    }

    /// Whether its larger layers round their factors to bf16.
    pub fn in_bf16(self, is_bf16: bool) -> Self {
        assert!(!is_bf16 || self.isa.can_round());
        Self { is_bf16, ..self }
    }

    fn squares(&self, values: &[f32]) -> f64 {
        let (whole, rest) = values.as_chunks::<32>();
        let mut sums = [0.0; 32];
        self.isa.loops(
            #[inline(always)]
            || {
                for chunk in whole {
                    sums.iter_mut().zip(chunk).for_each(|(sum, &x)| *sum += f64::from(x).powi(2));
                }
            },
        );
        sums.into_iter().chain(rest.iter().map(|&x| f64::from(x).powi(2))).sum()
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
    type Buffer = Aligned;
    type Program = rows::Program;
    type Recording = std::convert::Infallible;

    const ALIGNMENT: usize = 1;
    const PACKS: bool = true;
    const REPLACES_GRADIENTS: bool = true;
    const KEEPS_ROWS_APART: bool = true;

    fn capacity(&self) -> Capacity {
        Capacity { threads: self.pool.threads(), spare_words: 1 << (17 + u32::from(self.is_bf16)), memory: None }
    }

    fn rounds(&self, layer: Affine, window: Option<Window>) -> bool {
        let is_wide = |side: usize| side >= THINNEST_ROUNDED && side.is_multiple_of(2);
        let has_even_channels = window.is_none_or(|window| window.channels.is_multiple_of(2));
        self.is_bf16 && is_wide(layer.inputs) && is_wide(layer.outputs) && has_even_channels
    }

    fn for_each<W: Send, T: Send>(&self, workers: &mut [W], tasks: &mut [T], work: impl Fn(&mut W, &mut T) + Sync) {
        self.pool.for_each(workers, tasks, |worker, _, task| work(worker, task));
    }

    fn alloc(&self, words: usize) -> Result<Aligned> {
        Aligned::zeroed(words)
    }

    fn upload(&self, from: &[u8], to: WordsMut<Self>) {
        bytemuck::cast_slice_mut(to.into_floats())[..from.len()].copy_from_slice(from);
    }

    fn download(&self, from: Words<Self>, to: &mut [f32]) -> Result<()> {
        to.copy_from_slice(&from.floats()[..to.len()]);
        Ok(())
    }

    fn fetch(&self, from: Words<Self>) -> Result<Later<Vec<f32>>> {
        Ok(Later::now(from.floats().to_vec()))
    }

    fn courier(&self) -> Courier {
        Courier::default()
    }

    fn unpack(&self, deliveries: &[Delivery], buffers: &mut [Aligned]) -> Result<()> {
        for delivery in deliveries {
            let to: &mut [u8] = bytemuck::cast_slice_mut(&mut buffers[delivery.buffer]);
            to[delivery.at..][..delivery.bytes().len()].copy_from_slice(delivery.bytes());
        }
        Ok(())
    }

    fn compile(
        &mut self,
        programs: &[&RowProgram],
        _: &[(Convolution, Option<Picture>)],
    ) -> Result<Vec<rows::Program>> {
        Ok(programs.iter().map(|program| rows::Program::new(program)).collect())
    }

    fn can_record(&self) -> bool {
        false
    }

    fn record(&self, _: impl FnMut() -> Result<()>) -> Result<Self::Recording> {
        anyhow::bail!("a CPU records nothing")
    }

    fn replay(&self, recording: &Self::Recording) {
        match *recording {}
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn zero(&self, words: WordsMut<Self>) {
        words.into_floats().fill(0.0);
    }

    fn copy(&self, from: View<Self>, mut to: ViewMut<Self>) {
        assert_eq!(from.size(), to.size());
        (0..from.rows).for_each(|row| to.row(row).copy_from_slice(from.row(row)));
    }

    fn count(&self, first: usize, rows: WordsMut<Self>) {
        rows.into_floats().iter_mut().enumerate().for_each(|(i, row)| *row = f32::from_bits((first + i) as u32));
    }

    fn draw(&self, cursor: WordsMut<Self>, length: usize, rows: WordsMut<Self>) {
        let cursor: &mut Cursor = &mut bytemuck::cast_slice_mut(cursor.into_floats())[0];
        self.isa.loops(
            #[inline(always)]
            || cursor.draw(length, bytemuck::cast_slice_mut(rows.into_floats())),
        );
    }

    fn gather(&self, from: View<Self>, rows: View<Self>, normaliser: Option<Normaliser<Self>>, to: ViewMut<Self>) {
        assert_eq!(to.size(), (rows.rows, from.cols));
        self.isa.run(gather::Gather { from, rows, normaliser, to });
    }

    fn spare_words(program: &rows::Program, rows: usize) -> usize {
        program.spare_words(rows)
    }

    fn run(&self, program: &rows::Program, call: RowCall<Self>) {
        self.isa.run(rows::Run(program, call));
    }

    fn scan(&self, length: usize, terms: View<Self>, factors: View<Self>, mut sums: ViewMut<Self>) {
        assert!([terms.size(), factors.size()] == [(sums.rows, 1); 2] && sums.rows.is_multiple_of(length));
        for first in (0..sums.rows).step_by(length) {
            let mut sum = 0.0;
            for row in (first..first + length).rev() {
                sum = terms.row(row)[0] + factors.row(row)[0] * sum;
                sums.row(row)[0] = sum;
            }
        }
    }

    fn pack(&self, layer: Affine, weights: &mut Weights<Self>) {
        self.pack_panels(layer, weights);
    }

    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>) {
        assert_eq!((x.cols, y.size()), (layer.inputs, (x.rows, layer.outputs)));
        self.dense(layer, weights, x, activation, y);
    }

    fn derive(&self, activation: Activation, y: View<Self>, dy: View<Self>, mut dx: ViewMut<Self>) {
        assert_eq!([y.size(), dy.size()], [dx.size(); 2]);
        for row in 0..dx.rows {
            let each = dx.row(row).iter_mut().zip(y.row(row).iter().zip(dy.row(row)));
            match activation {
                Activation::Identity => each.for_each(|(dx, (_, dy))| *dx = *dy),
                Activation::Tanh => each.for_each(|(dx, (y, dy))| *dx = dy * (1.0 - y * y)),
                Activation::Relu => each.for_each(|(dx, (&y, &dy))| *dx = if y > 0.0 { dy } else { 0.0 }),
            }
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
        assert!(dy.size() == (dx.rows, layer.outputs) && dx.cols <= layer.inputs);
        self.dense_input_gradient(layer, weights, dy, accumulate, through, dx);
    }

    fn weight_gradient(
        &self,
        layer: Affine,
        x: View<Self>,
        dy: View<Self>,
        accumulate: bool,
        gradient: WordsMut<Self>,
    ) {
        assert_eq!((x.cols, dy.size()), (layer.inputs, (x.rows, layer.outputs)));
        self.dense_weight_gradient(layer, x, dy, accumulate, gradient.into_floats());
    }

    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: WordsMut<Self>,
        y: ViewMut<Self>,
    ) {
        self.convolve_in_place(convolution, weights, images, spare.into_floats(), y);
    }

    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: WordsMut<Self>,
        dy: View<Self>,
        gradient: WordsMut<Self>,
    ) {
        self.filter_gradient(convolution, images, spare.into_floats(), dy, gradient.into_floats());
    }

    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        _: WordsMut<Self>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    ) {
        self.map_gradient(convolution, weights, dy, maps, dx);
    }

    fn recur(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        inputs: [View<Self>; 3],
        _: WordsMut<Self>,
        unrolled: Unrolled<ViewMut<Self>>,
    ) {
        self.unroll(core, weights, length, inputs, unrolled);
    }

    fn recur_back(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        inputs: [View<Self>; 2],
        unrolled: &Unrolled<View<Self>>,
        gradients: UnrolledGradients<Self>,
    ) {
        self.unroll_back(core, weights, length, inputs, unrolled, gradients);
    }

    fn add(&self, parts: &[Aligned], total: WordsMut<Self>) {
        let len = (SHARE / parts.len().max(1)).next_multiple_of(1024);
        self.share(total.into_floats().chunks_mut(len), |share, total| {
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

    fn add_totals(&self, parts: &[Aligned], total: WordsMut<Self>) {
        let total: &mut [Totals] = bytemuck::cast_slice_mut(total.into_floats());
        for part in parts {
            total.iter_mut().zip(bytemuck::cast_slice(part)).for_each(|(total, part)| *total += *part);
        }
    }

    fn sum_squares(&self, values: Words<Self>, totals: WordsMut<Self>) {
        let totals: &mut [Totals] = bytemuck::cast_slice_mut(totals.into_floats());
        totals[0].squares = self.squares(values.floats());
    }

    fn blend(&self, share: f32, from: Words<Self>, to: WordsMut<Self>) {
        assert_eq!(from.len(), to.len());
        self.share(to.into_floats().chunks_mut(SHARE).zip(from.floats().chunks(SHARE)), |_, (to, from)| {
            self.isa.loops(
                #[inline(always)]
                || to.iter_mut().zip(*from).for_each(|(to, from)| *to = (1.0 - share) * *to + share * from),
            );
        });
    }

    fn adam(&self, step: Words<Self>, gradient: Words<Self>, moments: [WordsMut<Self>; 2], parameters: WordsMut<Self>) {
        let step: AdamStep = bytemuck::cast_slice(step.floats())[0];
        let [first, second] = moments.map(WordsMut::into_floats);
        let shares = (parameters.into_floats().chunks_mut(SHARE))
            .zip(gradient.floats().chunks(SHARE))
            .zip(first.chunks_mut(SHARE).zip(second.chunks_mut(SHARE)));
        self.share(shares, |_, ((parameters, gradient), (first, second))| {
            self.isa.loops(
                #[inline(always)]
                || step.apply(gradient, first, second, parameters),
            );
        });
    }

    fn muon(&self, step: Words<Self>, shape: MuonMatrix, gradient: Words<Self>, changed: [WordsMut<Self>; 3]) {
        let step: AdamStep = bytemuck::cast_slice(step.floats())[0];
        if step.is_taken != 0.0 {
            self.muon_step(step, shape, gradient.floats(), changed.map(WordsMut::into_floats));
        }
    }
}
