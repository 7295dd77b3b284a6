//! Buffers on the card, and how much they may take.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::api::DEFAULT_STREAM;
use super::card::{Card, Matrix};
use crate::{Element, OutOfMemory, Region};

pub(super) const FIX: &str = "free the card, or lower envs, rollout.length or network.hidden";

/// What a card of `total` bytes has for buffers. The rest is for the context, and for the kernels that cuBLAS loads late.
pub(super) fn most_of(total: usize) -> usize {
    total - (total / 8).min(1 << 30)
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// Memory on the card.
pub struct DeviceBuffer<T> {
    card: Arc<Card>,
    start: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// After an [`OutOfMemory`], the card is as it was.
    pub(super) fn zeroed(card: &Arc<Card>, len: usize) -> Result<Self> {
        let (bytes, mut start) = (len * size_of::<T>(), 0);
        let needed = card.used.load(Relaxed) + bytes;
        let budget = card.budget.load(Relaxed);
        let lacking = |limit: String, fix: &str| {
            OutOfMemory(format!("{} of GPU memory are needed, and {limit}\n  fix: {fix}", megabytes(needed))).into()
        };
        if needed > budget {
            let fix = "raise train.gpu_memory if it is set, or lower envs, rollout.length or network.hidden";
            return Err(lacking(format!("{} may be used", megabytes(budget)), fix));
        }
        if bytes > 0 {
            let (free, _) = card.context.free_and_total()?;
            // SAFETY: the call above has entered the context, and the memory is zeroed before anything can read it.
            match unsafe { card.context.driver.cuMemAlloc_v2(&mut start, bytes) } {
                Err(failure) if failure.is_out_of_memory() => {
                    let limit =
                        format!("the card gives no more, with {} of {} free", megabytes(free), megabytes(card.total));
                    return Err(lacking(limit, FIX));
                }
                allocated => allocated.context("the GPU failed")?,
            }
        }
        card.used.fetch_add(bytes, Relaxed);
        let mut buffer = Self { card: card.clone(), start, len, element: PhantomData };
        buffer.zero();
        Ok(buffer)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The address of `range`, which must lie inside the buffer.
    pub(super) fn address(&self, range: Range<usize>) -> u64 {
        assert!(range.end <= self.len, "{range:?} is outside a buffer of {}", self.len);
        self.start + (range.start * size_of::<T>()) as u64
    }

    pub(super) fn whole(&self) -> u64 {
        self.start
    }

    pub(super) fn zero(&mut self) {
        if self.len > 0 {
            // SAFETY: exactly the buffer is written.
            self.card.attempt("zeroing", |driver| unsafe {
                driver.cuMemsetD8Async(self.start, 0, self.len * size_of::<T>(), DEFAULT_STREAM)
            });
        }
    }

    pub(super) fn write(&mut self, from: &[T]) {
        let to = self.address(0..from.len());
        if !from.is_empty() {
            // SAFETY: the range was checked, and a copy from pageable memory has read it all when it returns.
            self.card.attempt("an upload", |driver| unsafe {
                driver.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), size_of_val(from), DEFAULT_STREAM)
            });
        }
    }

    pub(super) fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        let from = self.address(offset..offset + to.len());
        if !to.is_empty() {
            // SAFETY: the range was checked, and `finish` waits for the copy while `to` is still borrowed.
            self.card.attempt("a download", |driver| unsafe {
                driver.cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, size_of_val(to), DEFAULT_STREAM)
            });
        }
        self.card.finish()
    }
}

impl DeviceBuffer<f32> {
    pub(super) fn matrix(&self, at: Region) -> Matrix {
        Matrix { start: self.address(at.span()), rows: at.rows, cols: at.cols, stride: at.stride }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the address came from `cuMemAlloc`, and freeing waits for work that uses it.
            self.card.attempt("freeing memory", |driver| unsafe { driver.cuMemFree_v2(self.start) });
            self.card.used.fetch_sub(self.len * size_of::<T>(), Relaxed);
        }
    }
}
