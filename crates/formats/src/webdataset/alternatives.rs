//! Extensions that fill one field, since each sample has only one of them, such as jpg and png.

use std::collections::{BTreeMap, HashMap, HashSet};

use feedline_format_core::schema_scan::{Column, Guess, SchemaScan};

use super::layout::{Layout, medium, split_infix};

/// Next to other images, these are more likely to be masks than photos.
const LOSSLESS: [&str; 7] = ["png", "bmp", "gif", "tif", "tiff", "pgm", "pbm"];

/// A field, and the extensions that may fill it.
pub struct Alternatives {
    pub name: String,
    pub extensions: Vec<String>,
}

/// Groups the media extensions of `layouts`, so that no sample has two of one group.
pub fn find(layouts: &[(&str, &Layout)]) -> Vec<Alternatives> {
    // For each extension, the layouts that have it.
    let mut users = HashMap::<&str, HashSet<usize>>::new();
    for (at, (_, layout)) in layouts.iter().enumerate() {
        for extension in &layout.extensions {
            users.entry(extension).or_default().insert(at);
        }
    }
    let mut extensions: Vec<&str> = users.keys().copied().collect();
    extensions.sort_by_cached_key(|&name| (LOSSLESS.contains(&split_infix(name).1), name));
    let mut slots = BTreeMap::<_, Vec<Vec<&str>>>::new();
    for extension in extensions {
        let (infix, rest) = split_infix(extension);
        let Some(medium) = medium(rest) else { continue };
        let groups = slots.entry((infix, medium)).or_default();
        let is_apart = |other: &&str| users[other].is_disjoint(&users[extension]);
        match groups.iter_mut().find(|group| group.iter().all(is_apart)) {
            Some(group) => group.push(extension),
            None => groups.push(vec![extension]),
        }
    }
    let mut names: HashSet<&str> = users.keys().copied().collect();
    let mut found = Vec::new();
    for ((infix, medium), groups) in slots {
        let wanted = if infix.is_empty() { medium } else { infix };
        for group in groups {
            let name = if names.insert(wanted) { wanted } else { group[0] };
            let extensions = group.into_iter().map(Into::into).collect();
            found.push(Alternatives { name: name.into(), extensions });
        }
    }
    found
}

impl Alternatives {
    /// Adds the field's column to `scan`, at the position of its first extension.
    pub fn add_to(&self, scan: &mut SchemaScan, keeps_parts: bool) {
        let is_part = |column: &Column| self.extensions.contains(&column.name);
        let Some(first) = scan.columns.iter().position(is_part) else { return };
        let parts = || scan.columns.iter().filter(|column| is_part(column));
        let is_image = |name: &String| medium(split_infix(name).1) == Some("image");
        let guess = match &scan.columns[first].guess {
            _ if self.extensions.iter().all(is_image) => Guess::Image,
            guess if parts().all(|part| part.guess == *guess) => guess.clone(),
            _ => Guess::Mixed,
        };
        let present = parts().map(|part| part.present).sum();
        scan.columns.retain(|column| keeps_parts || !is_part(column));
        let column = Column { name: self.name.clone(), guess, present, has_nulls: false };
        scan.columns.insert(first, column);
    }
}
