//! Host memory that starts on a cache line, so that a vector load never straddles two.
#![allow(unsafe_code, reason = "views of host memory become slices here")]

use std::ops::{Deref, DerefMut};

use anyhow::{Result, anyhow};

use super::Cpu;
use super::operands::Matrix;
use crate::{Buffer, View, ViewMut, Words, WordsMut};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub struct Aligned {
    memory: Vec<f32>,
    start: usize,
}

impl Aligned {
    pub(super) fn zeroed(len: usize) -> Result<Self> {
        let mut memory = bytemuck::try_zeroed_vec::<f32>(len + CACHE_LINE / 4)
            .map_err(|()| anyhow!("there is no memory for a buffer of {} bytes", 4 * len))?;
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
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

impl Deref for Aligned {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..]
    }
}

impl Buffer<Cpu> for Aligned {
    #[inline]
    fn words(&self) -> Words<'_, Cpu> {
        Words::lent(self.as_ptr().expose_provenance(), self.len())
    }

    #[inline]
    fn words_mut(&mut self) -> WordsMut<'_, Cpu> {
        Words::lent(self.as_mut_ptr().expose_provenance(), self.len())
    }
}

impl<'a> Words<'a, Cpu> {
    #[inline(always)]
    pub(super) fn floats(self) -> &'a [f32] {
        // SAFETY: these are a part of what an `Aligned` has lent for `'a`, and nothing that may write to them is usable.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address()), self.len()) }
    }
}

impl<'a> WordsMut<'a, Cpu> {
    #[inline(always)]
    pub(super) fn into_floats(self) -> &'a mut [f32] {
        // SAFETY: these are a part of what an `Aligned` has lent for `'a`, and no other usable part overlaps them.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address()), self.len()) }
    }
}

impl<'a> View<'a, Cpu> {
    pub(super) fn operand(self) -> Matrix<'a> {
        Matrix::of_rows(self.span.floats(), self.stride)
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize) -> &'a [f32] {
        &self.span.floats()[row * self.stride..][..self.cols]
    }

    /// The number in this row of a list of rows.
    #[inline(always)]
    pub(super) fn listed(self, row: usize) -> usize {
        self.span.floats()[row * self.stride].to_bits() as usize
    }
}

impl<'a> ViewMut<'a, Cpu> {
    pub(super) fn into_slice(self) -> &'a mut [f32] {
        self.span.into_floats()
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.span.reborrow().into_floats()[row * self.stride..][..self.cols]
    }
}
