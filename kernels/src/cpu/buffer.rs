//! Host memory that starts on a cache line, so that a vector load never straddles two.

use std::ops::{Deref, DerefMut};

use anyhow::{Result, anyhow};

use super::Cpu;
use super::product::Strided;
use crate::{Element, View, ViewMut};

const CACHE_LINE: usize = 64;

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
    pub(super) fn strided(self) -> Strided<'a> {
        Strided::rows(&self.buffer[self.at.span()], self.at.stride)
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
