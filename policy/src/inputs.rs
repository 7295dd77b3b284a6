//! From raw observations to what a network reads: a vector of features, and frames that stay `u8`.

use std::ops::Range;

use troupe_common::config::Channels;
use troupe_common::space::{Dtype, Leaf, Space};

use crate::Moments;

/// A side shorter than this is a table's, not a picture's.
const SHORTEST_SIDE: usize = 4;

/// An image, which the network sees as `[height][width][channel]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Image {
    pub height: usize,
    pub width: usize,
    /// The observation is `[planes][height][width][depth]`. Its channels are each plane's depth in turn.
    pub planes: usize,
    pub depth: usize,
    /// Where it starts in a row of frames.
    pub offset: usize,
    /// One over its largest value.
    pub scale: f32,
}

impl Image {
    fn of(leaf: &Leaf, channels: Channels, offset: usize) -> Option<Self> {
        let Space::Box { dtype: Dtype::Uint8, high, .. } = &leaf.space else { return None };
        let [planes, height, width, depth] = match (channels, &leaf.shape[..]) {
            (Channels::None, _) => return None,
            (_, &[height, width]) => [1, height, width, 1],
            (Channels::First, &[a, b, c]) => [a, b, c, 1],
            (Channels::Auto, &[a, b, c]) if a < c => [a, b, c, 1],
            (_, &[a, b, c]) => [1, a, b, c],
            (_, &[a, b, c, d]) if channels == Channels::First || channels == Channels::Auto && b < d => {
                [a * b, c, d, 1]
            }
            (_, &[a, b, c, d]) => [a, b, c, d],
            _ => return None,
        };
        let largest = high.iter().map(|bound| bound.unwrap_or(255.0)).fold(1.0, f64::max);
        let image = Self { height, width, planes, depth, offset, scale: largest.recip() as f32 };
        (height.min(width) >= SHORTEST_SIDE && !leaf.bytes.is_empty()).then_some(image)
    }

    pub fn channels(self) -> usize {
        self.planes * self.depth
    }

    pub fn bytes(self) -> Range<usize> {
        self.offset..self.offset + self.height * self.width * self.channels()
    }

    fn interleave(self, raw: &[u8], frame: &mut [u8]) {
        let plane = |i: usize| &raw[i * raw.len() / self.planes..(i + 1) * raw.len() / self.planes];
        match (self.planes, self.depth) {
            (1, _) => frame.copy_from_slice(raw),
            // The usual stack of four grey frames, in a form that the compiler vectorises.
            (4, 1) => {
                let planes = plane(0).iter().zip(plane(1)).zip(plane(2).iter().zip(plane(3)));
                for (pixel, ((&a, &b), (&c, &d))) in frame.as_chunks_mut().0.iter_mut().zip(planes) {
                    *pixel = (u32::from(a) | u32::from(b) << 8 | u32::from(c) << 16 | u32::from(d) << 24).to_le_bytes();
                }
            }
            _ => {
                for i in 0..self.planes {
                    for (pixel, part) in frame.chunks_exact_mut(self.channels()).zip(plane(i).chunks_exact(self.depth))
                    {
                        pixel[i * self.depth..][..self.depth].copy_from_slice(part);
                    }
                }
            }
        }
    }
}

/// What becomes of one leaf of an observation. A range says which features it fills.
#[derive(Clone, Debug)]
pub enum Encoding {
    /// A `Box`, which may be normalised.
    Numbers(Range<usize>),
    Bits(Range<usize>),
    OneHot(Range<usize>),
    Image(Image),
}

#[derive(Clone, Debug)]
pub struct InputLayout {
    pub parts: Vec<(Leaf, Encoding)>,
    pub row_bytes: usize,
    pub features: usize,
    pub frame_bytes: usize,
}

impl InputLayout {
    pub fn new(space: &Space, channels: Channels) -> Self {
        let mut layout = Self { parts: Vec::new(), row_bytes: space.row_bytes(), features: 0, frame_bytes: 0 };
        for leaf in space.leaves() {
            let mut take = |count| {
                layout.features += count;
                layout.features - count..layout.features
            };
            let encoding = match (Image::of(&leaf, channels, layout.frame_bytes), &leaf.space) {
                (Some(image), _) => Encoding::Image(image),
                (_, Space::Box { .. }) => Encoding::Numbers(take(leaf.elements())),
                (_, Space::MultiBinary { .. }) => Encoding::Bits(take(leaf.elements())),
                _ => Encoding::OneHot(take(leaf.choices().1.iter().sum())),
            };
            if let Encoding::Image(image) = encoding {
                layout.frame_bytes = image.bytes().end;
            }
            layout.parts.push((leaf, encoding));
        }
        layout
    }

    pub fn images(&self) -> impl Iterator<Item = (&Leaf, Image)> {
        self.parts.iter().filter_map(|(leaf, encoding)| match encoding {
            Encoding::Image(image) => Some((leaf, *image)),
            _ => None,
        })
    }

    /// Writes one checked observation's features, not yet normalised, and its frames.
    #[inline]
    pub fn encode(&self, row: &[u8], features: &mut [f32], frames: &mut [u8]) {
        for (leaf, encoding) in &self.parts {
            let raw = &row[leaf.bytes.clone()];
            match encoding {
                Encoding::Numbers(at) if leaf.dtype == Dtype::Float32 => {
                    features[at.clone()]
                        .iter_mut()
                        .zip(raw.as_chunks().0)
                        .for_each(|(x, raw)| *x = f32::from_le_bytes(*raw));
                }
                Encoding::Numbers(at) | Encoding::Bits(at) => {
                    leaf.dtype.read(raw, |i, x| features[at.start + i] = x as f32)
                }
                Encoding::OneHot(at) => {
                    features[at.clone()].fill(0.0);
                    let ((starts, counts), mut first) = (leaf.choices(), at.start);
                    for ((raw, start), count) in raw.as_chunks().0.iter().zip(starts).zip(counts) {
                        features[first + (i64::from_le_bytes(*raw).wrapping_sub(*start) as usize).min(count - 1)] = 1.0;
                        first += count;
                    }
                }
                Encoding::Image(image) => image.interleave(raw, &mut frames[image.bytes()]),
            }
        }
    }

    /// The scaling that gives each `Box`'s features a mean of 0 and a deviation of 1. With no moments, none.
    pub fn scaling(&self, moments: Option<&Moments>) -> Scaling {
        let Some(moments) = moments else { return Scaling::default() };
        let mut scaling = Scaling { mean: vec![0.0; self.features], scale: vec![1.0; self.features] };
        for (_, encoding) in &self.parts {
            if let Encoding::Numbers(at) = encoding {
                at.clone().for_each(|i| {
                    (scaling.mean[i], scaling.scale[i]) = (moments.mean[i] as f32, moments.inverse_deviation(i))
                });
            }
        }
        scaling
    }
}

/// The normaliser as it travels with a version of the weights. Empty where nothing is normalised.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scaling {
    pub mean: Vec<f32>,
    pub scale: Vec<f32>,
}

impl Scaling {
    /// Normalised features are clipped to this many deviations.
    pub const CLIP: f32 = 10.0;

    #[inline]
    pub fn apply(&self, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.mean.len().max(1)) {
            for (x, (mean, scale)) in row.iter_mut().zip(self.mean.iter().zip(&self.scale)) {
                *x = ((*x - mean) * scale).clamp(-Self::CLIP, Self::CLIP);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pixels(shape: &[usize]) -> Space {
        Space::Box { dtype: Dtype::Uint8, shape: shape.into(), low: vec![Some(0.0)], high: vec![Some(255.0)] }
    }

    #[test]
    fn every_order_of_axes_gives_the_same_frame() {
        let frame = |shape: &[usize], place: &dyn Fn(usize, usize) -> usize| {
            let (layout, mut raw, mut frame) =
                (InputLayout::new(&pixels(shape), Channels::Auto), [0; 120], vec![0; 120]);
            (0..120).for_each(|i| raw[place(i / 4, i % 4)] = i as u8);
            layout.encode(&raw, &mut [], &mut frame);
            frame
        };
        let expected: Vec<u8> = (0..120).collect();
        assert_eq!(frame(&[5, 6, 4], &|pixel, channel| pixel * 4 + channel), expected);
        assert_eq!(frame(&[4, 5, 6], &|pixel, channel| channel * 30 + pixel), expected);
        assert_eq!(frame(&[2, 2, 5, 6], &|pixel, channel| channel * 30 + pixel), expected);
        assert_eq!(frame(&[2, 5, 6, 2], &|pixel, channel| channel / 2 * 60 + pixel * 2 + channel % 2), expected);
    }

    #[test]
    fn choices_become_one_hot_and_only_boxes_are_normalised() {
        let space = Space::Tuple { items: vec![Space::Discrete { n: 3, start: -1 }, pixels(&[2])] };
        let (layout, mut features) = (InputLayout::new(&space, Channels::Auto), [9.0; 5]);
        layout.encode(&[&1i64.to_le_bytes()[..], &[4, 200]].concat(), &mut features, &mut []);
        layout.scaling(Some(&Moments { count: 1.0, mean: vec![2.0; 5], variance: vec![4.0; 5] })).apply(&mut features);
        assert_eq!(features, [0.0, 0.0, 1.0, 1.0, Scaling::CLIP]);
    }
}
