//! A SIMD vector of eight floats. The compiler does not keep plain arrays in whole registers.

use std::ops::{Add, Mul, Sub};

pub const LANES: usize = 8;

/// If `AVX` is true, arithmetic requires a CPU with AVX. The results are the same either way.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct F32x8<const AVX: bool>(pub [f32; LANES]);

macro_rules! operators {
    ($($name:ident $method:ident $intrinsic:ident),*) => {$(
        impl<const AVX: bool> $name for F32x8<AVX> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                #[cfg(target_arch = "x86_64")]
                if AVX {
                    use {bytemuck::cast, std::arch::x86_64::$intrinsic};
                    #[allow(unsafe_code, reason = "an AVX intrinsic")]
                    // SAFETY: `AVX` is true only where the CPU has AVX.
                    return Self(cast(unsafe { $intrinsic(cast(self.0), cast(other.0)) }));
                }
                Self(std::array::from_fn(|at| self.0[at].$method(other.0[at])))
            }
        }
    )*};
}

operators!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps);

impl<const AVX: bool> Mul<f32> for F32x8<AVX> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f32) -> Self {
        self * Self([factor; LANES])
    }
}

pub fn has_avx2() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
