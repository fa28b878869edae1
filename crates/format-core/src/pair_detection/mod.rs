//! Detects images that are stored with their masks or labels, which would otherwise be loaded as
//! classes or as extra samples. The error suggests the `patterns=` that pair them.

mod names;
mod proposal;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use feedline_core::{Error, Result};
use feedline_store::Object;

use self::names::{AffixedStem, INPUTS, OPPOSITES, TARGETS, split_folder, stem, target, words};
pub use self::names::{is_target_file, is_target_folder};
use self::proposal::{Proposal, extension_glob, folder_glob, stem_globs};
use crate::extensions::{self, Media, has_extension, is_among};
use crate::options::ReadOptions;

/// With more sample folders than this beside them, two folders are classes whatever their names.
const MAX_OTHER_FOLDERS: usize = 2;
/// Each pair of folders that is tried takes a few passes over the files.
const MAX_TRIES: usize = 8;
/// Fewer pairs than this are a coincidence, unless they make up most of the files.
const MIN_PAIRS: usize = 3;

/// The files of a folder that is about to be opened with one sample per media file.
struct Layout<'a> {
    location: &'a str,
    media: Media,
    /// The paths of all files.
    names: &'a [&'a str],
}

/// Fails if the media among `objects` are inputs and their masks or labels.
pub fn refuse_pairs(
    location: &str,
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
    let layout = Layout { location, media, names: &names };
    layout.refuse_paired_folders()?;
    layout.refuse_paired_files()
}

/// One of several subfolders of the same parent.
struct Sibling<'a> {
    name: &'a str,
    words: Vec<String>,
    target: Option<usize>,
    has_samples: bool,
}

impl Layout<'_> {
    fn is_sample(&self, name: &str) -> bool {
        let media = if self.media == Media::Frames { Media::Image } else { self.media };
        extensions::media_of(extensions::of(name)) == Some(media)
    }

    /// The field names for an input and its target. `target` is an index into [`TARGETS`].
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
            name => [input, name],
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
                siblings.iter().filter(|it| it.has_samples && it.target.is_none()).collect();
            inputs.sort_by_key(|it| !it.is_input());
            let others = inputs.iter().filter(|it| !it.is_input()).count();
            if others > MAX_OTHER_FOLDERS {
                continue;
            }
            let mut targets: Vec<_> =
                siblings.iter().filter(|it| is_target_folder(it.name)).collect();
            targets.sort_by_key(|it| (!it.has_samples, it.target));
            let mut unpaired = None;
            for (input, target) in targets.iter().flat_map(|&b| inputs.iter().map(move |&a| (a, b)))
            {
                if tried.len() == MAX_TRIES {
                    break;
                }
                if input.name == target.name || !tried.insert((depth, input.name, target.name)) {
                    continue;
                }
                match self.diagnose_pair(depth, input, target, others) {
                    Some((true, error)) => return Err(error),
                    Some((false, error)) => unpaired = unpaired.or(Some(error)),
                    None => {}
                }
            }
            unpaired.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// If two folders at `depth` are not classes: whether their files pair up, and the error.
    ///
    /// `others` counts the sample folders there whose names suggest neither input nor target.
    fn diagnose_pair(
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
        let endings = files.each_ref().map(|side| extension_glob(side));
        let stems = files.each_ref().map(|side| stem_globs(side));
        // Where possible, both globs use the same pattern above and below the two folders.
        let cut = |name: &str| name.match_indices('/').nth(depth).map_or(0, |(slash, _)| slash);
        let above = folder_glob(names.iter().map(|name| split_folder(&name[..cut(name)]).0));
        let is_nested =
            |side: &Vec<&str>| side.iter().any(|name| name[cut(name) + 1..].contains('/'));
        let nested = files.each_ref().map(|side| if is_nested(side) { "**/" } else { "" });
        let folders = [input.name, target.name].map(glob::Pattern::escape);
        let proposals = (0..4).map(|variant| {
            let glob = |side: usize| {
                let folder = &folders[side];
                let stem = &stems[side][variant];
                format!("{above}{folder}/{}{stem}{}", nested[side], endings[side])
            };
            (variant, Proposal::new(fields, [glob(0), glob(1)], &names))
        });
        let (variant, best) = proposals.rev().max_by_key(|(_, proposal)| proposal.complete)?;
        let pair_up = 2 * best.complete > files[0].len().min(files[1].len());

        let are_opposites = OPPOSITES.iter().any(|&(a, b)| input.has(a) && target.has(b));
        let has_annotations = ["mask", "label", "annotation"].contains(&fields[1]);
        // A folder named `mask` may be a class. `masks`, with files named after the inputs, is not.
        let is_plural = |word: &String| word.ends_with('s') || word == "gt";
        let is_plural = target.words.iter().any(|it| self::target(it).is_some() && is_plural(it));
        let other_words = target.words.iter().filter(|word| self::target(word).is_none());
        let is_named_after = other_words.eq(&input.words) && !input.words.is_empty();
        // `plain_images` and `mask_images` are two kinds of images.
        let is_kind = target.is_input()
            && input.words.iter().any(|word| !is_among(word, &INPUTS) && !target.has(word));
        let differs = endings[0] != endings[1] || stems[0][1] != stems[1][1] && variant % 2 == 1;
        // No class has one of these names.
        let is_truth = matches!(&*target.words.concat(), "gt" | "groundtruth" | "label" | "labels");
        let are_not_classes = match target.target {
            Some(_) if is_truth && pair_up && others <= 1 => true,
            None => are_opposites && pair_up && best.incomplete == 0,
            Some(_) if input.is_input() && !is_kind => pair_up || has_annotations && others == 0,
            Some(_) => pair_up && is_plural && (is_named_after || differs && others == 1),
        };
        are_not_classes.then(|| {
            let classes = match depth {
                0 if target.has_samples => format!("{:?}", [input.name, target.name]),
                _ => "[...]".into(),
            };
            let error = Error::Source(format!(
                "{}: the folders {} and {} look like inputs and what belongs to them, and not like \
                 classes. {}. To read one folder, open that. If the folders are classes, pass \
                 classes={classes}",
                self.location,
                input.name,
                target.name,
                best.advice()
            ));
            (pair_up, error)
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
            inputs.insert((folder, AffixedStem::as_input(name).base), (name, true));
            inputs.insert((folder, stem(name)), (name, false));
        }
        // Matching inputs and targets, grouped by the globs of their stems.
        let mut kinds = BTreeMap::<[String; 2], [Vec<&str>; 2]>::new();
        let mut targets_seen = 0;
        for name in samples() {
            let Some(affixes) = AffixedStem::as_target(name) else { continue };
            targets_seen += 1;
            if let Some(&(input, has_affix)) = inputs.get(&(split_folder(name).0, affixes.base)) {
                let glob = if has_affix { AffixedStem::as_input(input).glob() } else { "*".into() };
                let [inputs, targets] = kinds.entry([glob, affixes.glob()]).or_default();
                inputs.push(input);
                targets.push(name);
            }
        }
        let pairs: usize = kinds.values().map(|[_, targets]| targets.len()).sum();
        let commonest = kinds.iter().max_by_key(|(_, [_, targets])| targets.len());
        let Some((stems, files)) = commonest else { return Ok(()) };
        if 2 * pairs < targets_seen || pairs < MIN_PAIRS && 3 * pairs < samples().count() {
            return Ok(());
        }
        let folders = folder_glob(files[1].iter().map(|name| split_folder(name).0));
        let globs =
            [0, 1].map(|side| format!("{folders}{}{}", stems[side], extension_glob(&files[side])));
        let word = stems[1].trim_matches(|ch: char| !ch.is_ascii_alphabetic());
        let fields = self.fields(target(word), files[1][0]);
        let all: Vec<&str> = samples().collect();
        let everything = match folders.is_empty() {
            true => format!("patterns={{{:?}: \"*{}\"}}", fields[0], extension_glob(&all)),
            false => "classes=[...]".into(),
        };
        Err(Error::Source(format!(
            "{}: {} looks like the {} of {}, and not like another sample. {}. If each file is a \
             sample, pass {everything}",
            self.location,
            files[1][0],
            fields[1],
            files[0][0],
            Proposal::new(fields, globs, self.names).advice()
        )))
    }
}

impl Sibling<'_> {
    fn has(&self, word: &str) -> bool {
        self.words.iter().any(|it| it == word)
    }

    fn is_input(&self) -> bool {
        self.words.iter().any(|word| is_among(word, &INPUTS))
    }
}
