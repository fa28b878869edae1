//! Sequence packing: which parts of which documents form each row of tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::prefix_sums::prefix_sums;

/// How documents are packed into rows of a fixed number of tokens.
///
/// With documents of 3, 2 and 1 tokens and rows of 4, `Concat` gives the rows `aaab` and `bc`, and
/// `BestFit` gives `aaac` and `bb`.
///
/// ```
/// # use feedline_plan::SequenceMethod;
/// # let keep_documents_whole = true;
/// let method = if keep_documents_whole { SequenceMethod::BestFit } else { SequenceMethod::Concat };
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SequenceMethod {
    /// Concatenate them, and split a document wherever a row ends.
    #[default]
    Concat,
    /// Best-fit decreasing: put the longest first, each into the fullest row that has space. Only a
    /// document that is longer than a row is split.
    BestFit,
}

/// Consecutive tokens of one document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The document's number.
    pub document: u64,
    /// The offset of its first token in the document.
    pub start: u64,
    /// How many tokens. It is never 0.
    pub len: u64,
}

/// Rows of equal length that together hold each token of some documents once.
pub struct PackedRows {
    length: u64,
    /// The tokens before each document, and then all.
    starts: Vec<u64>,
    /// For best fit: the offset of each piece among all tokens, ordered by row, and the number of
    /// pieces before each row.
    fitted: Option<(Vec<u64>, Vec<usize>)>,
}

impl PackedRows {
    /// Packs documents of `lengths` into rows of `length` tokens, which must be above 0.
    pub fn new(lengths: impl Iterator<Item = u64>, length: u64, method: SequenceMethod) -> Self {
        let starts = prefix_sums(lengths);
        let fitted = (method == SequenceMethod::BestFit).then(|| best_fit(&starts, length));
        Self { length, starts, fitted }
    }

    /// The number of rows.
    pub fn rows(&self) -> u64 {
        self.fitted
            .as_ref()
            .map_or(self.tokens().div_ceil(self.length), |(_, rows)| rows.len() as u64 - 1)
    }

    /// The tokens of all documents.
    pub fn tokens(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    /// The tokens of one document.
    pub fn length_of(&self, document: u64) -> u64 {
        self.starts[document as usize + 1] - self.starts[document as usize]
    }

    /// How many documents lie in more than one row.
    pub fn split_documents(&self) -> usize {
        let is_split = |pair: &&[u64]| match self.fitted {
            Some(_) => pair[1] - pair[0] > self.length,
            None => pair[1] > pair[0] && pair[0] / self.length != (pair[1] - 1) / self.length,
        };
        self.starts.windows(2).filter(is_split).count()
    }

    /// The pieces of `row`, in order.
    pub fn pieces(&self, row: u64) -> Vec<Piece> {
        let piece_at = |offset: u64, space: u64| {
            let document = self.starts.partition_point(|&start| start <= offset) - 1;
            let len = space.min(self.starts[document + 1] - offset);
            Piece { document: document as u64, start: offset - self.starts[document], len }
        };
        if let Some((offsets, rows)) = &self.fitted {
            let own = &offsets[rows[row as usize]..rows[row as usize + 1]];
            return own.iter().map(|&offset| piece_at(offset, self.length)).collect();
        }
        let mut offset = row * self.length;
        let end = self.tokens().min((row + 1) * self.length);
        let mut pieces = Vec::new();
        while offset < end {
            let piece = piece_at(offset, end - offset);
            offset += piece.len;
            pieces.push(piece);
        }
        pieces
    }
}

fn best_fit(starts: &[u64], length: u64) -> (Vec<u64>, Vec<usize>) {
    let cut = |pair: &[u64]| {
        let end = pair[1];
        (pair[0]..end)
            .step_by(length as usize)
            .map(move |offset| (length.min(end - offset), offset))
    };
    let mut pieces: Vec<(u64, u64)> = starts.windows(2).flat_map(cut).collect();
    pieces.sort_unstable_by_key(|&(len, offset)| (std::cmp::Reverse(len), offset));
    let mut by_space = BTreeMap::<u64, Vec<u64>>::new();
    let mut rows = 0;
    // Each piece's length is overwritten with its row.
    for (len, _) in &mut pieces {
        let fullest = by_space.range_mut(*len..).next();
        let fullest = fullest.and_then(|(&space, open)| Some((space, open.pop()?, open.len())));
        let (space, row, others) = fullest.unwrap_or((length, rows, 0));
        rows = rows.max(row + 1);
        if others == 0 {
            by_space.remove(&space);
        }
        if space > *len {
            by_space.entry(space - *len).or_default().push(row);
        }
        *len = row;
    }
    pieces.sort_by_key(|&(row, _)| row);
    let firsts = (0..=rows).map(|row| pieces.partition_point(|&(own, _)| own < row)).collect();
    (pieces.into_iter().map(|(_, offset)| offset).collect(), firsts)
}
