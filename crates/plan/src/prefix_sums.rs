//! Turns lengths into offsets.

/// The sum before each of `lengths`, and then the total.
pub fn prefix_sums(lengths: impl Iterator<Item = u64>) -> Vec<u64> {
    let ends = lengths.scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}
