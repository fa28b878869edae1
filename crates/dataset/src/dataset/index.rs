//! From a dataset's index to a row of one of its sources.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use feedline_core::seed::combine;

use super::blend::Blend;
use crate::pipeline::Located;

/// The selections and concatenations above the sources.
pub struct Index {
    pub len: u64,
    /// The number of levels below this one, which keeps their occurrences distinct from its own.
    height: u64,
    /// Whether an index refers to different samples in later epochs.
    pub rotates: bool,
    node: Node,
}

enum Node {
    Source,
    Select { from: Arc<Index>, rows: Vec<u64>, repeats: Vec<u32> },
    Concat(Vec<Part>),
    Mix { from: Arc<Index>, blend: Blend },
}

struct Part {
    first_index: u64,
    first_branch: usize,
    index: Arc<Index>,
}

impl Index {
    pub fn source(len: u64) -> Self {
        Self { len, height: 0, rotates: false, node: Node::Source }
    }

    /// The samples of `from` at `rows`, which must be in range. They are those of its first epoch.
    pub fn select(from: Arc<Index>, rows: Vec<u64>) -> Self {
        let len = rows.len() as u64;
        let height = from.height + 1;
        let repeats = count_repeats(&rows);
        Self { len, height, rotates: false, node: Node::Select { from, rows, repeats } }
    }

    /// The concatenation of `indices`, each of which comes with its number of branches.
    pub fn concat(indices: impl Iterator<Item = (Arc<Index>, usize)>) -> Self {
        let mut len = 0;
        let mut height = 0;
        let mut branches = 0;
        let mut parts = Vec::new();
        for (index, own_branches) in indices {
            parts.push(Part { first_index: len, first_branch: branches, index: index.clone() });
            len = index.len.saturating_add(len);
            height = height.max(index.height + 1);
            branches += own_branches;
        }
        let rotates = parts.iter().any(|part| part.index.rotates);
        Self { len, height, rotates, node: Node::Concat(parts) }
    }

    /// The samples of `from`, a concatenation, as `blend` interleaves them.
    pub fn mix(from: Arc<Index>, blend: Blend) -> Self {
        let rotates = blend.rotates() || from.rotates;
        Self { len: blend.len(), height: from.height + 1, rotates, node: Node::Mix { from, blend } }
    }

    pub fn selection(&self) -> &[u64] {
        if let Node::Select { rows, .. } = &self.node { rows } else { &[] }
    }

    /// Whether it is every row of every source, in order.
    pub fn is_whole(&self) -> bool {
        match &self.node {
            Node::Source => true,
            Node::Concat(parts) => parts.iter().all(|part| part.index.is_whole()),
            Node::Select { .. } | Node::Mix { .. } => false,
        }
    }

    /// Calls `found` with the branch, counted from `first_branch`, and the rows of all `indices`.
    pub fn locate_all(
        &self,
        indices: Range<u64>,
        first_branch: usize,
        found: &mut dyn FnMut(usize, Range<u64>),
    ) {
        match &self.node {
            Node::Source => found(first_branch, indices),
            Node::Concat(parts) if !self.rotates => {
                let first = parts.partition_point(|part| part.first_index <= indices.start) - 1;
                for part in parts[first..].iter().take_while(|part| part.first_index < indices.end)
                {
                    let own =
                        |index: u64| index.saturating_sub(part.first_index).min(part.index.len);
                    if own(indices.start) < own(indices.end) {
                        let within = own(indices.start)..own(indices.end);
                        part.index.locate_all(within, first_branch + part.first_branch, found);
                    }
                }
            }
            _ => {
                indices
                    .map(|index| self.locate(index))
                    .for_each(|at| found(first_branch + at.branch, at.row..at.row + 1));
            }
        }
    }

    /// The first index that is `row` of `branch`.
    pub fn position(&self, branch: usize, row: u64) -> Option<u64> {
        match &self.node {
            Node::Source => Some(row),
            Node::Concat(parts) => {
                let part = &parts[parts.partition_point(|part| part.first_branch <= branch) - 1];
                Some(part.first_index + part.index.position(branch - part.first_branch, row)?)
            }
            Node::Select { from, rows, .. } if from.is_whole() => {
                let wanted = from.position(branch, row)?;
                let found = rows.binary_search(&wanted).ok();
                found.or_else(|| rows.iter().position(|&own| own == wanted)).map(|at| at as u64)
            }
            Node::Select { .. } | Node::Mix { .. } => (0..self.len).find(|&index| {
                let at = self.locate(index);
                (at.branch, at.row) == (branch, row)
            }),
        }
    }

    /// If the samples vary by epoch, `index` may be that of a later epoch: see [`super::epochs`].
    #[inline]
    pub fn locate(&self, index: u64) -> Located {
        let (mut epoch, index) =
            if self.rotates { (index / self.len, index % self.len) } else { (0, index) };
        let mut at = self;
        let mut found = Located { branch: 0, row: index, occurrence: 0 };
        loop {
            let (below, repeat) = match &at.node {
                Node::Source => return found,
                Node::Select { from, rows, repeats } => {
                    let place = found.row as usize;
                    found.row = rows[place];
                    epoch = 0;
                    (from, repeats.get(place).map_or(0, |&repeat| repeat.into()))
                }
                Node::Concat(parts) => {
                    let number = parts.partition_point(|part| part.first_index <= found.row) - 1;
                    found.row -= parts[number].first_index;
                    found.branch += parts[number].first_branch;
                    (&parts[number].index, number as u64)
                }
                Node::Mix { from, blend } => {
                    let choice = blend.get(found.row, epoch);
                    found.row = choice.index;
                    epoch = choice.epoch;
                    (from, choice.repeat)
                }
            };
            if repeat > 0 {
                found.occurrence = combine(combine(found.occurrence, at.height), repeat);
            }
            at = below;
        }
    }
}

/// For each row, how often it came before; empty if none did.
fn count_repeats(rows: &[u64]) -> Vec<u32> {
    if rows.is_sorted_by(|a, b| a < b) {
        return Vec::new();
    }
    let mut seen: HashMap<u64, u32> = HashMap::new();
    let count = |&row: &u64| *seen.entry(row).and_modify(|count| *count += 1).or_insert(0);
    let repeats = rows.iter().map(count).collect();
    if seen.len() == rows.len() { Vec::new() } else { repeats }
}
