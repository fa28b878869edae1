//! Mapping each field to a file of a case, and to an array within it.

use std::collections::BTreeMap;
use std::path::Path;

use feedline_core::{Error, Result, parallel};
use feedline_format_core::options::ReadOptions;
use feedline_store::listing::{Skipped, note, readable};

use super::container::{self, FileType};
use super::pairing::Pairing;

/// Where one field's array is, in each case.
pub struct Part {
    pub field: String,
    /// Which of the case's files.
    pub file: usize,
    /// Its name, if that file is an archive.
    pub member: String,
    /// Whether an archive's only array is accepted under any name.
    pub or_only: bool,
}

/// A field for each file of a case, or for each array that the usual unpaired archive has.
pub fn parts(root: &Path, pairing: &mut Pairing, options: &ReadOptions) -> Result<Vec<Part>> {
    // `None` for an archive that cannot be read, which stays as a bad sample.
    let contents = parallel::map(&pairing.cases, |case| match FileType::of(&case.name) {
        Some((FileType::Npz, _)) if pairing.is_unpaired => {
            container::members(&root.join(&case.files[0])).ok()
        }
        _ => Some(Vec::new()),
    });
    let members = usual_members(&contents);
    if members.is_empty() {
        let part = |(file, field): (usize, &String)| Part {
            field: field.clone(),
            file,
            member: field.clone(),
            or_only: true,
        };
        return Ok(pairing.fields.iter().enumerate().map(part).collect());
    }
    let mut others = Skipped::default();
    let mut incomplete = Skipped::default();
    let mut with_more = Skipped::default();
    for (case, names) in std::mem::take(&mut pairing.cases).into_iter().zip(&contents) {
        let names = names.as_deref().unwrap_or(&members);
        let file = || Skipped::one(case.files[0].clone());
        match members.iter().find(|member| !names.contains(member)) {
            Some(_) if members.iter().all(|member| !names.contains(member)) => others.add(file()),
            Some(_) if options.skip_incomplete => incomplete.add(file()),
            Some(missing) => {
                return Err(Error::Source(format!(
                    "{} has no array {missing:?}, as the other archives do. Add it, or leave such \
                     files out with skip_incomplete=True",
                    readable(&root.join(&case.files[0]))
                )));
            }
            None => {
                if names.len() > members.len() {
                    with_more.add(file());
                }
                pairing.cases.push(case);
            }
        }
    }
    pairing.notes.extend(note(&format!("files with none of {members:?} were skipped"), &others));
    pairing.notes.extend(note("incomplete archives were skipped", &incomplete));
    let has_more = format!("archives have more than {members:?}, which is all that is read");
    pairing.notes.extend(note(&has_more, &with_more));

    let is_free = |name: &str| !members.iter().any(|member| member == name);
    let part = |member: &String| {
        let field = match member.as_str() {
            "x" if is_free("image") => "image",
            "y" if is_free("label") => "label",
            other => other,
        };
        Part { field: field.into(), file: 0, member: member.clone(), or_only: false }
    };
    Ok(members.iter().map(part).collect())
}

/// The arrays of the commonest kind of archive, or none if most files are a single array.
///
/// A single array counts for an archive that has it beside others, since it may only lack its label.
fn usual_members(contents: &[Option<Vec<String>>]) -> Vec<String> {
    let mut kinds = BTreeMap::<Vec<&String>, (usize, &[String])>::new();
    for members in contents.iter().flatten().filter(|members| members.len() > 1) {
        let mut sorted: Vec<&String> = members.iter().collect();
        sorted.sort_unstable();
        kinds.entry(sorted).or_insert((0, members)).0 += 1;
    }
    let commonest = kinds.into_values().max_by_key(|&(count, members)| (count, members.len()));
    let Some((count, members)) = commonest else { return Vec::new() };
    let is_other =
        |names: &&Vec<String>| names.len() < 2 && !names.iter().any(|name| members.contains(name));
    let singles = contents.iter().flatten().filter(is_other).count();
    if singles > count { Vec::new() } else { members.to_vec() }
}
