//! Where a flat vector of parameters lies on a device that wants its layers aligned. The gaps stay zero.

use std::borrow::Cow;
use std::ops::Range;

use troupe_kernels::Affine;

#[derive(Clone)]
pub(super) struct Layout {
    /// The vector's parts in order, each with where it starts on the device.
    parts: Vec<(Range<usize>, usize)>,
    /// The layers whose products are in bf16.
    pub rounded: Vec<Affine>,
}

impl Layout {
    pub fn new(len: usize, layers: &[Affine], alignment: usize) -> Self {
        let is_inside = |offset: usize| layers.iter().any(|layer| layer.offset < offset && offset < layer.whole().end);
        let mut starts: Vec<usize> = layers.iter().map(|layer| layer.offset).filter(|&own| !is_inside(own)).collect();
        starts.sort_unstable();
        let mut layout = Self { parts: vec![(0..len, 0)], rounded: Vec::new() };
        for start in starts {
            let place = layout.place(start);
            if !place.is_multiple_of(alignment) {
                layout.parts.last_mut().expect("it starts with one part").0.end = start;
                layout.parts.push((start..len, place.next_multiple_of(alignment)));
            }
        }
        layout
    }

    #[inline]
    pub fn place(&self, offset: usize) -> usize {
        let (part, start) =
            self.parts.iter().rfind(|(part, _)| part.start <= offset).expect("the first part starts at 0");
        start + offset - part.start
    }

    #[inline]
    pub fn layer(&self, layer: Affine) -> Affine {
        Affine { offset: self.place(layer.offset), rounds: self.rounded.contains(&layer), ..layer }
    }

    pub fn has_gaps(&self) -> bool {
        self.parts.len() > 1
    }

    /// On the device.
    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |(part, start)| start + part.len())
    }

    pub fn spread<'a>(&self, values: &'a [f32]) -> Cow<'a, [f32]> {
        if !self.has_gaps() {
            return values.into();
        }
        assert_eq!(Some(values.len()), self.parts.last().map(|(part, _)| part.end));
        let mut spread = vec![0.0; self.len()];
        self.parts
            .iter()
            .for_each(|(part, start)| spread[*start..][..part.len()].copy_from_slice(&values[part.clone()]));
        spread.into()
    }

    pub fn gather(&self, spread: &[f32]) -> Vec<f32> {
        self.parts.iter().map(|(part, start)| &spread[*start..][..part.len()]).collect::<Vec<_>>().concat()
    }
}
