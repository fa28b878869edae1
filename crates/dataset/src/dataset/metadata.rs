//! What is known of a dataset's history and its sources.

use super::views::MetadataView;

impl<'a> MetadataView<'a> {
    /// The indices that the latest `select` or `filter` took, unless others were joined since.
    pub fn selection(self) -> &'a [u64] {
        self.0.index.selection()
    }

    /// How many splits it has gone through.
    pub fn splits(self) -> u64 {
        self.0.splits
    }

    /// Whether a label is the next token, if its samples are packed sequences.
    pub fn shift_labels(self) -> Option<bool> {
        self.0.sources().find_map(|source| source.shift_labels)
    }

    /// What the sources skipped or found odd, each with the source's location.
    pub fn notes(self) -> impl Iterator<Item = String> {
        self.0.sources().flat_map(|source| {
            let notes = source.notes.iter().chain(&source.problems);
            notes.map(|note| format!("{}: {note}", source.location))
        })
    }
}
