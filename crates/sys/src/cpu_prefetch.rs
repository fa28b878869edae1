//! CPU prefetching, for access patterns that the hardware cannot predict.

/// The hardware prefetcher takes over on anything longer.
const MAX_PREFETCHED_BYTES: usize = 1024;

/// Starts loading the beginning of `bytes` into the CPU's cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    for line in bytes[..bytes.len().min(MAX_PREFETCHED_BYTES)].chunks(64) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has SSE, and a prefetch cannot fault.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(line[0]);
    }
}
