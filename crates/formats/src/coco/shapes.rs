//! COCO's polygons and run-length encoding, rasterized to exactly the pixels that pycocotools sets.
//!
//! Runs are in column-major order.

use serde::{Deserialize, Serialize};

/// Polygons are traced on a grid that is this many times finer than the pixels.
const FINE: i64 = 5;
/// Coordinates are clamped to this, which bounds the tracing.
const MAX_COORDINATE: f64 = (1 << 19) as f64;

/// A segmentation as it appears in the JSON.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of polygons, or an object with size and counts")]
enum Segmentation {
    Polygons(Vec<Vec<f64>>),
    Runs { size: [u32; 2], counts: Counts },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Counts {
    Plain(Vec<u32>),
    Packed(String),
}

#[derive(Serialize, Deserialize)]
pub enum Shape {
    Missing,
    Damaged,
    /// Each polygon's corners on the fine grid.
    Polygons(Vec<Vec<[i32; 2]>>),
    /// A height and a width, and how many pixels are off and on in turn.
    Runs([u32; 2], Vec<u32>),
}

/// Converted while the file is parsed, since all polygons in their JSON form would be large.
#[derive(Deserialize)]
#[serde(from = "Segmentation")]
pub struct Compact(pub Shape);

impl From<Segmentation> for Compact {
    fn from(segmentation: Segmentation) -> Self {
        let fine = |x: f64| (FINE as f64 * x.clamp(-MAX_COORDINATE, MAX_COORDINATE) + 0.5) as i32;
        let corners =
            |flat: &Vec<f64>| flat.as_chunks().0.iter().map(|corner| corner.map(fine)).collect();
        Self(match segmentation {
            Segmentation::Polygons(all) => Shape::Polygons(all.iter().map(corners).collect()),
            Segmentation::Runs { size, counts: Counts::Plain(runs) } => Shape::Runs(size, runs),
            Segmentation::Runs { size, counts: Counts::Packed(text) } => {
                unpack(text.as_bytes()).map_or(Shape::Damaged, |runs| Shape::Runs(size, runs))
            }
        })
    }
}

/// Each character from `0` on has five bits of a signed number, and a sixth that says more follow.
/// From the fourth on, a number is the change from the run before last.
fn unpack(text: &[u8]) -> Option<Vec<u32>> {
    let mut runs: Vec<u32> = Vec::new();
    for digits in text.split_inclusive(|&digit| digit.wrapping_sub(b'0') < 32) {
        if digits.len() > 7 || digits.iter().any(|digit| !(b'0'..b'0' + 64).contains(digit)) {
            return None;
        }
        let bits =
            digits.iter().rev().fold(0, |bits, digit| bits << 5 | i64::from((digit - b'0') & 31));
        let unused = 64 - 5 * digits.len();
        let base = if runs.len() > 2 { runs[runs.len() - 2] } else { 0 };
        runs.push(u32::try_from((bits << unused >> unused) + i64::from(base)).ok()?);
    }
    Some(runs)
}

/// The points of the fine grid along an edge, both ends included.
fn trace(from: [i32; 2], to: [i32; 2]) -> impl Iterator<Item = [i64; 2]> {
    let to = to.map(i64::from);
    let from = from.map(i64::from);
    let long = usize::from((to[0] - from[0]).abs() < (to[1] - from[1]).abs());
    let is_backwards = from[long] > to[long];
    let (low, high) = if is_backwards { (to, from) } else { (from, to) };
    let len = high[long] - low[long];
    let slope = (high[1 - long] - low[1 - long]) as f64 / len.max(1) as f64;
    (0..=len).map(move |step| {
        let along = if is_backwards { len - step } else { step };
        let mut point = [low[long] + along; 2];
        point[1 - long] = (low[1 - long] as f64 + slope * along as f64 + 0.5) as i64;
        point
    })
}

/// Where the polygon crosses the middle of a column, as column-major pixel offsets.
fn crossings(corners: &[[i32; 2]], height: i64, width: i64) -> Vec<u64> {
    let edges = corners.iter().zip(corners.iter().cycle().skip(1));
    let mut found = Vec::new();
    let mut last = None::<[i64; 2]>;
    for [x, y] in edges.flat_map(|(&from, &to)| trace(from, to)) {
        if let Some([last_x, last_y]) = last.replace([x, y]).filter(|&[last_x, _]| last_x != x) {
            let left = if x < last_x { x } else { x - 1 };
            if left % FINE == FINE / 2 && left / FINE < width {
                let row = (y.min(last_y) + FINE / 2).div_euclid(FINE).clamp(0, height);
                found.push((left / FINE * height + row) as u64);
            }
        }
    }
    found.sort_unstable();
    found
}

/// Sets the pixels from the first of `turns` to the second, from the third to the fourth, and so on.
fn fill(turns: &[u64], height: usize, width: usize, plane: &mut [u8]) {
    for stretch in turns.chunks(2) {
        let mut at = stretch[0] as usize;
        let end = stretch.get(1).map_or(plane.len(), |&end| end as usize);
        while at < end {
            let column = at / height;
            let row = at % height;
            let len = (height - row).min(end - at);
            for pixel in plane[row * width + column..].iter_mut().step_by(width).take(len) {
                *pixel = 1;
            }
            at += len;
        }
    }
}

impl Shape {
    /// Sets its pixels in `plane` to 1, or returns what is wrong with it.
    pub fn draw(&self, height: u32, width: u32, plane: &mut [u8]) -> Result<(), String> {
        match self {
            Shape::Missing => return Err("is missing; leave out masks=True".into()),
            Shape::Damaged => return Err("has damaged counts".into()),
            Shape::Polygons(all) => {
                for corners in all {
                    let turns = crossings(corners, height.into(), width.into());
                    fill(&turns, height as usize, width as usize, plane);
                }
            }
            Shape::Runs(size, runs) => {
                let mut turns = Vec::with_capacity(runs.len());
                for &run in runs {
                    turns.push(turns.last().unwrap_or(&0) + u64::from(run));
                }
                if *size != [height, width] || turns.last() != Some(&(plane.len() as u64)) {
                    return Err(format!("does not cover the image's {height} × {width} pixels"));
                }
                fill(&turns, height as usize, width as usize, plane);
            }
        }
        Ok(())
    }
}
