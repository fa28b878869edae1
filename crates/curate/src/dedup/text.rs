//! Texts as sets of word 5-grams: MinHash bands to find candidates, and a sketch to verify them.

use std::cmp::Ordering;

use feedline_core::seed::{Rng, combine, hash_bytes, scramble};
use unicode_normalization::char::{decompose_compatible, is_combining_mark};

use super::Signature;

const GRAM: usize = 5;
const HASHES: usize = 128;
/// The sketch has a text's least grams, and so all of them up to this many.
pub const SKETCHED: usize = 256;
/// A pair at the threshold becomes a candidate at least this often.
const LEAST_RECALL: f64 = 0.9;
const MOST_ROWS: usize = 8;

pub struct Texts {
    pub threshold: f64,
    /// The hashes of a band.
    rows: usize,
    masks: [u32; HASHES],
    factors: [u32; HASHES],
}

/// The hash of each word so far, and of the one that is being read.
#[derive(Default)]
struct Words {
    ended: Vec<u64>,
    open: Option<u64>,
}

impl Words {
    #[inline]
    fn add(&mut self, letter: char) {
        let hash = self.open.unwrap_or(0xcbf2_9ce4_8422_2325) ^ u64::from(letter);
        self.open = Some(hash.wrapping_mul(0x0100_0000_01b3));
    }

    #[inline]
    fn end(&mut self) {
        self.ended.extend(self.open.take().map(scramble));
    }

    fn add_decomposed(&mut self, letter: char) {
        match letter {
            '\u{300}'..='\u{36f}' | '\u{ad}' | '\u{feff}' => {}
            '\u{3000}'..='\u{303f}' | '\u{fe00}'..='\u{fe0f}' | '\u{fffd}' => self.end(),
            // Scripts without spaces, and symbols such as emoji, have a word for each sign.
            '\u{e00}'..='\u{109f}'
            | '\u{1780}'..='\u{17ff}'
            | '\u{2190}'..='\u{2bff}'
            | '\u{2e80}'..='\u{9fff}'
            | '\u{1f000}'.. => {
                self.end();
                self.add(letter);
                self.end();
            }
            _ if letter.is_alphanumeric() || is_combining_mark(letter) => {
                letter.to_lowercase().for_each(|lower| self.add(lower))
            }
            _ => self.end(),
        }
    }

    /// Case, accents, punctuation and spacing make no difference.
    fn of(text: &str) -> Vec<u64> {
        let mut words = Self { ended: Vec::with_capacity(text.len() / 4), open: None };
        for letter in text.chars() {
            match letter {
                'a'..='z' | 'A'..='Z' | '0'..='9' => words.add(letter.to_ascii_lowercase()),
                '\0'..='\x7f' => words.end(),
                _ => decompose_compatible(letter, |part| words.add_decomposed(part)),
            }
        }
        words.end();
        words.ended
    }
}

/// A text with fewer words than a gram is one gram, and one with none is compared as it is.
fn grams(text: &str) -> Vec<u32> {
    let words = Words::of(text);
    let gram = |words: &[u64]| {
        scramble(words.iter().fold(0, |hash: u64, word| hash.rotate_left(13) ^ word)) as u32
    };
    match words.len() {
        0 => vec![hash_bytes(text.as_bytes()) as u32],
        count => words.windows(count.min(GRAM)).map(gram).collect(),
    }
}

impl Texts {
    pub fn new(threshold: f64) -> Self {
        let recall =
            |rows: usize| 1.0 - (1.0 - threshold.powi(rows as i32)).powi((HASHES / rows) as i32);
        let rows = (1..=MOST_ROWS).rfind(|&rows| recall(rows) >= LEAST_RECALL).unwrap_or(1);
        let mut rng = Rng::new(0);
        let masks = std::array::from_fn(|_| rng.bits() as u32);
        Self { threshold, rows, masks, factors: std::array::from_fn(|_| rng.bits() as u32 | 1) }
    }

    pub fn bands(&self) -> usize {
        HASHES / self.rows
    }

    #[inline(always)]
    fn minima_anywhere(&self, grams: &[u32]) -> [u32; HASHES] {
        // So many stay in registers while all grams pass.
        const LANES: usize = 32;
        let mut minima = [u32::MAX; HASHES];
        let constants =
            self.masks.as_chunks::<LANES>().0.iter().zip(self.factors.as_chunks::<LANES>().0);
        for (least, (masks, factors)) in minima.as_chunks_mut::<LANES>().0.iter_mut().zip(constants)
        {
            *least = grams.iter().fold(*least, |least, gram| {
                std::array::from_fn(|at| {
                    least[at].min((gram ^ masks[at]).wrapping_mul(factors[at]))
                })
            });
        }
        minima
    }

    fn minima(&self, grams: &[u32]) -> [u32; HASHES] {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn wide(texts: &Texts, grams: &[u32]) -> [u32; HASHES] {
                texts.minima_anywhere(grams)
            }
            // SAFETY: the CPU has AVX2.
            return unsafe { wide(self, grams) };
        }
        self.minima_anywhere(grams)
    }

    pub fn sign(&self, text: &str) -> Signature {
        let mut grams = grams(text);
        let minima = self.minima(&grams);
        let key = |band: &[u32]| combine(0, hash_bytes(bytemuck::cast_slice(band)));
        grams.sort_unstable();
        grams.dedup();
        Signature {
            keys: minima.chunks_exact(self.rows).map(key).collect(),
            sketch: grams.iter().take(SKETCHED).flat_map(|gram| gram.to_le_bytes()).collect(),
        }
    }
}

/// The Jaccard similarity of two sketches, over the range of hashes in which both are whole.
pub fn jaccard(a: &[u8], b: &[u8]) -> f64 {
    let (a, b) = (a.as_chunks::<4>().0, b.as_chunks::<4>().0);
    let (mut i, mut j, mut shared) = (0, 0, 0);
    while i < a.len() && j < b.len() {
        let order = u32::from_le_bytes(a[i]).cmp(&u32::from_le_bytes(b[j]));
        shared += usize::from(order == Ordering::Equal);
        (i, j) = (i + usize::from(order.is_le()), j + usize::from(order.is_ge()));
    }
    let seen = if i == SKETCHED || j == SKETCHED { i + j } else { a.len() + b.len() };
    shared as f64 / (seen - shared) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn similarity(a: &str, b: &str) -> f64 {
        let texts = Texts::new(0.8);
        jaccard(&texts.sign(a).sketch, &texts.sign(b).sketch)
    }

    #[test]
    fn spelling_counts_and_presentation_does_not() {
        assert_eq!(
            similarity("Déjà vu: the ﬁrst  DAY, again!", "deja vu the first day again"),
            1.0
        );
        assert_eq!(similarity("a b c d e f", "a b c d e g"), 1.0 / 3.0);
        assert_eq!(similarity("一二三四五六", "一二三四五七"), 1.0 / 3.0);
        assert_eq!(
            [similarity("1 + 1", "2 + 2"), similarity("?", "!"), similarity("ok 😀", "ok 😡")],
            [0.0; 3]
        );
    }

    #[test]
    fn long_texts_are_judged_by_a_fair_sample() {
        let words =
            |range: std::ops::Range<u32>| range.map(|n| format!("w{n} ")).collect::<String>();
        assert!((similarity(&words(0..9000), &words(1000..10_000)) - 0.8).abs() < 0.08);
        assert!(similarity(&words(0..100), &words(0..10_000)) < 0.05);
    }
}
