//! `patterns=`: one glob per field. Files whose wildcards match the same text form a sample.

mod glob;
mod groups;

use std::cmp::Reverse;

use feedline_core::{Error, Result};

use self::glob::{Glob, Kind, Token};
pub use self::groups::{Groups, Role};

pub struct Patterns {
    pub fields: Vec<String>,
    globs: Vec<Glob>,
}

impl Patterns {
    pub fn new(patterns: &[(String, String)]) -> Result<Self> {
        let mut globs = patterns.iter().map(|it| Glob::new(&it.1)).collect::<Result<Vec<_>>>()?;
        let is_repeat = |at: usize| {
            patterns[..at].iter().any(|it| it.0 == patterns[at].0 || it.1 == patterns[at].1)
        };
        if patterns.is_empty() || (0..patterns.len()).any(is_repeat) || !choose_keys(&mut globs) {
            return Err(Error::Argument(
                "patterns needs a pattern of its own for each field, all with the same number of \
                 *, such as {\"image\": \"images/*.jpg\", \"mask\": \"masks/*_mask.png\"}"
                    .into(),
            ));
        }
        Ok(Self { fields: patterns.iter().map(|(field, _)| field.clone()).collect(), globs })
    }

    pub fn text(&self, field: usize) -> &str {
        &self.globs[field].text
    }

    /// For each field, the folder that contains its files, and their maximum depth below it.
    pub fn folders(&self) -> impl Iterator<Item = (&str, usize)> {
        self.globs.iter().map(Glob::fixed_folder)
    }

    /// The possible roles of `path`, most specific first: `*_mask.png` precedes `*.png`.
    pub fn roles(&self, path: &str) -> Vec<Role> {
        let role = |(field, glob): (usize, &Glob)| {
            let mut found = glob.matches(path)?;
            found.parts.retain(|part| !part.is_empty());
            let key = found.parts.join("/");
            Some(((key.len(), found.wildcard_bytes, Reverse(field)), (field, key)))
        };
        let mut ranked: Vec<_> = self.globs.iter().enumerate().filter_map(role).collect();
        ranked.sort_unstable();
        let named = |(field, key): Role| (field, if key.is_empty() { ".".into() } else { key });
        ranked.into_iter().map(|(_, role)| named(role)).collect()
    }

    /// The text of the wildcards in `path`, a file of the first field, with any extension in it.
    pub fn whole_key(&self, path: &str) -> String {
        let parts = self.globs[0].matches(path).map_or(Vec::new(), |found| found.whole_parts);
        if parts.is_empty() { ".".into() } else { parts.join("/") }
    }

    /// The expected path of the `missing` field's file, in the sample whose `field` is at `path`.
    pub fn partner(&self, path: &str, field: usize, missing: usize) -> String {
        let parts = self.globs[field].matches(path).map_or(Vec::new(), |found| found.parts);
        self.globs[missing].filled(&parts)
    }
}

/// Selects the wildcards that form the key. Returns whether every glob has equally many.
///
/// A `*` always counts. `**`, `?`, `[a-z]` and braces that all globs share count if the numbers
/// then agree.
fn choose_keys(globs: &mut [Glob]) -> bool {
    let has = |glob: &Glob, text: &str| glob.tokens.iter().any(|token| token.text == text);
    let choices = globs[0].tokens.iter().filter(|token| token.kind == Kind::Choice);
    let shared = choices.filter(|choice| globs.iter().all(|glob| has(glob, &choice.text)));
    let shared: Vec<String> = shared.map(|choice| choice.text.clone()).collect();
    let attempts: [&[Kind]; 4] = [
        &[Kind::Chars, Kind::Folders, Kind::Choice],
        &[Kind::Folders, Kind::Choice],
        &[Kind::Chars, Kind::Choice],
        &[Kind::Choice],
    ];
    attempts.into_iter().any(|kinds| {
        for token in globs.iter_mut().flat_map(|glob| &mut glob.tokens) {
            let counts = kinds.contains(&token.kind) && !token.is_in_extension;
            let is_shared = token.kind != Kind::Choice || shared.contains(&token.text);
            token.is_key = token.kind == Kind::Star || counts && is_shared;
        }
        let counts = |token: &&Token| token.is_key && !token.is_in_extension;
        let count = |glob: &Glob| glob.tokens.iter().filter(counts).count();
        globs.iter().all(|glob| count(glob) == count(&globs[0]))
    })
}
