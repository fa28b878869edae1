//! The inputs from which the scheduler predicts a sample's cost.

/// Numbers that a sample's loading time may grow with. The engine learns a weight for each.
///
/// The first is the record's size in megabytes. Ops add others from their random parameters, always
/// in the same order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CostFeatures {
    terms: [f32; Self::TERMS],
    added: u8,
}

impl CostFeatures {
    /// The number of separate features. Any further ones are added to the last.
    pub const TERMS: usize = 4;

    /// The features of a record of `bytes`, before any op is considered.
    pub fn of_size(bytes: u64) -> Self {
        let mut features = Self::default();
        features.terms[0] = bytes as f32 / 1e6;
        features
    }

    /// Adds work that does not depend on the record's size.
    pub fn add(&mut self, amount: f32) {
        self.added = (self.added + 1).min(Self::TERMS as u8 - 1);
        self.terms[usize::from(self.added)] += amount;
    }

    /// Adds work on a fraction of the record.
    pub fn add_share(&mut self, share: f32) {
        self.add(share * self.terms[0]);
    }

    /// The values of the features.
    pub fn terms(&self) -> [f32; Self::TERMS] {
        self.terms
    }
}
