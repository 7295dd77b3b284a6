//! Memory on the card, how much of it may be taken, and host memory that the card copies by itself.
#![allow(unsafe_code, reason = "FFI")]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, PinnedHostSlice, SyncOnDrop,
};

use super::Cuda;
use super::api::Failure;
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

/// Memory on the card, which starts as zeros.
pub struct DeviceBuffer {
    /// None, for no bytes.
    slice: Option<CudaSlice<u8>>,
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
        let stream = card.stream(Stream::Allocations);
        match (bytes > 0).then(|| stream.alloc_zeros(bytes)).transpose() {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                let (free, _) = card.context.free_and_total()?;
                let [needed, free, total] = [card.used.load(Relaxed) + bytes, free, card.total].map(megabytes);
                let text = format!(
                    "{needed} of GPU memory are needed, and the card gives no more, with {free} of {total} free"
                );
                Err(OutOfMemory(format!("{text}\n  fix: {FIX}")).into())
            }
            allocated => {
                // Only then may other streams use it.
                let ready =
                    allocated.and_then(|slice| slice.iter().try_for_each(|_| stream.synchronize()).map(|()| slice));
                let slice = ready.map_err(Failure::from).context("the GPU failed")?;
                let start = slice.as_ref().map_or(0, |slice| slice.device_ptr(stream).0);
                Ok(Self { slice, card: card.clone(), start, bytes, counted: 0 })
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
        if let Some(slice) = self.slice.take() {
            let _no_capture = self.card.exclude_capture();
            self.card.finish(Stream::Work);
            drop(slice);
            // This takes it from the driver's pool, for cuBLAS and other jobs to have.
            self.card.finish(Stream::Allocations);
            self.card.used.fetch_sub(self.counted, Relaxed);
        }
    }
}

/// Bytes within a [`DeviceBuffer`], as cudarc's copies take them.
pub(super) struct Span<'a> {
    start: u64,
    bytes: usize,
    card: &'a Card,
}

impl<'a> Span<'a> {
    pub fn of<Access>(card: &'a Card, words: &Words<'a, Cuda, Access>) -> Self {
        Self { start: words.address() as u64, bytes: 4 * words.len(), card }
    }

    pub fn first(self, bytes: usize) -> Self {
        assert!(bytes <= self.bytes);
        Self { bytes, ..self }
    }
}

impl DeviceSlice<u8> for Span<'_> {
    fn len(&self) -> usize {
        self.bytes
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.card.stream(Stream::Allocations)
    }
}

impl DevicePtr<u8> for Span<'_> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.start, SyncOnDrop::Sync(None))
    }
}

impl DevicePtrMut<u8> for Span<'_> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

/// Page-locked host memory. A copy reads or writes it at any time until the copy's stream has got past it.
pub(super) struct Pinned {
    /// Only `drop` takes it. Its own accessors wait for the card at every call, so its address is kept.
    slice: Option<PinnedHostSlice<u8>>,
    start: usize,
    len: usize,
    card: Arc<Card>,
}

impl Pinned {
    pub fn new(card: &Arc<Card>, len: usize) -> Result<Self> {
        // SAFETY: it has `len` bytes, which are zeroed before any is read. With no flags it is quick to read back.
        let pin = || unsafe {
            let mut slice = card.context.driver.alloc_pinned_with_flags::<u8>(len, 0)?;
            let start = slice.as_mut_ptr()?;
            start.write_bytes(0, len);
            Ok(Self { slice: Some(slice), start: start.expose_provenance(), len, card: card.clone() })
        };
        pin().map_err(|failure: Failure| {
            let fix = "free some of the host's memory, or lower envs or rollout.length";
            anyhow::anyhow!("{} of host memory cannot be pinned: {failure}\n  fix: {fix}", megabytes(len))
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// No copy that uses this range may be under way.
    pub unsafe fn bytes(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        let first = std::ptr::with_exposed_provenance_mut(self.start + range.start);
        // SAFETY: the range is inside the allocation, and the caller vouches for the card.
        unsafe { std::slice::from_raw_parts_mut(first, range.len()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _no_capture = self.card.exclude_capture();
        [Stream::Inbound, Stream::Work, Stream::Outbound].into_iter().for_each(|stream| self.card.finish(stream));
        drop(self.slice.take());
    }
}
