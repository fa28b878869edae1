//! Texts as sets of word 5-grams: MinHash bands to find candidates, and a sketch to verify them.

use std::cmp::Ordering;

use feedline_core::seed::{Rng, hash_bytes, scramble};
use unicode_normalization::char::{decompose_compatible, is_combining_mark};

use super::Signature;

const GRAM: usize = 5;
const HASHES: usize = 128;
/// The sketch has a text's least grams, and so all of them up to this many.
pub const SKETCHED: usize = 256;
/// A pair at the threshold becomes a candidate at least this often.
const MIN_RECALL: f64 = 0.9;
/// A text with no more grams keeps all 64 bits of each. Among many such, 32 would collide.
const MAX_WIDE: usize = 32;
const MAX_ROWS: usize = 8;

pub struct Texts {
    pub threshold: f64,
    /// The hashes of a band.
    rows: usize,
    masks: [u32; HASHES],
    factors: [u32; HASHES],
}

/// What stands between words once a text is normalised.
const GAP: u8 = 0;

/// Whether this byte of a normalised text is a word by itself, as `+` and `(` are.
fn is_symbol(byte: u8) -> bool {
    byte.is_ascii_punctuation()
}

fn normalised_ascii(byte: u8) -> u8 {
    if byte.is_ascii_graphic() { byte.to_ascii_lowercase() } else { GAP }
}

fn add(letter: char, plain: &mut Vec<u8>) {
    plain.extend(letter.encode_utf8(&mut [0; 4]).bytes());
}

fn add_as_word(letter: char, plain: &mut Vec<u8>) {
    plain.push(GAP);
    add(letter, plain);
    plain.push(GAP);
}

fn add_decomposed(letter: char, plain: &mut Vec<u8>) {
    match letter {
        '\0'..='\u{7f}' => plain.push(normalised_ascii(letter as u8)),
        '\u{ad}' | '\u{feff}' => {}
        // The vowel points of Hebrew and Arabic.
        '\u{591}'..='\u{670}' if is_combining_mark(letter) => {}
        'ß' | 'ẞ' => plain.extend(b"ss"),
        'ς' => add('σ', plain),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => plain.push(b'-'),
        '\u{2018}'..='\u{201b}' => plain.push(b'\''),
        // Quotation marks, the sentence punctuation of other scripts, and what is invisible.
        '\u{201c}'..='\u{201f}' | '«' | '»' | '¡' | '¿' | '،' | '؛' | '؟' | '।' | '॥' => {
            plain.push(GAP)
        }
        '\u{200b}'..='\u{200f}'
        | '\u{2060}'
        | '\u{3000}'..='\u{303f}'
        | '\u{fe00}'..='\u{fe0f}'
        | '\u{fffd}' => plain.push(GAP),
        // Scripts without spaces, and symbols such as emoji, have a word for each sign.
        '\u{e00}'..='\u{109f}'
        | '\u{1780}'..='\u{17ff}'
        | '\u{2190}'..='\u{2bff}'
        | '\u{2e80}'..='\u{9fff}'
        | '\u{1f000}'.. => add_as_word(letter, plain),
        _ if letter.is_alphanumeric() || is_combining_mark(letter) => {
            letter.to_lowercase().for_each(|lower| add(lower, plain))
        }
        _ if letter.is_whitespace() || letter.is_control() => plain.push(GAP),
        _ => add_as_word(letter, plain),
    }
}

/// Blanks quotation marks, and the punctuation that ends a word or a sentence. Within `1.5`, `a != b`
/// or `f'(x)` it stays, and so does the factorial of `5!`.
fn blank_punctuation(plain: &mut [u8]) {
    let mut next = GAP;
    for at in (0..plain.len()).rev() {
        let previous = || plain[..at].last().copied().unwrap_or(GAP);
        let is_blank = match plain[at] {
            b'"' => true,
            b'\'' => next == GAP || previous() == GAP,
            b'!' => next == GAP && !previous().is_ascii_digit(),
            b'.' | b',' | b';' | b':' | b'?' => next == GAP,
            _ => false,
        };
        next = if is_blank { GAP } else { plain[at] };
        plain[at] = next;
    }
}

/// The words and symbols, without their case, spacing and sentence punctuation.
fn normalised(mut text: &str) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len() + 80);
    while !text.is_empty() {
        let whole = 16
            * text.as_bytes().as_chunks::<16>().0.iter().take_while(|some| some.is_ascii()).count();
        let (ascii, rest) =
            text.split_at(whole + text.bytes().skip(whole).take_while(u8::is_ascii).count());
        plain.extend(ascii.bytes().map(normalised_ascii));
        let (others, rest) =
            rest.split_at(rest.bytes().take_while(|byte| !byte.is_ascii()).count());
        for letter in others.chars() {
            match letter {
                // Decomposed, `2²` would be `22`.
                '²' | '³' | '¹' | '¼'..='¾' | '\u{2070}'..='\u{209f}' => {
                    add_as_word(letter, &mut plain)
                }
                _ => decompose_compatible(letter, |part| add_decomposed(part, &mut plain)),
            }
        }
        text = rest;
    }
    blank_punctuation(&mut plain);
    plain
}

/// A bit for each of `bytes` that passes `test`.
fn mask_of(bytes: &[u8; 64], test: impl Fn(u8) -> bool) -> u64 {
    let flags = bytes.map(|byte| u8::from(test(byte)));
    let gathered =
        |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | gathered(eight))
}

/// The place of each bit of `mask`, counted from `start`.
fn places(start: usize, mut mask: u64) -> impl Iterator<Item = usize> {
    (0..mask.count_ones()).map(move |_| {
        let at = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        start + at
    })
}

/// A hash of each word. The ends of words are found 64 bytes at a time, since a branch for each
/// byte would be mispredicted at every one of them.
fn words(text: &str) -> Vec<u64> {
    let mut plain = normalised(text);
    plain.resize((plain.len() + 16).next_multiple_of(64), GAP);
    let mut starts = Vec::with_capacity(plain.len() / 4);
    let mut ends = Vec::with_capacity(plain.len() / 4);
    let mut last_letter = 0;
    let mut last_symbol = 0;
    for (block, bytes) in plain.as_chunks::<64>().0.iter().enumerate() {
        let symbols = mask_of(bytes, is_symbol);
        let letters = mask_of(bytes, |byte| byte != GAP) & !symbols;
        let after_letters = letters << 1 | last_letter;
        let after_symbols = symbols << 1 | last_symbol;
        starts.extend(places(64 * block, letters & !after_letters | symbols));
        ends.extend(places(64 * block, after_letters & !letters | after_symbols));
        last_letter = letters >> 63;
        last_symbol = symbols >> 63;
    }
    let hash = |(start, end): (usize, usize)| match plain[start..].first_chunk() {
        Some(&bytes) if end - start <= 16 => {
            let word = u128::from_le_bytes(bytes) << (8 * (16 - (end - start)));
            scramble((word >> 64) as u64 ^ scramble(word as u64))
        }
        _ => hash_bytes(&plain[start..end]),
    };
    starts.into_iter().zip(ends).map(hash).collect()
}

/// A text with fewer words than a gram is one gram, and one with none is compared as it is.
fn grams(text: &str) -> Vec<u64> {
    let words = words(text);
    let gram = |words: &[u64]| {
        scramble(words.iter().fold(0, |hash: u64, word| hash.rotate_left(13) ^ word))
    };
    match words.len() {
        0 => vec![hash_bytes(text.as_bytes())],
        1..GRAM => vec![gram(&words)],
        _ => words.array_windows::<GRAM>().map(|words| gram(words)).collect(),
    }
}

impl Texts {
    pub fn new(threshold: f64) -> Self {
        let recall =
            |rows: usize| 1.0 - (1.0 - threshold.powi(rows as i32)).powi((HASHES / rows) as i32);
        let rows = (1..=MAX_ROWS).rfind(|&rows| recall(rows) >= MIN_RECALL).unwrap_or(1);
        let mut rng = Rng::new(0);
        let masks = std::array::from_fn(|_| rng.bits() as u32);
        Self { threshold, rows, masks, factors: std::array::from_fn(|_| rng.bits() as u32 | 1) }
    }

    pub fn bands(&self) -> usize {
        HASHES / self.rows
    }

    #[inline(always)]
    fn minima_anywhere(&self, grams: &[u32]) -> [u32; HASHES] {
        // This many stay in registers while all grams pass.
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
        feedline_sys::vectorised(
            #[inline(always)]
            || self.minima_anywhere(grams),
        )
    }

    pub fn sign(&self, text: &str) -> Signature {
        let wide = grams(text);
        let mut grams: Vec<u32> = wide.iter().map(|gram| (gram >> 32) as u32).collect();
        let minima = self.minima(&grams);
        let key = |band: &[u32]| hash_bytes(bytemuck::cast_slice(band));
        // Few sketches are ever compared, so a short one is left for `sorted`.
        if grams.len() > SKETCHED {
            grams.sort_unstable();
            grams.dedup();
            grams.truncate(SKETCHED);
        }
        // A wide sketch is known by its odd length.
        let sketch = match wide.len() <= MAX_WIDE {
            true => [bytemuck::cast_slice(&wide), &[0u8][..]].concat(),
            false => bytemuck::cast_slice(&grams).into(),
        };
        Signature { keys: minima.chunks_exact(self.rows).map(key).collect(), sketch }
    }
}

/// A sketch as `jaccard` takes it. The low half of a gram is 0 where it is not known.
pub fn sorted(sketch: &[u8]) -> Vec<u8> {
    let mut grams: Vec<u64> = match sketch.len() % 2 {
        1 => sketch.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect(),
        _ => sketch
            .as_chunks()
            .0
            .iter()
            .map(|&gram| u64::from(u32::from_ne_bytes(gram)) << 32)
            .collect(),
    };
    grams.sort_unstable();
    grams.dedup();
    bytemuck::cast_slice(&grams).into()
}

/// The Jaccard similarity of two sketches, over the range of hashes in which both are whole.
pub fn jaccard(a: &[u8], b: &[u8]) -> f64 {
    let a = a.as_chunks::<8>().0;
    let b = b.as_chunks::<8>().0;
    let is_narrow =
        |grams: &[[u8; 8]]| grams.iter().all(|&gram| u64::from_ne_bytes(gram) as u32 == 0);
    let unknown = if is_narrow(a) || is_narrow(b) { 32 } else { 0 };
    let mut i = 0;
    let mut j = 0;
    let mut shared = 0;
    while i < a.len() && j < b.len() {
        let order =
            (u64::from_ne_bytes(a[i]) >> unknown).cmp(&(u64::from_ne_bytes(b[j]) >> unknown));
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
        jaccard(&sorted(&texts.sign(a).sketch), &sorted(&texts.sign(b).sketch))
    }

    #[test]
    fn spelling_counts_and_presentation_does_not() {
        assert_eq!(
            similarity("Déjà vu: the ﬁrst  DAY, again!", "de\u{301}jà vu the first day again"),
            1.0
        );
        assert_eq!(similarity("STRASSE ΟΔΟΣ كَتَبَ", "Straße οδος كتب"), 1.0);
        assert_eq!(similarity("a b c d e f", "a b c d e g"), 1.0 / 3.0);
        assert_eq!(similarity("一二三四五六", "一二三四五七"), 1.0 / 3.0);
        assert_eq!(
            [
                similarity("1 + 1", "2 + 2"),
                similarity("?", "!"),
                similarity("ok 😀", "ok 😡"),
                similarity("a + b", "a - b")
            ],
            [0.0; 4]
        );
    }

    #[test]
    fn a_word_has_one_hash_wherever_it_lies() {
        let all: Vec<String> =
            (1..90).map(|len| "aé1".chars().cycle().take(len).collect()).collect();
        let alone: Vec<u64> = all.iter().flat_map(|word| words(word)).collect();
        assert_eq!(words(&all.join(" , ")), alone);
        assert_eq!(alone.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
    }

    #[test]
    fn long_texts_are_judged_by_a_fair_sample() {
        let words =
            |range: std::ops::Range<u32>| range.map(|n| format!("w{n} ")).collect::<String>();
        assert!((similarity(&words(0..9000), &words(1000..10_000)) - 0.8).abs() < 0.08);
        assert_eq!(similarity(&words(0..36), &words(0..44)), 0.8);
        assert!(similarity(&words(0..100), &words(0..10_000)) < 0.05);
    }
}
