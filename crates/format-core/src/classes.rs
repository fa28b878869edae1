//! The classes of listed files.
//!
//! As in torchvision, every subfolder has a number, whether or not a listed file lies in it. So a
//! glob, a bucket and a watched folder give the labels that the folder itself gives.

use std::collections::{HashMap, HashSet};

use feedline_core::{DType, Error, Field, Result};
use feedline_store::listing::{Skipped, note, readable};
use feedline_store::{Address, Found, Object};

use crate::extensions::Media;
use crate::options::ReadOptions;

/// The folders whose subfolders are the classes: the root, or each one of a list of datasets.
pub struct ClassFolders {
    parents: Vec<Address>,
    /// Each parent's number by its path from the root, unless it is the root.
    numbers: HashMap<String, usize>,
}

/// The class names by number.
struct Classes {
    names: Vec<String>,
    numbers: HashMap<String, i64>,
}

impl Classes {
    fn new(names: Vec<String>) -> Self {
        let numbers = names.iter().cloned().zip(0..).collect();
        Self { names, numbers }
    }

    fn number(&self, class: &str) -> Option<i64> {
        self.numbers.get(class).copied()
    }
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
        let Some(paths) = folders.iter().map(path).collect::<Option<Vec<_>>>() else {
            return Ok(by_root);
        };
        if paths.len() < 2 {
            return Ok(by_root);
        }
        let by_list =
            Self { parents: folders.to_vec(), numbers: paths.into_iter().zip(0..).collect() };
        let nested = samples.clone().filter(|sample| by_list.class_of(sample).is_some()).count();
        if 2 * nested <= samples.clone().count() {
            return Ok(by_root);
        }
        // Datasets such as train and val share their classes. Folders that do not are classes.
        let is_list = match &options.classes {
            Some(given) => {
                let given: HashSet<&str> = given.iter().map(String::as_str).collect();
                let mut outer = samples.filter_map(|sample| by_root.class_of(sample));
                !outer.any(|(_, class)| given.contains(class))
            }
            None => {
                let first: HashSet<String> =
                    subfolders(&folders[0], options)?.into_iter().collect();
                subfolders(&folders[1], options)?.iter().any(|name| first.contains(name))
            }
        };
        Ok(if is_list { by_list } else { by_root })
    }

    /// The number of the parent that `sample` lies in, and its class.
    fn class_of<'a>(&self, sample: &'a str) -> Option<(usize, &'a str)> {
        let (parent, inner) = match self.numbers.is_empty() {
            true => (0, sample),
            false => sample.rmatch_indices('/').find_map(|(slash, _)| {
                Some((*self.numbers.get(&sample[..slash])?, &sample[slash + 1..]))
            })?,
        };
        Some((parent, inner.split_once('/')?.0))
    }

    /// The field `label` and its values, if each of `samples` lies in a class folder.
    pub fn labels<'a>(
        &self,
        samples: impl Iterator<Item = &'a str>,
        options: &ReadOptions,
    ) -> Result<Option<(Field, Vec<i64>)>> {
        let used = samples.map(|sample| Some(self.class_of(sample)?.1));
        let Some(used) = used.collect::<Option<Vec<&str>>>() else { return Ok(None) };
        let classes = self.classes(&used, options)?;
        let labels = used.iter().filter_map(|class| classes.number(class)).collect();
        let mut field = Field::array("label", DType::I64, &[]);
        field.classes = Some(classes.names.into());
        Ok(Some((field, labels)))
    }

    /// The classes of `options`, and if others are `used`, then all other subfolders.
    fn classes(&self, used: &[&str], options: &ReadOptions) -> Result<Classes> {
        let known = Classes::new(options.classes.clone().unwrap_or_default());
        let mut new: HashSet<&str> = used.iter().copied().collect();
        new.retain(|class| known.number(class).is_none());
        if new.is_empty() {
            return Ok(known);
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
        listed.retain(|class| known.number(class).is_none());
        for class in &listed {
            new.remove(class.as_str());
        }
        // A web server lists no folders.
        if !new.is_empty() {
            listed.extend(new.into_iter().map(String::from));
            listed.sort_unstable();
        }
        // Only a watched folder has both.
        if let Some(last) = known.names.iter().max().filter(|&last| *last > listed[0]) {
            return Err(Error::Source(format!(
                "{}: the class {:?} has arrived, and sorts before {last:?}, so a later opening of \
                 the folder would number the classes differently. Name all classes that may \
                 arrive with classes=[...]",
                self.parents[0].place(),
                listed[0]
            )));
        }
        Ok(Classes::new([known.names, listed].concat()))
    }
}

pub fn check_unique(classes: &[String]) -> Result<()> {
    let mut seen = HashSet::new();
    match classes.iter().find(|&name| !seen.insert(name)) {
        Some(repeated) => Err(Error::Argument(format!("classes names {repeated:?} twice"))),
        None => Ok(()),
    }
}

/// The path of the sample that `object` is, or is a frame of.
fn sample_of(object: &Object, media: Media) -> &str {
    match media {
        Media::Frames => object.name.rsplit_once('/').map_or(".", |(folder, _)| folder),
        _ => &object.name,
    }
}

/// Orders media files as torchvision does, and leaves out those of no class if others have one.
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
    let given = Classes::new(options.classes.clone().unwrap_or_default());
    let number = |object: &Object| given.number(folders.class_of(sample_of(object, media))?.1);
    if options.classes.is_some() && !found.objects.is_empty() {
        check_unique(&given.names)?;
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
