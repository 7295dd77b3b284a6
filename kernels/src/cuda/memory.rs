//! Memory on the card, how much of it may be taken, and host memory that the card copies by itself.
#![allow(unsafe_code, reason = "FFI")]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::Cuda;
use super::card::{Card, Stream};
use crate::{Buffer, OutOfMemory, Words, WordsMut};

pub(super) const FIX: &str = "free the card, or lower envs, rollout.length or network.hidden";

/// What a card of `total` bytes has for buffers. The rest is for the context, workspaces, and the kernels that cuBLAS loads late.
pub(super) fn most_of(total: usize) -> usize {
    total - (total / 8).min(1 << 30)
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// Memory on the card.
pub struct DeviceBuffer {
    card: Arc<Card>,
    pub(super) start: u64,
    pub(super) bytes: usize,
    /// Its bytes that count towards the budget.
    counted: usize,
}

impl DeviceBuffer {
    /// After an [`OutOfMemory`], the card is as it was.
    pub(super) fn new(card: &Arc<Card>, bytes: usize) -> Result<Self> {
        let needed = card.used.load(Relaxed) + bytes;
        let budget = card.budget.load(Relaxed);
        if needed > budget {
            let fix = "raise train.gpu_memory if it is set, or lower envs, rollout.length or network.hidden";
            let [needed, budget] = [needed, budget].map(megabytes);
            let text = format!("{needed} of GPU memory are needed, and {budget} may be used\n  fix: {fix}");
            return Err(OutOfMemory(text).into());
        }
        let mut buffer = Self::workspace(card, bytes)?;
        buffer.counted = bytes;
        card.used.fetch_add(bytes, Relaxed);
        Ok(buffer)
    }

    /// One that comes on top of the budget, as the driver's context does.
    pub(super) fn workspace(card: &Arc<Card>, bytes: usize) -> Result<Self> {
        let mut start = 0;
        // SAFETY: `start` is a valid place for the answer.
        match card.call(|driver| if bytes == 0 { Ok(()) } else { unsafe { driver.cuMemAlloc_v2(&mut start, bytes) } }) {
            Err(failure) if failure.is_out_of_memory() => {
                let (free, _) = card.context.free_and_total()?;
                let [needed, free, total] = [card.used.load(Relaxed) + bytes, free, card.total].map(megabytes);
                let text = format!(
                    "{needed} of GPU memory are needed, and the card gives no more, with {free} of {total} free"
                );
                Err(OutOfMemory(format!("{text}\n  fix: {FIX}")).into())
            }
            allocated => {
                allocated.context("the GPU failed").map(|()| Self { card: card.clone(), start, bytes, counted: 0 })
            }
        }
    }
}

impl Buffer<Cuda> for DeviceBuffer {
    fn words(&self) -> Words<'_, Cuda> {
        Words::lent(self.start as usize, self.bytes / 4)
    }

    fn words_mut(&mut self) -> WordsMut<'_, Cuda> {
        Words::lent(self.start as usize, self.bytes / 4)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            let _no_capture = self.card.exclude_capture();
            self.card.finish(Stream::Work);
            // SAFETY: the address came from `cuMemAlloc`, and no work that uses it is left.
            self.card.attempt("freeing memory", |driver| unsafe { driver.cuMemFree_v2(self.start) });
            self.card.used.fetch_sub(self.counted, Relaxed);
        }
    }
}

/// Page-locked host memory. A copy reads or writes it at any time until the copy's stream has got past it.
pub(super) struct Pinned {
    card: Arc<Card>,
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(card: &Arc<Card>, len: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: `start` is a valid place for the answer, and then has `len` bytes.
        card.call(|driver| unsafe { driver.cuMemHostAlloc(&mut start, len, 0).map(|()| start.write_bytes(0, len)) })
            .map_err(|failure| {
                let fix = "free some of the host's memory, or lower envs or rollout.length";
                anyhow::anyhow!("{} of host memory cannot be pinned: {failure}\n  fix: {fix}", megabytes(len))
            })?;
        Ok(Self { card: card.clone(), start, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// No copy that uses this range may be under way.
    pub unsafe fn bytes(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the allocation, and the caller vouches for the card.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _no_capture = self.card.exclude_capture();
        [Stream::Inbound, Stream::Work, Stream::Outbound].into_iter().for_each(|stream| self.card.finish(stream));
        // SAFETY: the address came from `cuMemHostAlloc`, and no copy is left.
        self.card.attempt("freeing memory", |driver| unsafe { driver.cuMemFreeHost(self.start) });
    }
}
