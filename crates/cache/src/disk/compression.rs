//! The codecs, and the measurements that decide whether compressing is worthwhile.

use std::cell::RefCell;
use std::sync::Mutex;
use std::time::Instant;

use feedline_sys::lock;

use crate::entry::NewEntry;

/// The unit of compression and of checksums.
pub const CHUNK: usize = 32 << 10;
/// The first entries are measured, and then one in `MEASURED_EVERY`, each on a few of its chunks.
const FIRST_MEASURED: u64 = 4;
const MEASURED_EVERY: u64 = 256;
const CHUNKS_MEASURED: usize = 4;
const MIN_COMPRESSED: usize = 512;
/// Any further parts are stored uncompressed.
const MAX_PARTS: usize = 16;
/// Compression may add this fraction to the cost of computing an entry.
const MAX_SLOWDOWN: f64 = 0.25;
/// The assumed number of reads of an entry.
const READS: f64 = 10.0;
const MAX_RATIO: f64 = 0.85;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None = 0,
    Lz4 = 1,
    Zstd = 2,
}

const CODECS: [Codec; 2] = [Codec::Lz4, Codec::Zstd];

thread_local! {
    static COMPRESSOR: RefCell<Option<zstd::bulk::Compressor<'static>>> = RefCell::new(zstd::bulk::Compressor::new(1).ok());
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

impl Codec {
    pub fn from_number(number: u16) -> Option<Self> {
        [Codec::None, Codec::Lz4, Codec::Zstd].get(usize::from(number)).copied()
    }

    /// Returns `None` unless the result is smaller.
    pub fn compress(self, plain: &[u8]) -> Option<Vec<u8>> {
        let compressed = match self {
            Codec::None => None,
            Codec::Lz4 => Some(lz4_flex::block::compress(plain)),
            Codec::Zstd => {
                COMPRESSOR.with_borrow_mut(|compressor| compressor.as_mut()?.compress(plain).ok())
            }
        };
        compressed.filter(|compressed| compressed.len() < plain.len())
    }

    pub fn decompress(self, compressed: &[u8], plain: &mut [u8]) -> Option<()> {
        let len = match self {
            Codec::None => {
                plain.get_mut(..compressed.len())?.copy_from_slice(compressed);
                Some(compressed.len())
            }
            Codec::Lz4 => lz4_flex::block::decompress_into(compressed, plain).ok(),
            Codec::Zstd => DECOMPRESSOR.with_borrow_mut(|decompressor| {
                decompressor.decompress_to_buffer(compressed, plain).ok()
            }),
        };
        (len == Some(plain.len())).then_some(())
    }
}

/// The costs of storage that smaller entries would reduce.
#[derive(Clone, Copy)]
pub struct StorageCosts {
    /// The fraction of all entries that fits uncompressed.
    pub fitting: f64,
    /// The seconds to read a byte.
    pub read: f64,
}

/// One codec on one part: the total bytes before and after, and the best seconds per byte each way.
#[derive(Clone, Copy)]
struct Measurement {
    plain: f64,
    compressed: f64,
    compress: f64,
    decompress: f64,
}

#[derive(Default)]
struct Totals {
    entries: u64,
    bytes: f64,
    seconds: f64,
    parts: Vec<[Measurement; 2]>,
}

/// Chooses a codec for each part of a collection's entries.
#[derive(Default)]
pub struct CodecSelector(Mutex<Totals>);

impl Measurement {
    const NONE: Self =
        Self { plain: 0.0, compressed: 0.0, compress: f64::MAX, decompress: f64::MAX };

    fn run(codec: Codec, part: &[u8]) -> Self {
        let mut measurement = Self::NONE;
        let mut scratch = vec![0; CHUNK.min(part.len())];
        let stride = part.len().div_ceil(CHUNK).div_ceil(CHUNKS_MEASURED);
        let mut seconds = [0.0; 2];
        for plain in part.chunks(CHUNK).skip(stride / 2).step_by(stride) {
            let started = Instant::now();
            let compressed = codec.compress(plain);
            let middle = Instant::now();
            compressed
                .as_ref()
                .and_then(|compressed| codec.decompress(compressed, &mut scratch[..plain.len()]));
            seconds[0] += (middle - started).as_secs_f64();
            seconds[1] += middle.elapsed().as_secs_f64();
            measurement.plain += plain.len() as f64;
            measurement.compressed +=
                compressed.map_or(plain.len(), |compressed| compressed.len()) as f64;
        }
        measurement.compress = seconds[0] / measurement.plain;
        measurement.decompress = seconds[1] / measurement.plain;
        measurement
    }

    /// Keeps the minimum times: preemption can make a time too long, but nothing makes one too
    /// short.
    fn add(&mut self, other: Self) {
        self.plain += other.plain;
        self.compressed += other.compressed;
        self.compress = self.compress.min(other.compress);
        self.decompress = self.decompress.min(other.decompress);
    }

    /// The seconds that it saves per byte and epoch, if computing a byte takes `cost`.
    fn gain(&self, costs: StorageCosts, cost: f64) -> f64 {
        let ratio = self.compressed / self.plain;
        if self.plain == 0.0 || ratio > MAX_RATIO || self.compress > MAX_SLOWDOWN * cost {
            return 0.0;
        }
        let epoch = |fitting: f64, hit: f64| fitting.min(1.0) * (hit - cost);
        let compressed_hit = ratio * costs.read + self.decompress + self.compress / READS;
        epoch(costs.fitting, costs.read) - epoch(costs.fitting / ratio, compressed_hit)
    }
}

impl CodecSelector {
    pub fn choose(&self, entry: NewEntry<'_>, costs: StorageCosts) -> Vec<Codec> {
        let mut totals = lock(&self.0);
        let is_measured =
            totals.entries < FIRST_MEASURED || totals.entries.is_multiple_of(MEASURED_EVERY);
        totals.entries += 1;
        totals.bytes += entry.bytes() as f64;
        totals.seconds += entry.creation.cost.as_secs_f64();
        totals.parts.resize(MAX_PARTS, [Measurement::NONE; 2]);
        let cost = totals.seconds / totals.bytes;
        let mut codecs = vec![Codec::None; entry.parts.len()];
        for ((part, measurements), chosen) in
            entry.parts.iter().zip(&mut totals.parts).zip(&mut codecs)
        {
            let mut best = 0.0;
            for (codec, measurement) in
                CODECS.into_iter().zip(measurements).filter(|_| part.len() >= MIN_COMPRESSED)
            {
                if is_measured {
                    measurement.add(Measurement::run(codec, part));
                }
                let gain = measurement.gain(costs, cost);
                if gain > best {
                    *chosen = codec;
                    best = gain;
                }
            }
        }
        codecs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compression_pays_only_if_space_is_short_or_the_disk_is_slow() {
        let measurement =
            Measurement { plain: 10.0, compressed: 2.0, compress: 2e-9, decompress: 5e-10 };
        let pays = |measurement: Measurement, fitting, read, cost| {
            measurement.gain(StorageCosts { fitting, read }, cost) > 0.0
        };
        assert!(!pays(measurement, 3.0, 0.0, 1e-7), "all fits, and lies in the page cache");
        assert!(pays(measurement, 0.5, 0.0, 1e-7), "more would fit");
        assert!(pays(measurement, 3.0, 1e-8, 1e-7), "the disk is slow");
        assert!(!pays(measurement, 0.5, 1e-8, 4e-9), "it would slow the first epoch too much");
        assert!(
            !pays(Measurement { compressed: 9.0, ..measurement }, 0.5, 1e-8, 1e-7),
            "it hardly shrinks"
        );
    }
}
