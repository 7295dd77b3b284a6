//! Implicit convolutions prove themselves against those by patches, at a network's own shapes, before a run takes them.

use anyhow::{Result, ensure};
use cudarc::driver::sys::CUevent_flags;

use super::api::Failure;
use super::card::Stream;
use super::convolution::{SHARE_POSITIONS, can_be_implicit};
use super::{Cuda, DeviceBuffer, Mode, Precision};
use crate::{Affine, Buffer, Convolution, Images, Kernels, Picture, Weights};

/// TF32 keeps a factor to one part in 2,000. This is a share of the largest number in a result.
const TOLERANCE: f32 = 4e-3;
/// So many images fill a card.
const MOST_TIMED: usize = 512;
/// Each path's best counts, since cuBLAS's first call also loads code.
const TRIES: usize = 3;

/// One layer's inputs and results, for some images.
struct Sample {
    convolution: Convolution,
    picture: Option<Picture>,
    count: usize,
    weights: Weights<Cuda>,
    /// Maps, or frames.
    images: DeviceBuffer,
    /// The numbers from 0 on, which serve as both the stacks and the rows.
    numbers: DeviceBuffer,
    dy: DeviceBuffer,
    spare: DeviceBuffer,
    /// The layer's output, and the gradients of its filters and of its maps.
    results: [DeviceBuffer; 3],
}

/// From −1 to 1, with all four bytes varied.
fn scattered(cuda: &Cuda, len: usize) -> Result<DeviceBuffer> {
    let mut state = len as u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 32) as i32) as f32 / i32::MAX as f32
    };
    let (values, mut buffer): (Vec<f32>, _) = ((0..len).map(|_| next()).collect(), cuda.alloc(len)?);
    cuda.upload(bytemuck::cast_slice(&values), buffer.words_mut());
    Ok(buffer)
}

impl Sample {
    fn new(cuda: &Cuda, (convolution, picture): (Convolution, Option<Picture>), count: usize) -> Result<Self> {
        let convolution = Convolution { layer: Affine { offset: 0, ..convolution.layer }, ..convolution };
        let (maps, parameters) = (count * convolution.window.image_len(), convolution.layer.whole().end);
        let (outputs, mut numbers) =
            (count * convolution.map_len(), cuda.alloc(count * picture.map_or(1, |own| own.planes))?);
        cuda.count(0, numbers.words_mut());
        Ok(Self {
            weights: Weights { flat: scattered(cuda, parameters)?, packed: cuda.alloc(0)? },
            images: scattered(cuda, if picture.is_some() { maps.div_ceil(4) } else { maps })?,
            dy: scattered(cuda, outputs)?,
            spare: cuda.alloc(count * convolution.spare_words())?,
            results: [cuda.alloc(outputs)?, cuda.alloc(parameters)?, cuda.alloc(picture.map_or(maps, |_| 0))?],
            convolution,
            picture,
            count,
            numbers,
        })
    }

    fn run(&mut self, cuda: &Cuda) {
        let Self { convolution, picture, count, weights, images, numbers, dy, spare, results: [y, gradient, dx] } =
            self;
        let (filters, width) = (convolution.layer.outputs, convolution.window.image_len());
        let (images, stacks, dy) = (images.words(), numbers.words(), dy.words().table(filters));
        let read = || match *picture {
            Some(picture) => Images::Frames { picture, frames: images, stacks, rows: stacks.matrix(*count, 1) },
            None => Images::Maps(images.table(width)),
        };
        cuda.convolve(*convolution, weights, read(), spare.words_mut(), y.words_mut().table(filters));
        cuda.zero(gradient.words_mut());
        cuda.convolution_weight_gradient(*convolution, read(), spare.words_mut(), dy, gradient.words_mut());
        if let Images::Maps(maps) = read() {
            let dx = dx.words_mut().table(width);
            cuda.convolution_input_gradient(*convolution, weights, dy, spare.words_mut(), maps, dx);
        }
    }

    fn found(&mut self, cuda: &Cuda) -> Result<Vec<Vec<f32>>> {
        self.results.iter_mut().for_each(|result| cuda.zero(result.words_mut()));
        self.run(cuda);
        let read = |result: &DeviceBuffer| {
            let mut values = vec![0.0; result.words().len()];
            cuda.download(result.words(), &mut values).map(|()| values)
        };
        self.results.iter().map(read).collect()
    }

    fn milliseconds(&mut self, cuda: &Cuda) -> Result<f32> {
        let flags = Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC);
        let mark = || cuda.card.stream(Stream::Work).record_event(flags).map_err(Failure::from);
        let (before, (), after) = (mark()?, self.run(cuda), mark()?);
        let time = before.elapsed_ms(&after).map_err(Failure::from)?;
        cuda.check().map(|()| time)
    }
}

impl Cuda {
    /// Calls `work` with a sample of each distinct layer that can be implicit, and with this card in both modes.
    fn for_each_layer(
        &self,
        layers: &[(Convolution, Option<Picture>)],
        count: impl Fn(Convolution) -> usize,
        mut work: impl FnMut(Sample, [&Self; 2]) -> Result<()>,
    ) -> Result<()> {
        let mut implicit = self.with(Mode { is_implicit: true, fuses: false, ..self.mode });
        implicit.compile(&[], layers)?;
        let by_patches = implicit.with(Mode { is_implicit: false, ..implicit.mode });
        let mut seen = Vec::new();
        for &(mut convolution, picture) in layers.iter().filter(|layer| can_be_implicit(layer)) {
            if !seen.contains(&(convolution.window, convolution.layer.outputs, picture)) {
                seen.push((convolution.window, convolution.layer.outputs, picture));
                convolution.layer.rounds = self.rounds(convolution.layer, Some(convolution.window));
                let words = convolution.spare_words() + 2 * (convolution.window.image_len() + convolution.map_len());
                let count = count(convolution).min(self.capacity().spare_words / words).max(1);
                work(Sample::new(self, (convolution, picture), count)?, [&implicit, &by_patches])?;
            }
        }
        Ok(())
    }

    /// An error unless each of their results is that by patches in f32, within TF32's rounding.
    pub fn check_implicit(&self, layers: &[(Convolution, Option<Picture>)]) -> Result<()> {
        let for_two_shares = |own: Convolution| (2 * SHARE_POSITIONS).div_ceil(own.window.positions()).max(2);
        self.for_each_layer(layers, for_two_shares, |mut sample, [implicit, by_patches]| {
            sample.convolution.layer.rounds = false;
            let exact = by_patches.with(Mode { precision: Precision::F32, ..by_patches.mode });
            let results = sample.found(implicit)?.into_iter().zip(sample.found(&exact)?);
            for (what, (found, right)) in ["output", "filters' gradient", "maps' gradient"].into_iter().zip(results) {
                let largest = right.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
                for (found, right) in found.into_iter().zip(right) {
                    ensure!((found - right).abs() <= TOLERANCE * largest, "a layer's {what} is {found} for {right}");
                }
            }
            Ok(())
        })
    }

    /// Whether they take less time than those by patches, on a minibatch of so many images.
    pub fn is_implicit_faster(&self, layers: &[(Convolution, Option<Picture>)], images: usize) -> Result<bool> {
        let mut gain = 0.0;
        self.for_each_layer(
            layers,
            |_| images.min(MOST_TIMED),
            |mut sample, paths| {
                let mut best = [f32::INFINITY; 2];
                for turn in 0..2 * TRIES {
                    best[turn % 2] = best[turn % 2].min(sample.milliseconds(paths[turn % 2])?);
                }
                gain += (best[1] - best[0]) / sample.count as f32;
                Ok(())
            },
        )?;
        Ok(gain > 0.0)
    }
}
