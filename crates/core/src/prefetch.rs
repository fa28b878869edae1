//! Asking for memory ahead of its use, where the CPU's own prefetcher cannot guess it.

/// The CPU takes over on anything longer.
const MOST_PREFETCHED: usize = 1024;

/// Starts bringing the first of `bytes` into the cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    for line in bytes[..bytes.len().min(MOST_PREFETCHED)].chunks(64) {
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
