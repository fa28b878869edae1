//! Reflection padding, which images and waveforms share.

/// The index in `0..len` that supplies position `at`, when a sequence is mirrored about its first
/// and last element.
#[inline]
pub fn reflect(at: isize, len: usize) -> usize {
    let last = len as isize - 1;
    if (0..=last).contains(&at) {
        return at as usize;
    }
    let phase = at.rem_euclid((2 * last).max(1));
    phase.min(2 * last - phase) as usize
}

#[test]
fn the_ends_are_not_repeated() {
    let indices: Vec<usize> = (-3..6).map(|at| reflect(at, 3)).collect();
    assert_eq!(indices, [1, 2, 1, 0, 1, 2, 1, 0, 1]);
    assert_eq!(reflect(-4, 1), 0);
}
