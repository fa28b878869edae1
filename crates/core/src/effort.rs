//! What is known of a sample's work before it starts.

/// Numbers that a sample's time may grow with. The engine learns what each costs.
///
/// The first is the record's size in megabytes. Ops add others from their draws, always in the
/// same order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Effort {
    terms: [f32; Self::TERMS],
    added: u8,
}

impl Effort {
    /// How many numbers are kept apart. Further ones are added to the last.
    pub const TERMS: usize = 4;

    /// The effort of a record of `bytes`, before any op is considered.
    pub fn of_size(bytes: u64) -> Self {
        let mut effort = Self::default();
        effort.terms[0] = bytes as f32 / 1e6;
        effort
    }

    /// Adds work that does not depend on the record's size.
    pub fn add(&mut self, amount: f32) {
        self.added = (self.added + 1).min(Self::TERMS as u8 - 1);
        self.terms[usize::from(self.added)] += amount;
    }

    /// Adds work on a share of the record.
    pub fn add_share(&mut self, share: f32) {
        self.add(share * self.terms[0]);
    }

    /// The numbers.
    pub fn terms(&self) -> [f32; Self::TERMS] {
        self.terms
    }
}
