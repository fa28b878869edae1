//! Class labels for listed files, taken from their folders.
//!
//! As in torchvision, every subfolder gets a number, even if no listed file is in it. A glob, a
//! bucket and a watched folder therefore produce the same labels as the local folder.

use std::collections::{HashMap, HashSet};

use feedline_core::{DType, Error, Field, Result};
use feedline_store::listing::{Skipped, note, readable};
use feedline_store::{Address, Found, Object};

use crate::extensions::Media;
use crate::options::ReadOptions;

/// The folders whose subfolders are the classes: the root, or each dataset in a list.
pub struct ClassFolders {
    parents: Vec<Address>,
    /// Each parent's index by its path from the root. Empty if the only parent is the root.
    numbers: HashMap<String, usize>,
}

/// The label of each class name.
fn numbered(classes: &[String]) -> HashMap<&str, i64> {
    classes.iter().map(String::as_str).zip(0..).collect()
}

fn subfolders(folder: &Address, options: &ReadOptions) -> Result<Vec<String>> {
    let names = folder.subfolders(&options.progress).map_err(|error| match error {
        Error::Source(why) => {
            Error::Source(format!("{why}. To number the classes without a listing, pass classes="))
        }
        other => other,
    })?;
    Ok(names.iter().map(|name| readable(name.as_ref())).collect())
}

impl ClassFolders {
    /// `folders` are those that were opened, and `samples` are paths from `root`.
    pub fn new<'a>(
        root: &Address,
        folders: &[Address],
        samples: impl Iterator<Item = &'a str> + Clone,
        options: &ReadOptions,
    ) -> Result<Self> {
        let by_root = Self { parents: vec![root.clone()], numbers: HashMap::new() };
        let start = root.place();
        let path = |folder: &Address| {
            let path = folder.place().strip_prefix(&start)?.trim_matches('/').to_owned();
            (!path.is_empty()).then_some(path)
        };
        let paths = folders.iter().map(path).collect::<Option<Vec<_>>>();
        let Some(paths) = paths.filter(|paths| paths.len() > 1) else { return Ok(by_root) };
        let by_list =
            Self { parents: folders.to_vec(), numbers: paths.into_iter().zip(0..).collect() };
        let nested = samples.clone().filter(|sample| by_list.class_of(sample).is_some()).count();
        if 2 * nested <= samples.clone().count() {
            return Ok(by_root);
        }
        // Datasets such as train and val share their classes. Folders that do not are classes.
        let is_list = match &options.classes {
            Some(given) => {
                let given = numbered(given);
                let mut outer = samples.filter_map(|sample| by_root.class_of(sample));
                !outer.any(|(_, class)| given.contains_key(class))
            }
            None => {
                let first: HashSet<String> =
                    subfolders(&folders[0], options)?.into_iter().collect();
                subfolders(&folders[1], options)?.iter().any(|name| first.contains(name))
            }
        };
        Ok(if is_list { by_list } else { by_root })
    }

    /// The index of the parent that contains `sample`, and the sample's class.
    fn class_of<'a>(&self, sample: &'a str) -> Option<(usize, &'a str)> {
        let (parent, inner) = match self.numbers.is_empty() {
            true => (0, sample),
            false => sample.rmatch_indices('/').find_map(|(slash, _)| {
                Some((*self.numbers.get(&sample[..slash])?, &sample[slash + 1..]))
            })?,
        };
        Some((parent, inner.split_once('/')?.0))
    }

    /// The `label` field and its values, if every sample is in a class folder.
    pub fn labels<'a>(
        &self,
        samples: impl Iterator<Item = &'a str>,
        options: &ReadOptions,
    ) -> Result<Option<(Field, Vec<i64>)>> {
        let used = samples.map(|sample| Some(self.class_of(sample)?.1));
        let Some(used) = used.collect::<Option<Vec<&str>>>() else { return Ok(None) };
        let classes = self.classes(&used, options)?;
        let numbers = numbered(&classes);
        let labels = used.iter().filter_map(|class| numbers.get(class).copied()).collect();
        let mut field = Field::array("label", DType::I64, &[]);
        field.classes = Some(classes.into());
        Ok(Some((field, labels)))
    }

    /// The classes in `options`, followed by all other subfolders if any of those is `used`.
    fn classes(&self, used: &[&str], options: &ReadOptions) -> Result<Vec<String>> {
        let given = options.classes.as_deref().unwrap_or_default();
        let known = numbered(given);
        let mut new: HashSet<&str> = used.iter().copied().collect();
        new.retain(|class| !known.contains_key(class));
        if new.is_empty() {
            return Ok(given.to_vec());
        }
        let mut listed = subfolders(&self.parents[0], options)?;
        for parent in &self.parents[1..] {
            if subfolders(parent, options)? != listed && options.classes.is_none() {
                return Err(Error::Argument(format!(
                    "{} and {} have different classes, so a label would mean two things; pass \
                     classes=[...]",
                    self.parents[0].place(),
                    parent.place()
                )));
            }
        }
        listed.retain(|class| !known.contains_key(class.as_str()));
        for class in &listed {
            new.remove(class.as_str());
        }
        // An HTTP server cannot list folders.
        if !new.is_empty() {
            listed.extend(new.into_iter().map(String::from));
            listed.sort_unstable();
        }
        // Only a watched folder has both known and new classes.
        if let Some(last) = given.iter().max().filter(|&last| *last > listed[0]) {
            return Err(Error::Source(format!(
                "{}: the class {:?} has arrived, and sorts before {last:?}, so a later opening of \
                 the folder would number the classes differently. Name all classes that may \
                 arrive with classes=[...]",
                self.parents[0].place(),
                listed[0]
            )));
        }
        Ok([given, &listed[..]].concat())
    }
}

pub fn check_unique(classes: &[String]) -> Result<()> {
    let mut seen = HashSet::new();
    match classes.iter().find(|&name| !seen.insert(name)) {
        Some(repeated) => Err(Error::Argument(format!("classes names {repeated:?} twice"))),
        None => Ok(()),
    }
}

/// The path of the sample that `object` belongs to: the file itself, or a frame's folder.
fn sample_of(object: &Object, media: Media) -> &str {
    match media {
        Media::Frames => object.name.rsplit_once('/').map_or(".", |(folder, _)| folder),
        _ => &object.name,
    }
}

/// Sorts media files as torchvision does. If some are in class folders, drops those that are not.
pub fn select(
    found: &mut Found,
    media: Media,
    options: &ReadOptions,
    notes: &mut Vec<String>,
) -> Result<()> {
    let samples = found.objects.iter().map(|object| sample_of(object, media));
    let folders = ClassFolders::new(&found.root, &found.folders, samples.clone(), options)?;
    let (loose, in_class): (Vec<&str>, Vec<&str>) =
        samples.partition(|sample| folders.class_of(sample).is_none());
    if !loose.is_empty() && !in_class.is_empty() {
        // A video's folder of frames may have subfolders, such as those of its optical flow.
        let used: HashSet<&str> =
            in_class.iter().filter_map(|sample| Some(folders.class_of(sample)?.1)).collect();
        let are_strays =
            loose.len() < in_class.len() && !loose.iter().any(|sample| used.contains(sample));
        if are_strays || media == Media::Image || options.classes.is_some() {
            let skipped = Skipped { count: loose.len() as u64, first: Some(loose[0].into()) };
            let what = if media == Media::Image { "images" } else { "files" };
            notes.extend(note(&format!("{what} outside any class folder were skipped"), &skipped));
            found.objects.retain(|object| folders.class_of(sample_of(object, media)).is_some());
        } else {
            notes.push("only some samples lie in a class folder, so there are no labels".into());
        }
    }
    let given = numbered(options.classes.as_deref().unwrap_or_default());
    let number = |object: &Object| given.get(folders.class_of(sample_of(object, media))?.1);
    if let Some(classes) = options.classes.as_ref().filter(|_| !found.objects.is_empty()) {
        check_unique(classes)?;
        let example = found.objects[0].name.clone();
        found.objects.retain(|object| number(object).is_some());
        if found.objects.is_empty() {
            return Err(Error::Argument(format!(
                "classes names no subfolder that has samples; they are such as {example}"
            )));
        }
    }
    found.objects.sort_by_cached_key(|object| {
        let (parent, class) = folders.class_of(sample_of(object, media)).unzip();
        let (folder, name) = object.name.rsplit_once('/').unwrap_or(("", &object.name));
        (parent, number(object), class.map(String::from), folder.to_owned(), name.to_owned())
    });
    Ok(())
}
