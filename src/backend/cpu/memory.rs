//! Memory for weights, pools and activations, and the views through which tasks share it.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions};

use crate::error::{Error, Result};

/// Zeroed, page-aligned memory that becomes resident as it is written, in huge pages where the system has them.
pub fn reserve(bytes: usize, purpose: &str) -> Result<MmapMut> {
    let map = MmapOptions::new().len(bytes.max(1).next_multiple_of(64)).no_reserve_swap().map_anon();
    let map = map.map_err(|cause| {
        let size = bytes >> 20;
        Error::system(format!("cannot reserve {size} MiB for {purpose}: {cause}: use a smaller model or context"))
    })?;
    // Without huge pages everything still works, with more TLB misses.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// Working memory that grows to the largest size asked of it. Its contents are left from earlier uses.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

impl Scratch {
    /// Runs of floats that each start on a cache line.
    #[inline(always)]
    pub fn floats<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = self.items::<f32>(lengths.iter().map(|length| length.next_multiple_of(16)).sum());
        let mut runs: [&mut [f32]; N] = std::array::from_fn(|_| Default::default());
        for (run, length) in runs.iter_mut().zip(lengths) {
            *run = &mut rest.split_off_mut(..length.next_multiple_of(16)).expect("the sum was reserved")[..length];
        }
        runs
    }

    pub fn items<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        if size_of_val(&*self.0) < bytes {
            self.0 = vec![CacheLine::zeroed(); bytes.div_ceil(size_of::<CacheLine>())];
        }
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }
}

/// A slice of which concurrent tasks each use their own parts.
#[derive(Clone, Copy)]
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: every access is unsafe, and its caller rules out races.
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing may write these items while the result lives.
    #[inline(always)]
    pub unsafe fn read(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `slice` checks the bounds, and the caller the rest.
        unsafe { std::slice::from_raw_parts(self.slice(start..start + len).start, len) }
    }

    /// # Safety
    /// Nothing else may read or write these items while the result lives.
    #[inline(always)]
    pub unsafe fn write(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `slice` checks the bounds, and the caller the rest.
        unsafe { std::slice::from_raw_parts_mut(self.slice(start..start + len).start, len) }
    }
}

/// Rows that an op reads.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub width: usize,
}

impl<'a> Input<'a> {
    pub fn dense(values: &'a [f32], width: usize) -> Self {
        Self { values, stride: width, width }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }
}

/// Rows that an op's tasks fill.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub values: Shared<'a, f32>,
    pub width: usize,
}

impl<'a> Output<'a> {
    /// # Safety
    /// Nothing else may use these columns of this row while the result lives.
    #[inline(always)]
    pub unsafe fn part(self, row: usize, column: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { self.values.write(row * self.width + column, len) }
    }
}
