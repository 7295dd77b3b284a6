//! Host memory that starts on a cache line, so that a vector load never straddles two.

use std::ops::{Deref, DerefMut};

use anyhow::{Result, anyhow};

use super::Cpu;
use super::operands::Matrix;
use crate::{Element, View, ViewMut};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub struct Aligned<T> {
    memory: Vec<T>,
    start: usize,
}

impl<T: Element> Aligned<T> {
    pub(super) fn zeroed(len: usize) -> Result<Self> {
        let mut memory = bytemuck::try_zeroed_vec::<T>(len + CACHE_LINE / size_of::<T>())
            .map_err(|()| anyhow!("there is no memory for a buffer of {} bytes", len * size_of::<T>()))?;
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        memory.truncate(start + len);
        // Each row of a large matrix would lie on a page of its own, and miss in the address cache.
        let (bytes, skipped) = (size_of_val(&memory[..]), memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE);
        if let pages @ 1.. = bytes.saturating_sub(skipped) / HUGE_PAGE {
            // SAFETY: the range is inside `memory`, and the advice changes none of its contents.
            unsafe {
                libc::madvise(memory.as_mut_ptr().byte_add(skipped).cast(), pages * HUGE_PAGE, libc::MADV_HUGEPAGE)
            };
        }
        Ok(Self { memory, start })
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.memory[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.memory[self.start..]
    }
}

impl<'a> View<'a, Cpu> {
    pub(super) fn matrix(self) -> Matrix<'a> {
        Matrix::of_rows(&self.buffer[self.at.span()], self.at.stride)
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize) -> &'a [f32] {
        &self.buffer[self.at.offset + row * self.at.stride..][..self.at.cols]
    }
}

impl<'a> ViewMut<'a, Cpu> {
    pub(super) fn into_slice(self) -> &'a mut [f32] {
        &mut self.buffer[self.at.span()]
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.buffer[self.at.offset + row * self.at.stride..][..self.at.cols]
    }
}
