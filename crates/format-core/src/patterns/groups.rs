//! Grouping files into samples, each with one file for every field.

use std::collections::BTreeMap;

use feedline_core::{Error, Result};
use feedline_store::listing::{Skipped, note};

use super::Patterns;

/// A file's field, and the key of its sample.
pub type Role = (usize, String);

/// The samples that a list of files forms. Files are indexes into `names`.
pub struct Groups<'a> {
    location: &'a str,
    fields: &'a [String],
    names: &'a [&'a str],
    /// Each key with a file for every field, in the order of the keys.
    pub complete: Vec<(String, Vec<usize>)>,
    pub incomplete: Vec<Vec<Option<usize>>>,
    /// The files that have no role.
    pub others: Vec<usize>,
}

impl<'a> Groups<'a> {
    /// `names` are relative to `location`. `roles` returns a path's possible roles, best first.
    pub fn new(
        location: &'a str,
        fields: &'a [String],
        names: &'a [&'a str],
        roles: impl Fn(&str) -> Vec<Role>,
    ) -> Result<Self> {
        let mut groups = BTreeMap::<String, Vec<Option<usize>>>::new();
        let mut others = Vec::new();
        for (file, name) in names.iter().enumerate() {
            let Some((field, key)) = roles(name).into_iter().next() else {
                others.push(file);
                continue;
            };
            let group = groups.entry(key).or_insert_with(|| vec![None; fields.len()]);
            if let Some(twin) = group[field].replace(file) {
                return Err(Error::Source(format!(
                    "{location}/{} and {location}/{name} are both the {} of one sample; remove one, or \
                     pass patterns= that match only one",
                    names[twin], fields[field]
                )));
            }
        }
        // `face_mask.png` is an image rather than a mask if `face_mask_mask.png` lacks an image.
        let lone = |(key, group): (&String, &Vec<Option<usize>>)| {
            let mut files = group.iter().flatten();
            let file = *files.next()?;
            (group.len() > 1 && files.next().is_none()).then(|| (key.clone(), file))
        };
        for (lone_key, file) in groups.iter().filter_map(lone).collect::<Vec<_>>() {
            let is_vacant =
                |(field, key): &Role| groups.get(key).is_some_and(|group| group[*field].is_none());
            let is_lone = groups[&lone_key].iter().flatten().count() == 1;
            let mut further = roles(names[file]).into_iter().skip(1);
            if let Some((field, key)) = further.find(|role| role.1 != lone_key && is_vacant(role))
                && is_lone
            {
                groups.remove(&lone_key);
                groups.entry(key).and_modify(|group| group[field] = Some(file));
            }
        }
        let mut complete = Vec::new();
        let mut incomplete = Vec::new();
        for (key, group) in groups {
            match group.iter().copied().collect::<Option<Vec<usize>>>() {
                Some(files) => complete.push((key, files)),
                None => incomplete.push(group),
            }
        }
        Ok(Self { location, fields, names, complete, incomplete, others })
    }

    pub fn skipped(&self, files: impl IntoIterator<Item = usize>) -> Skipped {
        let mut skipped = Skipped::default();
        files.into_iter().for_each(|file| skipped.add(Skipped::one(self.names[file].into())));
        skipped
    }

    /// Fails if a sample lacks a file, or returns a note if such samples may be skipped.
    ///
    /// `samples` is the noun that the message uses for them.
    pub fn check_complete(
        &self,
        patterns: Option<&Patterns>,
        may_skip: bool,
        samples: &str,
    ) -> Result<Option<String>> {
        let present = |group: &[Option<usize>]| {
            group.iter().enumerate().find_map(|(field, file)| Some((field, (*file)?)))
        };
        let Some(first) = self.incomplete.first() else { return Ok(None) };
        if may_skip && !self.complete.is_empty() {
            let files = self.incomplete.iter().filter_map(|group| Some(present(group)?.1));
            return Ok(note(&format!("incomplete {samples} were skipped"), &self.skipped(files)));
        }
        let (field, file) = present(first).expect("a group has a file");
        let missing = first.iter().position(Option::is_none).expect("it is incomplete");
        let name = self.names[file];
        let partner = patterns.map(|patterns| patterns.partner(name, field, missing));
        let advice = match &partner {
            _ if may_skip => "Check that the * of the patterns stand for the same text",
            Some(partner) if partner.ends_with(".txt") => {
                "Add it (an empty one for a background image without objects), or leave such \
                 samples out with skip_incomplete=True"
            }
            Some(_) => "Add it, or leave such samples out with skip_incomplete=True",
            None => {
                "Add it, leave such samples out with skip_incomplete=True, or name the files to \
                 read with patterns={\"image\": ...}"
            }
        };
        Err(Error::Source(format!(
            "{}/{name} has no {} file{} ({} of {} {samples} are incomplete). {advice}",
            self.location,
            self.fields[missing],
            partner.map(|partner| format!(" {partner}")).unwrap_or_default(),
            self.incomplete.len(),
            self.incomplete.len() + self.complete.len()
        )))
    }
}
