//! Finds and caches the bounding boxes of a label's largest connected components.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use feedline_core::seed::{combine, hash_bytes};
use feedline_op_kit::prelude::*;

use crate::lazy::{Grid, Volume};

/// About 50 MB at most. Beyond that, boxes are recomputed each time.
const MAX_CACHED_CLASSES: usize = 250_000;

pub type Box3 = [Range<usize>; 3];
/// For each class above 0 that is present, in order, its largest one or two boxes.
pub type Foreground = Vec<Vec<Box3>>;

struct BoxCache {
    by_version: BTreeMap<u64, Arc<Foreground>>,
    classes: usize,
}

/// The cache is process-wide, since ops after a callable are bound again for every sample. This
/// never blocks on the lock, which may stay locked forever in a forked child.
fn cache() -> Option<MutexGuard<'static, BoxCache>> {
    static CACHE: Mutex<BoxCache> =
        Mutex::new(BoxCache { by_version: BTreeMap::new(), classes: 0 });
    (0..100).find_map(|_| CACHE.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

/// The boxes of `label`. The cache key is its file's version if it is unmodified, and otherwise a
/// hash of its voxels.
pub fn foreground(label: &mut Volume, cx: &mut Context) -> Result<Arc<Foreground>, Fault> {
    let by_voxels = |label: ArrayView<'_>| {
        let layout = label.shape.iter().map(|&side| side as u64).chain([label.dtype as u64]);
        Ok(layout.fold(hash_bytes(label.bytes), combine))
    };
    let version = label.version().map_or_else(|| label.read_all(cx, by_voxels), Ok)?;
    if let Some(known) = cache().and_then(|cache| cache.by_version.get(&version).cloned()) {
        cx.count("foreground_boxes_remembered");
        return Ok(known);
    }
    let grid = label.grid()?;
    let found = Arc::new(label.read_all(cx, |label| find(label, grid))?);
    cx.count("foreground_boxes_found");
    if let Some(mut cache) = cache().filter(|cache| cache.classes < MAX_CACHED_CLASSES) {
        cache.classes += found.len().max(1);
        cache.by_version.insert(version, found.clone());
    }
    Ok(found)
}

/// Adjacent voxels of one class within a row.
struct Run {
    class: i64,
    columns: Range<u32>,
    /// The union-find parent: an earlier run of the same component, or itself.
    parent: usize,
}

/// Joins runs that touch across rows and planes, so that the background costs only a scan.
fn find(label: ArrayView<'_>, [depth, height, width]: Grid) -> Result<Foreground, Fault> {
    let mut runs = Vec::new();
    let mut row_starts = vec![0];
    let mut wide = vec![0i64; width];
    for (row, bytes) in label.bytes.chunks_exact(width * label.dtype.size()).enumerate() {
        // With no early exit, this is a few vector instructions.
        if bytes.iter().fold(0, |any, byte| any | byte) != 0 {
            convert(label.dtype, bytes, DType::I64, bytemuck::cast_slice_mut(&mut wide))?;
            let mut start = 0;
            for same in wide.chunk_by(|a, b| a == b) {
                let columns = start..start + same.len() as u32;
                start = columns.end;
                if same[0] > 0 {
                    runs.push(Run { class: same[0], columns, parent: runs.len() });
                }
            }
        }
        row_starts.push(runs.len());
        let above = (row % height > 0).then(|| row - 1);
        let before = (row / height % depth > 0).then(|| row - height);
        for other in above.into_iter().chain(before) {
            let runs_of = |row: usize| row_starts[row]..row_starts[row + 1];
            join(&mut runs, runs_of(other), runs_of(row));
        }
    }

    // A component's root is its first run, so it is visited before the others.
    let mut components = Vec::<(i64, Box3)>::new();
    let mut component_of = Vec::with_capacity(runs.len());
    for (row, bounds) in row_starts.windows(2).enumerate() {
        let z = row / height % depth;
        let y = row % height;
        for run in bounds[0]..bounds[1] {
            let root = root(&mut runs, run);
            let Run { class, columns, .. } = &runs[run];
            let part = [z..z + 1, y..y + 1, columns.start as usize..columns.end as usize];
            if root == run {
                component_of.push(components.len());
                components.push((*class, part));
                continue;
            }
            component_of.push(component_of[root]);
            for (side, part) in components[component_of[root]].1.iter_mut().zip(part) {
                *side = side.start.min(part.start)..side.end.max(part.end);
            }
        }
    }
    components.sort_by_key(|(class, sides)| {
        (*class, Reverse(sides.iter().map(Range::len).product::<usize>()))
    });
    let largest =
        |class: &[(i64, Box3)]| class.iter().take(2).map(|(_, sides)| sides.clone()).collect();
    Ok(components.chunk_by(|a, b| a.0 == b.0).map(largest).collect())
}

fn join(runs: &mut [Run], mut earlier: Range<usize>, mut later: Range<usize>) {
    while !earlier.is_empty() && !later.is_empty() {
        let a = &runs[earlier.start];
        let b = &runs[later.start];
        let touch = a.class == b.class
            && a.columns.start < b.columns.end
            && b.columns.start < a.columns.end;
        let earlier_ends_first = a.columns.end < b.columns.end;
        if touch {
            let a = root(runs, earlier.start);
            let b = root(runs, later.start);
            runs[a.max(b)].parent = a.min(b);
        }
        if earlier_ends_first { earlier.start += 1 } else { later.start += 1 }
    }
}

fn root(runs: &mut [Run], mut run: usize) -> usize {
    while runs[run].parent != run {
        runs[run].parent = runs[runs[run].parent].parent;
        run = runs[run].parent;
    }
    run
}
