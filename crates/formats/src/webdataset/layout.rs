//! Which extensions the samples of a tar have, and whether their names were split at the right dot.
//!
//! In `a.left.jpg`, the *infix* is `left`. An infix that samples have in common names a field. One
//! that they do not is the end of a base name, as in `img_0.05.jpg`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use feedline_core::{Error, Result};
use feedline_format_core::compression::unpacked_name;
use feedline_format_core::extensions::{Media, media_of};
use serde::{Deserialize, Serialize};

/// This many numbered members count as views of one sample, however few samples there are.
const MIN_VIEWS_ALLOWED: u64 = 4;

/// The samples of a shard that have the same extensions.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    /// Sorted.
    pub extensions: Vec<String>,
    pub samples: u64,
    /// The key of the first sample.
    pub key: String,
}

/// An extension's infix, which may be empty, and the rest.
pub fn split_infix(extension: &str) -> (&str, &str) {
    match extension[..unpacked_name(extension).len()].rfind('.') {
        Some(dot) => (&extension[..dot], &extension[dot + 1..]),
        None => ("", extension),
    }
}

/// The media type of `extension`, which has no infix.
pub fn medium(extension: &str) -> Option<&'static str> {
    match media_of(extension)? {
        Media::Image => Some("image"),
        Media::Audio => Some("audio"),
        Media::Video => Some("video"),
        Media::Frames => None,
    }
}

/// A sample's members: each infix, with what follows it.
struct Members<'a>(BTreeMap<&'a str, BTreeSet<&'a str>>);

/// What the dataset as a whole shows.
struct Evidence<'a> {
    samples: u64,
    /// How many samples have each infix.
    counts: HashMap<&'a str, u64>,
    /// The infixes that certainly name fields, and the empty one.
    fields: HashSet<&'a str>,
}

impl Evidence<'_> {
    /// Whether `infix` could name an optional field: several samples have it, and a tenth of all.
    fn recurs(&self, infix: &str) -> bool {
        self.counts[infix] >= self.samples.div_ceil(10).max(2).min(self.samples)
    }
}

impl<'a> Members<'a> {
    fn of(layout: &'a Layout) -> Self {
        let mut members = BTreeMap::<_, BTreeSet<_>>::new();
        let parts = || layout.extensions.iter().map(|extension| split_infix(extension));
        let has_plain = parts().any(|(infix, _)| infix.is_empty());
        for (infix, rest) in parts() {
            // `0.jpg` and `1.png` are of one type, but `jpg` and `seg.png` are not.
            let rest = medium(rest).filter(|_| !has_plain).unwrap_or(rest);
            members.entry(infix).or_default().insert(rest);
        }
        Self(members)
    }

    fn infixes(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied().filter(|infix| !infix.is_empty())
    }

    /// Whether a member without an infix is the only one of its type, as `a.json` beside `a.0.jpg`.
    fn has_shared_member(&self) -> bool {
        let is_alone =
            |rest: &&str| self.0.values().filter(|types| types.contains(rest)).count() == 1;
        self.0.get("").is_some_and(|plain| plain.iter().any(is_alone))
    }

    /// Whether these are the files of one sample, under the key that its siblings would have.
    fn is_one_sample(&self, evidence: &Evidence<'_>) -> bool {
        let is_field = |infix: &str| evidence.fields.contains(infix);
        if !self.0.keys().any(|infix| is_field(infix)) {
            return false;
        }
        let Some(first) = self.0.values().next().filter(|_| self.0.len() > 1) else { return true };
        let repeated =
            first.iter().filter(|rest| self.0.values().all(|types| types.contains(*rest)));
        let repeated = repeated.count();
        let recurs = self.infixes().all(|infix| evidence.recurs(infix));
        if repeated == 0 || self.has_shared_member() {
            return repeated <= 1 || recurs;
        }
        // Each infix has files of the same types, and so could be a separate sample.
        let is_regular = evidence.samples > 1 && self.infixes().all(is_field);
        let is_digit = |letter: char| letter.is_ascii_digit();
        let is_numbered = self.infixes().any(|infix| infix.starts_with(is_digit));
        if repeated > 1 {
            return is_regular && !is_numbered;
        }
        let has_plain = self.0.contains_key("");
        let is_few = self.0.len() as u64 <= evidence.samples.max(MIN_VIEWS_ALLOWED);
        if is_numbered {
            return is_few && (is_regular || !has_plain && self.is_counted());
        }
        let has_digits = self.infixes().any(|infix| infix.contains(is_digit));
        match has_plain {
            true => is_regular || recurs && !has_digits,
            false => !has_digits || is_few || evidence.samples > 1,
        }
    }

    /// Whether the infixes count up from 0 or 1.
    fn is_counted(&self) -> bool {
        let numbers: Option<BTreeSet<usize>> =
            self.infixes().map(|infix| infix.parse().ok()).collect();
        numbers.is_some_and(|numbers| {
            (0..=1).any(|start| numbers.iter().copied().eq(start..start + self.0.len()))
        })
    }
}

/// Rejects `layouts`, each with its shard's location, if base names seem to contain dots.
///
/// Naming a field with an infix in `columns` confirms that names are split at the first dot.
pub fn check_dots(layouts: &[(&str, &Layout)], columns: Option<&[String]>) -> Result<()> {
    let members: Vec<Members<'_>> = layouts.iter().map(|(_, layout)| Members::of(layout)).collect();
    let samples = layouts.iter().map(|(_, layout)| layout.samples).sum();
    let mut fields = HashSet::from([""]);
    let mut counts = HashMap::<&str, u64>::new();
    for ((_, layout), members) in layouts.iter().zip(&members) {
        for infix in members.infixes() {
            *counts.entry(infix).or_default() += layout.samples;
        }
        if members.has_shared_member() {
            fields.extend(members.infixes());
        }
    }
    let is_named =
        |name: &String| counts.contains_key(&**name) || counts.contains_key(split_infix(name).0);
    if columns.into_iter().flatten().any(is_named) {
        return Ok(());
    }
    let common = counts.iter().filter(|(_, count)| **count > samples / 2);
    fields.extend(common.map(|(infix, _)| *infix));
    let evidence = Evidence { samples, counts, fields };
    let Some(at) = members.iter().position(|members| !members.is_one_sample(&evidence)) else {
        return Ok(());
    };
    let (location, Layout { extensions, key, .. }) = layouts[at];
    let shown = &extensions[..extensions.len().min(4)];
    let names: Vec<String> = shown.iter().map(|extension| format!("{key}.{extension}")).collect();
    Err(Error::Source(format!(
        "{location}: its base names seem to have dots: split at the first dot, {names:?} would be \
         fields of one sample, {key:?}. Pass split_at_last_dot=True to end each key at the last \
         dot. If they are fields of one sample, name the fields, as in columns={shown:?}"
    )))
}
