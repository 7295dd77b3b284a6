//! A convolution's three products: by patches that are written out for cuBLAS, or implicitly, by `implicit.cu`.
#![allow(unsafe_code, reason = "FFI")]

use super::launch::{Argument, elements, launch, parts, threads};
use super::print::{cut_name, implicit_name, unpatch_name};
use super::{Cuda, Precision};
use crate::{Activation, Buffer, Convolution, Images, Picture, View, ViewMut, Weights, Window, Words, WordsMut};

/// A filter's gradient is shared out among about as many blocks as a large card runs at once,
const GRADIENT_BLOCKS: usize = 512;
/// each with at least so many positions.
pub(super) const SHARE_POSITIONS: usize = 512;

/// The blocks of a product in `tensor_cores.cu`.
fn tiles(rows: usize, cols: usize) -> [usize; 3] {
    let width = if cols > 32 { 64 } else { 32 };
    [rows.div_ceil(8192 / width), cols.div_ceil(width), 1]
}

/// The implicit kernels move four floats at a time.
pub fn can_be_implicit(&(Convolution { window, layer }, picture): &(Convolution, Option<Picture>)) -> bool {
    layer.outputs.is_multiple_of(4) && (picture.is_some() || window.channels.is_multiple_of(4))
}

fn starts_a_quad(words: Words<Cuda>) -> bool {
    words.address().is_multiple_of(16)
}

fn has_quads(view: View<Cuda>) -> bool {
    starts_a_quad(view.span) && view.stride.is_multiple_of(4)
}

impl Images<'_, Cuda> {
    fn picture(&self) -> Option<Picture> {
        if let Self::Frames { picture, .. } = *self { Some(picture) } else { None }
    }

    /// Its `Maps` or its `Frames`, after asserting that it has an image for so many positions.
    fn reader(&self, window: Window, positions: usize) -> Argument {
        let count = positions.div_ceil(window.positions());
        match *self {
            Self::Maps(maps) => {
                assert_eq!(maps.size(), (count, window.image_len()));
                maps.into()
            }
            Self::Frames { picture, frames, stacks, rows } => {
                assert_eq!((rows.size(), picture.image_len()), ((count, 1), window.image_len()));
                let [frames, stacks, rows] = [frames.into(), stacks.into(), rows.into()].map(Argument::first_words);
                Argument::of(&[&frames[..2], &stacks[..2], &rows, &[picture.scale.to_bits().into()]].concat())
            }
        }
    }
}

impl Cuda {
    /// Whether its precision and its tensor cores allow implicit convolutions.
    pub fn has_tf32(&self) -> bool {
        self.mode.precision != Precision::F32 && self.has_bf16()
    }

    /// Whether a call on these matrices is implicit. That follows from the shapes alone, so it repeats.
    fn is_implicit(&self, convolution: Convolution, images: &Images<Self>, matrices: &[View<Self>]) -> bool {
        let has_aligned_images = if let Images::Maps(maps) = *images { has_quads(maps) } else { true };
        self.mode.is_implicit
            && can_be_implicit(&(convolution, images.picture()))
            && has_aligned_images
            && matrices.iter().all(|&view| has_quads(view))
    }

    /// Writes one row for each position of the window on each image, and gives them.
    fn patches<'a>(
        &self,
        window: Window,
        rows: usize,
        images: Images<Self>,
        spare: &'a mut WordsMut<Self>,
    ) -> View<'a, Self> {
        let patches = spare.reborrow().matrix(rows, window.patch_len());
        launch!(self, &cut_name(window, images.picture()), elements(&patches), images.reader(window, rows), patches);
        spare.shared().matrix(rows, window.patch_len())
    }

    pub(super) fn apply_filters(
        &self,
        convolution @ Convolution { window, layer }: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        mut spare: WordsMut<Self>,
        y: ViewMut<Self>,
    ) {
        let whole = weights.flat.words().part(layer.whole());
        assert_eq!(y.cols, layer.outputs);
        if self.is_implicit(convolution, &images, &[y.shared()]) && starts_a_quad(whole) {
            let name = implicit_name("convolve", convolution, images.picture());
            return launch!(self, &name, tiles(y.rows, y.cols), images.reader(window, y.rows), whole, y);
        }
        let patches = self.patches(window, y.rows, images, &mut spare);
        self.large_affine(layer, weights, patches, Activation::Relu, y);
        // Its rows are positions, where the next stage's are images.
        self.flush_stages();
    }

    /// Patches are cut again: keeping them would take several times the memory of the maps.
    pub(super) fn filter_gradient(
        &self,
        convolution @ Convolution { window, layer }: Convolution,
        images: Images<Self>,
        mut spare: WordsMut<Self>,
        dy: View<Self>,
        gradient: WordsMut<Self>,
    ) {
        let room = spare.len() / layer.weight().len();
        assert_eq!(dy.cols, layer.outputs);
        if room == 0 || !self.is_implicit(convolution, &images, &[dy]) || !starts_a_quad(spare.shared()) {
            let patches = self.patches(window, dy.rows, images, &mut spare);
            return self.large_weight_gradient(layer, patches, dy, gradient);
        }
        let [x, y, _] = tiles(layer.inputs, layer.outputs);
        let shares = (dy.rows / SHARE_POSITIONS).min(GRADIENT_BLOCKS / (x * y)).clamp(1, room);
        let name = |product| implicit_name(product, convolution, images.picture());
        let (reader, (weight, bias)) = (images.reader(window, dy.rows), parts(layer, gradient));
        launch!(self, &name("share_gradient"), [x, y, shares], reader, dy, spare.shared());
        launch!(self, &name("join_gradient"), threads(layer.weight().len()), reader, spare, shares, weight.span);
        self.bias_gradient(dy, bias);
    }

    pub(super) fn map_gradient(
        &self,
        convolution @ Convolution { window, layer }: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        spare: WordsMut<Self>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    ) {
        assert_eq!([maps.size(), dx.size()], [(dx.rows, window.image_len()); 2]);
        assert_eq!(dy.size(), (dx.rows * window.positions(), layer.outputs));
        let (weight, _) = parts(layer, weights.flat.words());
        if self.is_implicit(convolution, &Images::Maps(maps), &[dy, dx.shared(), weight]) {
            let squares = window.height.div_ceil(window.stride) * window.width.div_ceil(window.stride);
            let blocks = tiles(dx.rows * squares, window.stride * window.stride * window.channels);
            return launch!(self, &implicit_name("map_gradient", convolution, None), blocks, weight.span, dy, maps, dx);
        }
        let mut patches = spare.matrix(dy.rows, window.patch_len());
        self.multiply(layer, (dy, false), (weight, false), false, patches.reborrow());
        launch!(self, &unpatch_name(window), elements(&dx), patches, maps, dx);
    }
}
