//! What is known of a dataset's tokens: the ids to pad them with, and the kind of their labels.

use std::collections::BTreeSet;

use feedline_core::{Error, Name, Result};

use super::Dataset;

impl Dataset {
    /// Each field that was tokenised natively, with its tokenizer's pad id.
    pub(super) fn pad_ids(&self) -> Vec<(Name, u32)> {
        let in_sources = self.sources().flat_map(|source| source.pad_ids.iter().cloned());
        let in_ops = self.pipeline.programs.iter().flat_map(|program| program.pad_ids());
        in_sources.chain(in_ops).collect()
    }

    /// The pad id of the tokenizer that produced `field`, if any did. A callable may have renamed
    /// the tokens, so a field that no tokenizer produced gets the id that all of them agree on.
    pub(super) fn pad_id(&self, field: &str) -> Result<Option<u32>> {
        let all = self.pad_ids();
        let is_named = all.iter().any(|(name, _)| **name == *field);
        let own = all.iter().filter(|(name, _)| !is_named || **name == *field);
        let ids: BTreeSet<u32> = own.map(|&(_, id)| id).collect();
        if ids.len() > 1 {
            return Err(Error::Argument(format!(
                "the tokenizers pad with different ids, {ids:?}; give the one for {field:?} with \
                 Pad(values=) or pack_sequences(pad_id=)"
            )));
        }
        Ok(ids.first().copied())
    }

    pub(super) fn refuse_mixed_labels(parts: &[Dataset]) -> Result<()> {
        let kinds: BTreeSet<bool> =
            parts.iter().filter_map(|part| part.metadata().shift_labels()).collect();
        if kinds.len() > 1 {
            return Err(Error::Argument(
                "some of the datasets were packed with shift_labels=True and others with False, and \
                 no loss fits both; pack them alike"
                    .into(),
            ));
        }
        Ok(())
    }
}
