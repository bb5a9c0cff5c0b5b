//! Memory that is reserved once at load, and the ways that ops and threads divide it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;
use ninfer_program::Error;

/// Bytes in a cache line, and the alignment of everything that kernels read.
pub(crate) const LINE: usize = 64;

/// Zeroed pages that take no memory until they are written.
pub(crate) struct Region(MmapMut);

impl Region {
    pub(crate) fn new(bytes: u64) -> Result<Self, Error> {
        let map = usize::try_from(bytes).ok().and_then(|bytes| MmapMut::map_anon(bytes).ok());
        map.map(Self).ok_or_else(|| Error::OutOfMemory { device: "the host".into(), bytes })
    }

    /// Asks for huge pages from byte `start` on, since they stream faster. It is only advice, so a
    /// refusal is harmless.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn huge_from(self, start: usize) -> Self {
        #[cfg(target_os = "linux")]
        if start < self.len() {
            let _ = self.0.advise_range(memmap2::Advice::HugePage, start, self.len() - start);
        }
        self
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Working memory that is handed out from the front. What it hands out holds stale values.
pub(crate) struct Scratch<'a>(pub(crate) &'a mut [u8]);

impl<'a> Scratch<'a> {
    /// The bytes that [`take`](Self::take) uses up.
    pub(crate) const fn bytes<T>(count: usize) -> usize {
        (count * size_of::<T>()).next_multiple_of(LINE)
    }

    #[inline]
    pub(crate) fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(Self::bytes::<T>(count));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut taken[..count * size_of::<T>()])
    }

    /// Lends what is left. It is free again once the loan ends.
    #[inline]
    pub(crate) fn rest(&mut self) -> Scratch<'_> {
        Scratch(self.0)
    }
}

/// A slice of which each task writes its own part.
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` is the only access, and its callers keep threads' parts apart.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps `range` may be alive.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the part is unique")]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Part `index` of equal parts that are `len` long.
    ///
    /// # Safety
    /// As for [`part`](Self::part).
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the part is unique")]
    pub(crate) unsafe fn nth(&self, index: usize, len: usize) -> &mut [T] {
        // SAFETY: the caller's promise is the same.
        unsafe { self.part(index * len..(index + 1) * len) }
    }
}

/// Starts to bring a line into the cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// [`prefetch`]es what lies `ahead` bytes past `now`.
#[inline(always)]
pub(crate) fn prefetch_past<T: ?Sized>(now: &T, ahead: isize) {
    let start = std::ptr::from_ref(now).cast::<u8>().wrapping_offset(ahead);
    for line in 0..size_of_val(now).div_ceil(LINE) {
        prefetch(start.wrapping_add(line * LINE));
    }
}
