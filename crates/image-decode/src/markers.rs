//! The segments of a JPEG, found by their lengths and without parsing them.

pub const START_OF_SCAN: u8 = 0xda;
pub const END_OF_IMAGE: u8 = 0xd9;

pub struct Segment<'a> {
    pub marker: u8,
    /// The offset of its marker in the file.
    pub start: usize,
    pub body: &'a [u8],
}

impl Segment<'_> {
    pub fn is_frame(&self) -> bool {
        matches!(self.marker, 0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf | 0xf7)
    }
}

/// All segments after the first marker. A truncated segment has an empty body, and is the last.
pub fn segments(file: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    let mut next = 2;
    std::iter::from_fn(move || {
        loop {
            let start = next + memchr::memchr(0xff, file.get(next..)?)?;
            next = start + 1;
            let (marker, length) = match file[next..] {
                // A stuffed byte, a restart marker or padding.
                [] | [0 | 0xd0..=0xd7 | 0xff, ..] => continue,
                [marker @ (0xd8 | END_OF_IMAGE), ..] => (marker, 0),
                [marker, high, low, ..] => (marker, number(high, low)),
                [marker, ..] => (marker, 2),
            };
            next += 1 + length;
            let body = file.get(start + 4..next).unwrap_or_default();
            return Some(Segment { marker, start, body });
        }
    })
}

/// The segments before the first scan.
pub fn headers(file: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    segments(file).take_while(|segment| segment.marker != START_OF_SCAN)
}

/// How a file ends.
pub enum Ending {
    /// It has an end marker.
    Complete,
    /// It has all its scans, but no end marker. The last scan's data ends by this offset.
    NoEndMarker(usize),
    /// It lacks scans.
    Truncated,
}

pub fn ending(file: &[u8]) -> Ending {
    // For each component's identifier, the coefficients whose last bit is still to come.
    let mut missing: Vec<(u8, u64)> = Vec::new();
    let mut is_progressive = false;
    let mut is_complete = false;
    let mut end = None;
    let mut frame: &[u8] = &[];
    let mut restart_interval = 0;
    let mut last_scan = None;
    for segment in segments(file) {
        if is_complete {
            end.get_or_insert(segment.start);
        }
        match (segment.marker, segment.body) {
            (END_OF_IMAGE, _) => return Ending::Complete,
            // These no longer belong to this image.
            (..0xc0 | 0xd8 | START_OF_SCAN, _) if is_complete => break,
            (marker, [_, _, _, _, _, _, components @ ..]) if segment.is_frame() => {
                frame = segment.body;
                is_progressive = marker & 3 == 2;
                missing = components.iter().step_by(3).map(|&id| (id, u64::MAX)).collect();
            }
            (0xdd, &[high, low]) if !is_complete => restart_interval = number(high, low),
            (START_OF_SCAN, [_, components @ .., first, last, bits]) => {
                let scanned = match is_progressive {
                    false => u64::MAX,
                    true if bits & 15 > 0 => 0,
                    true => (*first..=*last.min(&63)).map(|number| 1 << number).sum(),
                };
                for (id, coefficients) in &mut missing {
                    if components.iter().step_by(2).any(|scanned_id| scanned_id == id) {
                        *coefficients &= !scanned;
                    }
                }
                is_complete = missing.iter().all(|(_, coefficients)| *coefficients == 0);
                last_scan = Some((segment.start + 4 + segment.body.len(), components));
            }
            _ => {}
        }
    }
    let Some((start, scanned)) = last_scan.filter(|_| is_complete) else {
        return Ending::Truncated;
    };
    let end = end.unwrap_or(file.len());
    // The library does not report a missing restart interval.
    let needed = units(frame, scanned).saturating_sub(1).checked_div(restart_interval).unwrap_or(0);
    let restarts = (start..end).filter(|&at| matches!(file[at..], [0xff, 0xd0..=0xd7, ..]));
    match restarts.chain([end]).nth(needed) {
        Some(end) => Ending::NoEndMarker(end),
        None => Ending::Truncated,
    }
}

/// The number of minimum coded units (MCUs) in a scan of the components `scanned`.
fn units(frame: &[u8], scanned: &[u8]) -> usize {
    let [_, a, b, c, d, _, ref components @ ..] = *frame else { return 0 };
    let components = components.as_chunks::<3>().0;
    let along = |side: usize, shift: u8| {
        let factor = |[_, factors, _]: &[u8; 3]| usize::from(factors >> shift & 15).max(1);
        let largest = components.iter().map(factor).max().unwrap_or(1);
        // A single-component scan has one MCU per block.
        let alone = components.iter().find(|[id, ..]| matches!(scanned, [only, _] if only == id));
        (side * alone.map_or(1, factor)).div_ceil(8 * largest)
    };
    along(number(a, b), 0) * along(number(c, d), 4)
}

fn number(high: u8, low: u8) -> usize {
    u16::from_be_bytes([high, low]).into()
}
