//! Which parts of which documents make each row of packed tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How documents are laid into rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SequenceMethod {
    /// End to end, and cut wherever a row ends.
    #[default]
    Concat,
    /// Longest first, each into the fullest row with room. Only one longer than a row is cut.
    BestFit,
}

/// Consecutive tokens of one document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The document's number.
    pub document: u64,
    /// Its first token there.
    pub start: u64,
    /// How many tokens. It is never 0.
    pub len: u64,
}

/// Rows of one length, which hold each token of some documents once.
pub struct PackedRows {
    length: u64,
    /// The tokens before each document, and then all.
    starts: Vec<u64>,
    /// For best fit: where each piece begins among all tokens, by row; and the pieces before each row.
    fitted: Option<(Vec<u64>, Vec<usize>)>,
}

impl PackedRows {
    /// For documents of `lengths`, and rows of `length`, which is above 0.
    pub fn new(lengths: impl Iterator<Item = u64>, length: u64, method: SequenceMethod) -> Self {
        let ends = lengths.scan(0, |end, len| {
            *end += len;
            Some(*end)
        });
        let starts: Vec<u64> = std::iter::once(0).chain(ends).collect();
        Self {
            length,
            fitted: (method == SequenceMethod::BestFit).then(|| best_fit(&starts, length)),
            starts,
        }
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

    /// The tokens of one.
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
        let piece_at = |place: u64, room: u64| {
            let document = self.starts.partition_point(|&start| start <= place) - 1;
            let len = room.min(self.starts[document + 1] - place);
            Piece { document: document as u64, start: place - self.starts[document], len }
        };
        if let Some((places, rows)) = &self.fitted {
            let own = &places[rows[row as usize]..rows[row as usize + 1]];
            return own.iter().map(|&place| piece_at(place, self.length)).collect();
        }
        let (mut place, end) = (row * self.length, self.tokens().min((row + 1) * self.length));
        let next = || {
            (place < end).then(|| piece_at(place, end - place)).inspect(|piece| place += piece.len)
        };
        std::iter::from_fn(next).collect()
    }
}

fn best_fit(starts: &[u64], length: u64) -> (Vec<u64>, Vec<usize>) {
    let cut = |pair: &[u64]| {
        let end = pair[1];
        (pair[0]..end).step_by(length as usize).map(move |place| (length.min(end - place), place))
    };
    let mut pieces: Vec<(u64, u64)> = starts.windows(2).flat_map(cut).collect();
    pieces.sort_unstable_by_key(|&(len, place)| (std::cmp::Reverse(len), place));
    let (mut by_room, mut rows) = (BTreeMap::<u64, Vec<u64>>::new(), 0);
    // Each piece's length gives way to its row.
    for (len, _) in &mut pieces {
        let fullest = by_room
            .range_mut(*len..)
            .next()
            .and_then(|(&room, open)| Some((room, open.pop()?, open.len())));
        let (room, row, others) = fullest.unwrap_or((length, rows, 0));
        rows = rows.max(row + 1);
        if others == 0 {
            by_room.remove(&room);
        }
        if room > *len {
            by_room.entry(room - *len).or_default().push(row);
        }
        *len = row;
    }
    pieces.sort_by_key(|&(row, _)| row);
    let firsts = (0..=rows).map(|row| pieces.partition_point(|&(own, _)| own < row)).collect();
    (pieces.into_iter().map(|(_, place)| place).collect(), firsts)
}
