//! Plain loops, compiled a second time for the SIMD instructions of newer CPUs.

/// Runs `work` with AVX2 if the CPU has it. The closure and its loops must be `#[inline(always)]`.
///
/// No multiply is fused with an add, so the results are the same either way.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the CPU has AVX2, which is all that the function asks for.
        return unsafe { with_avx2(work) };
    }
    work()
}
