//! A shuffle in which any position can be worked out alone, so that a GPU's threads each take one.
//!
//! `cuda/source/moves.cu` has the same arithmetic.

/// A place in an endless list, which goes through `0..total` in a new order in each epoch.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Cursor {
    key: u32,
    total: u32,
    position: u32,
    epoch: u32,
}

fn scramble(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// A permutation of the numbers below a power of two. Each of its steps can be undone.
struct Permutation {
    keys: [u32; 4],
    mask: u32,
    shift: u32,
}

impl Permutation {
    fn new(key: u32, epoch: u32, total: u32) -> Self {
        // With only a few bits, the steps would reach few of the orders.
        let bits = (u32::BITS - (total - 1).leading_zeros()).max(6);
        let start = scramble(key ^ scramble(epoch));
        let keys = [1, 2, 3, 4].map(|round: u32| scramble(start.wrapping_add(round.wrapping_mul(0x9e37_79b9))));
        Self { keys, mask: u32::MAX >> (u32::BITS - bits), shift: bits / 2 }
    }

    #[inline(always)]
    fn apply(&self, start: u32) -> u32 {
        self.keys.iter().fold(start, |x, key| {
            let x = x.wrapping_add(*key).wrapping_mul(key >> 7 | 1) & self.mask;
            x ^ (x >> self.shift)
        })
    }
}

impl Cursor {
    pub const WORDS: usize = size_of::<Self>() / 4;

    pub fn new(key: u64, total: usize) -> Self {
        let total = u32::try_from(total).ok().filter(|&total| total > 0).expect("a shuffle has from 1 to 2^32 items");
        Self { key: (key >> 32) as u32, total, position: 0, epoch: 0 }
    }

    /// Fills `rows` with those of the next sequences.
    #[inline(always)]
    pub fn draw(&mut self, length: usize, rows: &mut [u32]) {
        let count = rows.len() / length;
        let mut left = &mut rows[..count];
        while !left.is_empty() {
            let order = Permutation::new(self.key, self.epoch, self.total);
            let drawn;
            (drawn, left) = left.split_at_mut(left.len().min((self.total - self.position) as usize));
            drawn.iter_mut().enumerate().for_each(|(i, item)| *item = order.apply(self.position + i as u32));
            for item in drawn.iter_mut() {
                // Going on round its cycle, until it is back in range, keeps this a permutation.
                while *item >= self.total {
                    *item = order.apply(*item);
                }
            }
            self.position += drawn.len() as u32;
            self.epoch += self.position / self.total;
            self.position %= self.total;
        }
        if length > 1 {
            (0..rows.len()).rev().for_each(|i| rows[i] = rows[i / length] * length as u32 + (i % length) as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(key: u64, total: usize, count: usize) -> Vec<u32> {
        let mut rows = vec![0; count];
        Cursor::new(key << 32, total).draw(1, &mut rows);
        rows
    }

    #[test]
    fn each_epoch_has_every_item_once_however_it_is_cut() {
        for total in [1, 2, 3, 17, 64, 65, 1000] {
            let whole = drawn(1, total, 3 * total);
            for epoch in whole.chunks(total) {
                assert!(
                    epoch.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter().eq(0..total as u32)
                );
            }
            let (mut cursor, mut pieces) = (Cursor::new(1 << 32, total), vec![0; 6 * total]);
            pieces.chunks_mut(14).for_each(|piece| cursor.draw(2, piece));
            assert_eq!(pieces, whole.iter().flat_map(|item| [2 * item, 2 * item + 1]).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_order_of_a_few_is_as_likely_and_neighbours_part() {
        let mut counts = std::collections::HashMap::new();
        drawn(2, 4, 4 * 24_000).chunks(4).for_each(|order| *counts.entry(order.to_vec()).or_insert(0) += 1);
        assert!(counts.len() == 24 && counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
        // A quarter of the items are drawn, so a quarter of them should have a given neighbour with them.
        for gap in [1, 2, 32, 2048] {
            let together = |key| {
                let minibatch: std::collections::HashSet<u32> = drawn(key, 8192, 2048).into_iter().collect();
                minibatch.iter().filter(|&item| minibatch.contains(&((item + gap) % 8192))).count()
            };
            let mean = (0..50).map(together).sum::<usize>() / 50;
            assert!((490..535).contains(&mean), "{mean} at a gap of {gap}");
        }
    }
}
