//! Recognising images and their masks or labels, so that they are not taken for classes or for
//! more samples. The error has the `patterns=` that pair them.

mod names;
mod proposal;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use feedline_core::{Error, Result};
use feedline_store::Object;

use self::names::{INPUTS, Marked, OPPOSITES, TARGETS, split_folder, stem, target, words};
use self::proposal::{Proposal, extension_glob, folder_glob, stem_globs};
use crate::extensions::{self, Media, has_extension, is_among};
use crate::options::ReadOptions;

pub use self::names::{is_target_file, is_target_folder};

/// With more other folders of samples beside them, two folders are classes whatever their names.
const MAX_OTHER_FOLDERS: usize = 2;
/// Each pair of folders that is tried takes a few passes over the files.
const MAX_TRIES: usize = 8;
/// Fewer files with a partner than this are a coincidence, unless they are most of the files.
const MIN_PAIRS: usize = 3;

/// The files of a folder that is about to be opened with a sample for each media file.
struct Layout<'a> {
    pub place: &'a str,
    pub media: Media,
    /// The paths of all files.
    pub names: &'a [&'a str],
}

/// Fails if the media among `objects` are inputs and their masks or labels.
pub fn refuse_pairs(
    place: &str,
    objects: &[Object],
    media: Media,
    options: &ReadOptions,
) -> Result<()> {
    let is_left_out = |name: &&str| {
        let is_media = extensions::media_of(extensions::of(name)).is_some();
        is_media && options.extensions.as_ref().is_some_and(|given| !has_extension(name, given))
    };
    let names = objects.iter().map(|object| object.name.as_str());
    let names: Vec<&str> = names.filter(|name| !is_left_out(name)).collect();
    Layout { place, media, names: &names }.refuse_pairs()
}

/// A folder beside others.
struct Sibling<'a> {
    name: &'a str,
    words: Vec<String>,
    target: Option<usize>,
    has_samples: bool,
}

impl Layout<'_> {
    /// Fails if the files belong together in pairs.
    pub fn refuse_pairs(&self) -> Result<()> {
        self.refuse_paired_folders()?;
        self.refuse_paired_files()
    }

    fn is_sample(&self, name: &str) -> bool {
        let own = if self.media == Media::Frames { Media::Image } else { self.media };
        extensions::media_of(extensions::of(name)) == Some(own)
    }

    /// The fields of an input and of a target, whose number in [`TARGETS`] is `target`.
    fn fields(&self, target: Option<usize>, example: &str) -> [&'static str; 2] {
        let input = match self.media {
            Media::Audio => "audio",
            Media::Video => "video",
            _ => "image",
        };
        match target.map_or("target", |target| TARGETS[target].0) {
            "label" | "annotation" if input == "image" && self.is_sample(example) => {
                [input, "mask"]
            }
            own => [input, own],
        }
    }

    fn refuse_paired_folders(&self) -> Result<()> {
        let mut folders = HashMap::<&str, bool>::new();
        for name in self.names {
            let has_samples = folders.entry(split_folder(name).0).or_default();
            *has_samples = *has_samples || self.is_sample(name);
        }
        // By depth and parent, each subfolder and whether there are samples below it.
        let mut tree = BTreeMap::<(usize, &str), BTreeMap<&str, bool>>::new();
        for (mut folder, has_samples) in folders {
            while !folder.is_empty() {
                let (parent, name) = split_folder(folder);
                let subfolders = tree.entry((folder.matches('/').count(), parent)).or_default();
                *subfolders.entry(name).or_default() |= has_samples;
                folder = parent;
            }
        }
        let mut tried = BTreeSet::new();
        for (&(depth, _), subfolders) in tree.iter().filter(|(_, subfolders)| subfolders.len() > 1)
        {
            let sibling = |(&name, &has_samples)| {
                let words = words(name);
                let target = words.iter().filter_map(|word| target(word)).min();
                Sibling { name, words, target, has_samples }
            };
            let siblings: Vec<Sibling<'_>> = subfolders.iter().map(sibling).collect();
            let mut inputs: Vec<_> =
                siblings.iter().filter(|own| own.has_samples && own.target.is_none()).collect();
            inputs.sort_by_key(|own| !own.is_input());
            let others = inputs.iter().filter(|own| !own.is_input()).count();
            if others > MAX_OTHER_FOLDERS {
                continue;
            }
            let mut targets: Vec<_> =
                siblings.iter().filter(|own| is_target_folder(own.name)).collect();
            targets.sort_by_key(|own| (!own.has_samples, own.target));
            let mut unpaired = None;
            for (input, target) in targets.iter().flat_map(|&b| inputs.iter().map(move |&a| (a, b)))
            {
                if tried.len() == MAX_TRIES {
                    break;
                }
                if input.name == target.name || !tried.insert((depth, input.name, target.name)) {
                    continue;
                }
                match self.judge(depth, input, target, others) {
                    Some((true, error)) => return Err(error),
                    Some((false, error)) => unpaired = unpaired.or(Some(error)),
                    None => {}
                }
            }
            unpaired.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// If two folders at `depth` are no classes: whether their files pair, and the error.
    ///
    /// `others` counts the folders of samples there whose names say nothing.
    fn judge(
        &self,
        depth: usize,
        input: &Sibling<'_>,
        target: &Sibling<'_>,
        others: usize,
    ) -> Option<(bool, Error)> {
        let below = |folder: &Sibling<'_>| -> Vec<&str> {
            let is_below =
                |name: &&str| split_folder(name).0.split('/').nth(depth) == Some(folder.name);
            let mut files: Vec<&str> = self.names.iter().copied().filter(is_below).collect();
            if folder.has_samples {
                files.retain(|name| self.is_sample(name));
            } else {
                let usual = extensions::of(files[files.len() / 2]);
                files.retain(|name| extensions::of(name) == usual);
            }
            files
        };
        let files = [below(input), below(target)];
        let names = files.concat();
        let fields = self.fields(target.target, files[1][0]);
        let endings = files.each_ref().map(|own| extension_glob(own));
        let stems = files.each_ref().map(|own| stem_globs(own));
        // What lies above and below the two folders is written alike for both, where it can be.
        let cut = |name: &str| name.match_indices('/').nth(depth).map_or(0, |(slash, _)| slash);
        let above = folder_glob(names.iter().map(|name| split_folder(&name[..cut(name)]).0));
        let is_nested =
            |own: &Vec<&str>| own.iter().any(|name| name[cut(name) + 1..].contains('/'));
        let nested = files.each_ref().map(|own| if is_nested(own) { "**/" } else { "" });
        let folders = [input.name, target.name].map(glob::Pattern::escape);
        let proposals = (0..4).map(|variant| {
            let glob = |side: usize| {
                let folder = &folders[side];
                let stem = &stems[side][variant];
                format!("{above}{folder}/{}{stem}{}", nested[side], endings[side])
            };
            (variant, Proposal::new(fields, [glob(0), glob(1)], &names))
        });
        let (variant, best) = proposals.rev().max_by_key(|(_, own)| own.complete)?;
        let do_pair = 2 * best.complete > files[0].len().min(files[1].len());

        let are_opposites = OPPOSITES.iter().any(|&(a, b)| input.has(a) && target.has(b));
        let holds_annotations = ["mask", "label", "annotation"].contains(&fields[1]);
        // One mask may be a class. Masks that are named after the samples beside them are not.
        let is_plural = target
            .words
            .iter()
            .any(|word| self::target(word).is_some() && (word.ends_with('s') || word == "gt"));
        let own_words = target.words.iter().filter(|word| self::target(word).is_none());
        let is_named_after = own_words.eq(&input.words) && !input.words.is_empty();
        // `plain_images` and `mask_images` are two kinds of images.
        let is_kind = target.is_input()
            && input.words.iter().any(|word| !is_among(word, &INPUTS) && !target.has(word));
        let differs = endings[0] != endings[1] || stems[0][1] != stems[1][1] && variant % 2 == 1;
        // No class is called so.
        let is_truth = matches!(&*target.words.concat(), "gt" | "groundtruth" | "label" | "labels");
        let are_no_classes = match target.target {
            Some(_) if is_truth && do_pair && others <= 1 => true,
            None => are_opposites && do_pair && best.incomplete == 0,
            Some(_) if input.is_input() && !is_kind => do_pair || holds_annotations && others == 0,
            Some(_) => do_pair && is_plural && (is_named_after || differs && others == 1),
        };
        are_no_classes.then(|| {
            let classes = match depth {
                0 if target.has_samples => format!("{:?}", [input.name, target.name]),
                _ => "[...]".into(),
            };
            let error = Error::Source(format!(
                "{}: the folders {} and {} look like inputs and what belongs to them, and not like \
                 classes. {}. To read one folder, open that. If the folders are classes, pass \
                 classes={classes}",
                self.place,
                input.name,
                target.name,
                best.advice()
            ));
            (do_pair, error)
        })
    }

    fn refuse_paired_files(&self) -> Result<()> {
        let samples = || self.names.iter().copied().filter(|name| self.is_sample(name));
        if !samples().any(is_target_file) {
            return Ok(());
        }
        let mut inputs = HashMap::new();
        for name in samples().filter(|name| !is_target_file(name)) {
            let folder = split_folder(name).0;
            inputs.insert((folder, Marked::as_input(name).base), (name, true));
            inputs.insert((folder, stem(name)), (name, false));
        }
        // By the globs of their stems, the inputs and the targets that go together.
        let mut kinds = BTreeMap::<[String; 2], [Vec<&str>; 2]>::new();
        let mut marked = 0;
        for name in samples() {
            let Some(own) = Marked::as_target(name) else { continue };
            marked += 1;
            if let Some(&(input, is_marked)) = inputs.get(&(split_folder(name).0, own.base)) {
                let glob = if is_marked { Marked::as_input(input).glob() } else { "*".into() };
                let [inputs, targets] = kinds.entry([glob, own.glob()]).or_default();
                inputs.push(input);
                targets.push(name);
            }
        }
        let pairs: usize = kinds.values().map(|[_, targets]| targets.len()).sum();
        let Some((stems, files)) = kinds.iter().max_by_key(|(_, [_, targets])| targets.len())
        else {
            return Ok(());
        };
        if 2 * pairs < marked || pairs < MIN_PAIRS && 3 * pairs < samples().count() {
            return Ok(());
        }
        let folders = folder_glob(files[1].iter().map(|name| split_folder(name).0));
        let globs =
            [0, 1].map(|side| format!("{folders}{}{}", stems[side], extension_glob(&files[side])));
        let word = stems[1].trim_matches(|letter: char| !letter.is_ascii_alphabetic());
        let fields = self.fields(target(word), files[1][0]);
        let all: Vec<&str> = samples().collect();
        let everything = match folders.is_empty() {
            true => format!("patterns={{{:?}: \"*{}\"}}", fields[0], extension_glob(&all)),
            false => "classes=[...]".into(),
        };
        Err(Error::Source(format!(
            "{}: {} looks like the {} of {}, and not like another sample. {}. If each file is a \
             sample, pass {everything}",
            self.place,
            files[1][0],
            fields[1],
            files[0][0],
            Proposal::new(fields, globs, self.names).advice()
        )))
    }
}

impl Sibling<'_> {
    fn has(&self, word: &str) -> bool {
        self.words.iter().any(|own| own == word)
    }

    fn is_input(&self) -> bool {
        self.words.iter().any(|word| is_among(word, &INPUTS))
    }
}
