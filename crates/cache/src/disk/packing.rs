//! Compression, and measuring whether it pays.

use std::cell::RefCell;
use std::sync::Mutex;
use std::time::Instant;

use super::record::CHUNK;
use crate::entry::Draft;
use crate::lock;

/// The first entries are measured, and then one in so many, each on a few of its chunks.
const FIRST_MEASURED: u64 = 4;
const MEASURED_EVERY: u64 = 256;
const CHUNKS_MEASURED: usize = 4;
const LEAST_PACKED: usize = 512;
/// Parts after so many are stored plain.
const MOST_PARTS: usize = 16;
/// Packing may add this share to the cost of making an entry.
const MOST_SLOWDOWN: f64 = 0.25;
/// An entry is taken to be read so many times.
const READS: f64 = 10.0;
const WORST_RATIO: f64 = 0.85;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None = 0,
    Lz4 = 1,
    Zstd = 2,
}

const CODECS: [Codec; 2] = [Codec::Lz4, Codec::Zstd];

thread_local! {
    static PACKER: RefCell<Option<zstd::bulk::Compressor<'static>>> = RefCell::new(zstd::bulk::Compressor::new(1).ok());
    static UNPACKER: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

impl Codec {
    pub fn numbered(number: u16) -> Option<Self> {
        [Codec::None, Codec::Lz4, Codec::Zstd].get(usize::from(number)).copied()
    }

    /// `None` unless the result is smaller.
    pub fn pack(self, plain: &[u8]) -> Option<Vec<u8>> {
        let packed = match self {
            Codec::None => None,
            Codec::Lz4 => Some(lz4_flex::block::compress(plain)),
            Codec::Zstd => PACKER.with_borrow_mut(|packer| packer.as_mut()?.compress(plain).ok()),
        };
        packed.filter(|packed| packed.len() < plain.len())
    }

    pub fn unpack(self, packed: &[u8], plain: &mut [u8]) -> Option<()> {
        let len = match self {
            Codec::None => {
                plain.get_mut(..packed.len()).map(|to| (to.copy_from_slice(packed), to.len()).1)
            }
            Codec::Lz4 => lz4_flex::block::decompress_into(packed, plain).ok(),
            Codec::Zstd => {
                UNPACKER.with_borrow_mut(|own| own.decompress_to_buffer(packed, plain).ok())
            }
        };
        (len == Some(plain.len())).then_some(())
    }
}

/// What smaller entries would gain.
#[derive(Clone, Copy)]
pub struct Stakes {
    /// The share of all entries that fits as they are.
    pub fitting: f64,
    /// The seconds to read a byte.
    pub read: f64,
}

/// One codec on one part: the sums of its plain and packed bytes, and its best seconds a byte.
#[derive(Clone, Copy)]
struct Trial {
    plain: f64,
    packed: f64,
    pack: f64,
    unpack: f64,
}

#[derive(Default)]
struct Findings {
    entries: u64,
    bytes: f64,
    seconds: f64,
    parts: Vec<[Trial; 2]>,
}

/// Chooses a codec for each part of a collection's entries.
#[derive(Default)]
pub struct Packer(Mutex<Findings>);

impl Trial {
    const NONE: Self = Self { plain: 0.0, packed: 0.0, pack: f64::MAX, unpack: f64::MAX };

    fn run(codec: Codec, part: &[u8]) -> Self {
        let (mut trial, mut scratch) = (Self::NONE, vec![0; CHUNK.min(part.len())]);
        let (step, mut seconds) = (part.len().div_ceil(CHUNK).div_ceil(CHUNKS_MEASURED), [0.0; 2]);
        for plain in part.chunks(CHUNK).skip(step / 2).step_by(step) {
            let started = Instant::now();
            let (packed, middle) = (codec.pack(plain), Instant::now());
            packed.as_ref().and_then(|packed| codec.unpack(packed, &mut scratch[..plain.len()]));
            seconds[0] += (middle - started).as_secs_f64();
            seconds[1] += middle.elapsed().as_secs_f64();
            trial.plain += plain.len() as f64;
            trial.packed += packed.map_or(plain.len(), |packed| packed.len()) as f64;
        }
        [trial.pack, trial.unpack] = seconds.map(|seconds| seconds / trial.plain);
        trial
    }

    /// A thread that was set aside makes a time too long, and nothing makes one too short.
    fn add(&mut self, other: Self) {
        (self.plain, self.packed) = (self.plain + other.plain, self.packed + other.packed);
        (self.pack, self.unpack) = (self.pack.min(other.pack), self.unpack.min(other.unpack));
    }

    /// The seconds that it saves for each byte and epoch, where making a byte takes `cost`.
    fn gain(&self, stakes: Stakes, cost: f64) -> f64 {
        let ratio = self.packed / self.plain;
        if self.plain == 0.0 || ratio > WORST_RATIO || self.pack > MOST_SLOWDOWN * cost {
            return 0.0;
        }
        let epoch = |fitting: f64, hit: f64| fitting.min(1.0) * (hit - cost);
        let packed_hit = ratio * stakes.read + self.unpack + self.pack / READS;
        epoch(stakes.fitting, stakes.read) - epoch(stakes.fitting / ratio, packed_hit)
    }
}

impl Packer {
    pub fn choose(&self, draft: Draft<'_>, stakes: Stakes) -> Vec<Codec> {
        let mut findings = lock(&self.0);
        let is_measured =
            findings.entries < FIRST_MEASURED || findings.entries.is_multiple_of(MEASURED_EVERY);
        findings.entries += 1;
        findings.bytes += draft.bytes() as f64;
        findings.seconds += draft.making.cost.as_secs_f64();
        findings.parts.resize(MOST_PARTS, [Trial::NONE; 2]);
        let cost = findings.seconds / findings.bytes;
        let mut codecs = vec![Codec::None; draft.parts.len()];
        for ((part, trials), chosen) in draft.parts.iter().zip(&mut findings.parts).zip(&mut codecs)
        {
            let mut best = 0.0;
            for (codec, trial) in
                CODECS.into_iter().zip(trials).filter(|_| part.len() >= LEAST_PACKED)
            {
                if is_measured {
                    trial.add(Trial::run(codec, part));
                }
                if trial.gain(stakes, cost) > best {
                    (*chosen, best) = (codec, trial.gain(stakes, cost));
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
    fn a_codec_pays_only_where_room_or_reading_is_short() {
        let trial = Trial { plain: 10.0, packed: 2.0, pack: 2e-9, unpack: 5e-10 };
        let pays =
            |trial: Trial, fitting, read, cost| trial.gain(Stakes { fitting, read }, cost) > 0.0;
        assert!(!pays(trial, 3.0, 0.0, 1e-7), "all fits, and lies in the page cache");
        assert!(pays(trial, 0.5, 0.0, 1e-7), "more would fit");
        assert!(pays(trial, 3.0, 1e-8, 1e-7), "the disk is slow");
        assert!(!pays(trial, 0.5, 1e-8, 4e-9), "it would slow the first epoch too much");
        assert!(!pays(Trial { packed: 9.0, ..trial }, 0.5, 1e-8, 1e-7), "it hardly shrinks");
    }
}
