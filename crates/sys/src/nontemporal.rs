//! Non-temporal stores: writing a buffer that is far larger than the CPU's cache, bypassing that.

#[path = "disjoint_rows.rs"]
pub mod disjoint_rows;

/// Copies `from` to `to`, which are equally long. Call [`finish`] before `to` is used.
#[cfg(target_arch = "x86_64")]
pub fn copy(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};

    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    let (first, rest) = from.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(first);
    for (to, &from) in vectors.iter_mut().zip(middle.as_chunks::<16>().0) {
        // SAFETY: every x86-64 CPU has SSE2, and `to` is an aligned vector.
        unsafe { _mm_stream_si128(to, bytemuck::cast(from)) };
    }
    tail.copy_from_slice(last);
}

/// Copies `from` to `to`, which are equally long.
#[cfg(not(target_arch = "x86_64"))]
pub fn copy(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}

/// Makes the copies so far visible to other threads.
pub fn finish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
