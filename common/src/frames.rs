//! Keeping each frame of a stack once, however many observations show it.
//!
//! Frames are matched by their bytes, so it works for any way of stacking them, and cannot change an observation.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;

use crate::space::Leaf;

/// An image of bytes that is made of frames, one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    /// Where it lies in an observation's row.
    pub bytes: Range<usize>,
    pub planes: usize,
}

impl Stack {
    pub fn frame_len(&self) -> usize {
        self.bytes.len() / self.planes
    }
}

/// One stack through a whole trajectory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frames {
    pub pixels: Bytes,
    /// The position in `pixels` of each frame of each observation, and then of each cut observation.
    pub stacks: Vec<u32>,
}

/// The leaf as it lies in a row that the stacks were taken out of, unless it is one of them.
pub fn outside(stacks: &[Stack], leaf: &Leaf) -> Option<Leaf> {
    let earlier = stacks.iter().filter(|stack| stack.bytes.end <= leaf.bytes.start);
    let gone: usize = earlier.map(|stack| stack.bytes.len()).sum();
    let bytes = leaf.bytes.start - gone..leaf.bytes.end - gone;
    stacks.iter().all(|stack| stack.bytes != leaf.bytes).then(|| Leaf { bytes, ..leaf.clone() })
}

/// These rows with the stacks taken out.
pub(crate) fn strip(stacks: &[Stack], rows: &[u8], row_bytes: usize) -> Bytes {
    let mut rest = Vec::new();
    for row in rows.chunks_exact(row_bytes) {
        let mut start = 0;
        for stack in stacks {
            rest.extend_from_slice(&row[start..stack.bytes.start]);
            start = stack.bytes.end;
        }
        rest.extend_from_slice(&row[start..]);
    }
    rest.into()
}

impl Frames {
    /// From whole rows, each with the position of the row that its environment showed before it.
    pub(crate) fn of<'a>(stack: &Stack, rows: impl Iterator<Item = (&'a [u8], Option<usize>)>) -> Self {
        let mut distinct: Vec<&[u8]> = Vec::new();
        let mut positions = HashMap::new();
        let mut stacks: Vec<u32> = Vec::new();
        for (row, before) in rows {
            for (plane, frame) in row[stack.bytes.clone()].chunks_exact(stack.frame_len()).enumerate() {
                // A frame has usually moved one place down the stack, and comparing is quicker than hashing.
                let moved = before.map(|before| stacks[before * stack.planes + (plane + 1) % stack.planes]);
                let known = moved.filter(|&position| distinct[position as usize] == frame);
                stacks.push(known.unwrap_or_else(|| {
                    *positions.entry(frame).or_insert_with(|| {
                        distinct.push(frame);
                        distinct.len() as u32 - 1
                    })
                }));
            }
        }
        Self { pixels: distinct.concat().into(), stacks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_frame_is_kept_once_whichever_way_a_stack_moves_and_every_row_can_be_rebuilt() {
        for (planes, step) in [(4, 1), (4, -1), (12, 3)] {
            let frame = |row: i32, plane: i32| [(100 + row * step + plane) as u8; 5];
            let rows: Vec<Vec<u8>> =
                (0..20).map(|row| (0..planes).flat_map(|plane| frame(row, plane)).collect()).collect();
            let stack = Stack { bytes: 0..5 * planes as usize, planes: planes as usize };
            let found = Frames::of(&stack, rows.iter().enumerate().map(|(i, row)| (&row[..], i.checked_sub(1))));
            assert_eq!(found.pixels.len() as i32, 5 * (planes + 19 * step.abs()));
            let rebuilt = found.stacks.iter().flat_map(|&number| &found.pixels[5 * number as usize..][..5]);
            assert!(rebuilt.eq(rows.iter().flatten()));
        }
    }
}
