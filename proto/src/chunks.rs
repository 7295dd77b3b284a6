//! Messages of any size, in pieces that stay under gRPC's default limit of 4 MiB.

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::v1::Chunk;

pub const CHUNK_BYTES: usize = 1 << 20;

/// The pieces share `whole`'s memory.
pub fn chunks(lease: u64, whole: &Bytes) -> impl Iterator<Item = Chunk> {
    let piece = move |start: usize| whole.slice(start..whole.len().min(start + CHUNK_BYTES));
    (0..whole.len()).step_by(CHUNK_BYTES).map(move |start| Chunk {
        lease,
        total: whole.len() as u64,
        data: piece(start),
    })
}

/// The one message that a stream may be in the middle of.
#[derive(Default)]
pub struct Assembly {
    /// The lease and the total.
    of: (u64, u64),
    so_far: Vec<u8>,
}

impl Assembly {
    /// The whole, once `chunk` completes it. Nothing is allocated for one of more than `most` bytes.
    pub fn add(&mut self, chunk: Chunk, most: usize) -> Result<Option<Bytes>> {
        ensure!(
            chunk.total <= most as u64,
            "a message of {} bytes is announced, and none can have more than {most}",
            chunk.total
        );
        let is_first = self.so_far.is_empty();
        ensure!(is_first || self.of == (chunk.lease, chunk.total), "a chunk came in the middle of another message");
        let (total, filled) = (chunk.total as usize, self.so_far.len() + chunk.data.len());
        ensure!(
            !chunk.data.is_empty() && filled <= total,
            "a chunk is empty, or runs past the {total} bytes announced"
        );
        if is_first && filled == total {
            return Ok(Some(chunk.data));
        }
        self.of = (chunk.lease, chunk.total);
        self.so_far.try_reserve_exact(total - self.so_far.len())?;
        self.so_far.extend_from_slice(&chunk.data);
        Ok((filled == total).then(|| std::mem::take(&mut self.so_far).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_awkward_sizes_come_out_whole_and_only_at_their_last_chunk() {
        let mut assembly = Assembly::default();
        for size in [1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES - 1] {
            let whole: Bytes = (0..size).map(|i| (i % 251) as u8).collect();
            let mut results: Vec<_> = chunks(7, &whole).map(|chunk| assembly.add(chunk, size).unwrap()).collect();
            assert!(results.pop() == Some(Some(whole)) && results.iter().all(Option::is_none));
        }
    }

    #[test]
    fn chunks_that_do_not_fit_their_announcement_are_refused() {
        let chunk = |lease, total, size| Chunk { lease, total, data: vec![0; size].into() };
        for second in [chunk(1, 10, 7), chunk(2, 10, 6), chunk(1, 9, 5), chunk(1, 10, 0), chunk(1, u64::MAX, 6)] {
            let mut assembly = Assembly::default();
            assert_eq!(assembly.add(chunk(1, 10, 4), 10).unwrap(), None);
            assert!(assembly.add(second, 10).is_err());
        }
    }
}
