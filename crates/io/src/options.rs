//! The options of `open`, and the checks that they fit each other and the format.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{DType, Error, Progress, Result};
use feedline_format_core::options::{Align, CsvOptions, ReadOptions, check_columns, encoding};
use feedline_formats::{Format, csv};
use feedline_store::{Mirror, StorageOptions, Stores, Watch};

/// How to open a dataset. The defaults detect everything.
///
/// ```
/// let mut options = feedline_io::OpenOptions::default();
/// options.split = Some("train".into());
/// options.condition = Some("year >= 2020".into());
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The format, if it should not be detected.
    pub format: Option<Format>,
    /// The fields to read, in this order.
    pub columns: Option<Vec<String>>,
    /// The split to read, of a folder that has several, such as `train`.
    pub split: Option<String>,
    /// The config to read, of those that the folder's README.md declares.
    pub config: Option<String>,
    /// Credentials and settings for remote stores.
    pub storage: StorageOptions,
    /// Folders and URL prefixes that paths in the data may point to, besides the dataset's folder.
    pub allow: Vec<PathBuf>,
    /// Other locations with the same files, which are read when the source fails.
    pub mirrors: Vec<Mirror>,
    /// The revision of a packed dataset. By default the latest.
    pub revision: Option<u64>,
    /// Keeps only the samples that satisfy it, such as `year >= 2020 and kind == 'a'`.
    pub condition: Option<String>,
    /// Whether new files are added at the next epoch.
    pub watch: Watch,
    /// Whether a loader yields samples as they arrive, in one endless pass.
    pub follow: bool,
    /// Whether a corrupt shard, or a sample that lacks a file, is skipped rather than an error.
    pub skip_incomplete: bool,
    /// Whether a corrupt shard is skipped, in a format that has shards.
    #[doc(hidden)]
    pub tolerates_damage: bool,
    /// The maximum expansion ratio of compressed data, beyond 256 MiB. By default 500.
    pub max_expansion: Option<u64>,
    /// Folders of images, audio or video: the subfolders to read, in label order.
    pub classes: Option<Vec<String>>,
    /// Folders of media or frames: the extensions of samples. `""` matches files without one.
    pub extensions: Option<Vec<String>>,
    /// IDX: the labels file, if its name does not follow from the images file's.
    pub labels: Option<PathBuf>,
    /// For each field, a glob of its files relative to the folder. Files whose `*` match the same
    /// text form one sample.
    pub patterns: Option<Vec<(String, String)>>,
    /// COCO: the folder or URL of the images, if it is not in a standard location.
    pub images: Option<PathBuf>,
    /// COCO: whether samples have `masks`.
    pub masks: bool,
    /// COCO: transforms a row's annotations to match its image after EXIF rotation.
    #[doc(hidden)]
    pub align: Option<Align>,
    /// Token files: the tokens in a sample. Without it, a sample is one of Megatron's documents.
    pub window: Option<u64>,
    /// Token files: the type of the ids, if no index specifies it.
    pub dtype: Option<DType>,
    /// Token files: whether a label is the next token. False is for a model that shifts them.
    /// Windows with labels require it.
    pub shift_labels: Option<bool>,
    /// WebDataset: whether a key ends at the last dot of a name, and not at the first.
    pub split_at_last_dot: bool,
    /// Text, JSON and CSV: the encoding, if it is not UTF-8 and has no byte-order mark.
    pub encoding: Option<String>,
    /// CSV: the dialect, where it cannot be detected.
    pub csv: CsvOptions,
    /// Lets another thread monitor or cancel the work.
    pub progress: Progress,
}

impl OpenOptions {
    pub(crate) fn stores(&self) -> Arc<Stores> {
        Stores::allowing(self.storage.clone(), self.allow.clone())
    }

    pub(crate) fn for_reading(&self) -> ReadOptions {
        macro_rules! cloned {
            ($($field:ident),+) => { ReadOptions { $($field: Clone::clone(&self.$field)),+ } };
        }
        cloned! {
            columns, condition, skip_incomplete, tolerates_damage, max_expansion, classes,
            extensions, labels, patterns, masks, align, window, dtype, shift_labels,
            split_at_last_dot, encoding, csv, progress
        }
    }

    pub(crate) fn grows(&self) -> bool {
        self.follow || self.watch != Watch::No
    }

    pub(crate) fn chooses_split(&self) -> bool {
        self.split.is_some() || self.config.is_some()
    }

    /// The split and the config as text for hashing. Empty if neither is given.
    pub(crate) fn split_choice(&self) -> String {
        match self.chooses_split() {
            true => format!(" {:?}", (&self.config, &self.split)),
            false => String::new(),
        }
    }

    /// The options for the `folder` that contains the chosen split.
    pub(crate) fn within(&self, folder: &Path) -> Self {
        let mut options = Self { split: None, config: None, ..self.clone() };
        options.mirrors.iter_mut().for_each(|mirror| mirror.place.push(folder));
        options
    }

    /// The options that a record's values depend on, besides its fields' names and types.
    pub(crate) fn parsing(&self) -> String {
        let CsvOptions { delimiter, quote, header, skip_rows, decimal, types, .. } = &self.csv;
        let csv = (delimiter, quote, header, skip_rows, decimal, types);
        let tokens = (self.window, self.dtype, self.for_reading().shifts_labels());
        format!("{:?}", (self.split_at_last_dot, &self.encoding, csv, tokens))
    }

    /// The format that was given, or that a format-specific option implies.
    pub(crate) fn implied_format(&self) -> Option<Format> {
        let coco = (self.images.is_some() || self.masks).then_some(Format::Coco);
        let tokens = (self.window.is_some() || self.dtype.is_some()).then_some(Format::Tokens);
        self.format.or(coco).or(tokens)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.grows() && (self.condition.is_some() || !self.mirrors.is_empty()) {
            return Err(Error::Argument(
                "a source that is watched or followed takes neither where nor mirrors; use filter"
                    .into(),
            ));
        }
        self.for_reading().condition()?;
        self.encoding.as_deref().map(encoding).transpose()?;
        check_columns(self.columns.as_deref()).and(csv::check_options(&self.csv))
    }

    pub(crate) fn check_for(&self, format: Format) -> Result<()> {
        let name = format.name();
        if self.grows() && !format.spec().can_grow {
            return Err(Error::Argument(format!(
                "the {name} format cannot be watched or followed"
            )));
        }
        let is_media = format.spec().media().is_some();
        let CsvOptions { delimiter, quote, header, skip_rows, decimal, types, .. } = &self.csv;
        let given = [
            ("classes", self.classes.is_some() && !is_media, Format::ImageFolder),
            ("extensions", self.extensions.is_some() && !is_media, Format::ImageFolder),
            ("images", self.images.is_some(), Format::Coco),
            ("masks", self.masks, Format::Coco),
            ("window", self.window.is_some(), Format::Tokens),
            ("dtype", self.dtype.is_some(), Format::Tokens),
            ("shift_labels", self.shift_labels.is_some(), Format::Tokens),
            ("labels", self.labels.is_some(), Format::Idx),
            ("split_at_last_dot", self.split_at_last_dot, Format::WebDataset),
            ("encoding", self.encoding.is_some() && !format.is_text(), Format::Text),
            ("delimiter", delimiter.is_some(), Format::Csv),
            ("quote", quote.is_some(), Format::Csv),
            ("header", header.is_some(), Format::Csv),
            ("skip_rows", skip_rows.is_some(), Format::Csv),
            ("decimal", decimal.is_some(), Format::Csv),
            ("types", types.is_some(), Format::Csv),
        ];
        let misplaced = given.into_iter().find(|&(_, given, owner)| given && owner != format);
        let Some((option, _, owner)) = misplaced else { return Ok(()) };
        let is_paired = self.patterns.is_some() && format != Format::Volumes;
        let actual = if is_paired { "opened with patterns=" } else { name };
        let problem = format!("{option}= is an option of the {} format", owner.name());
        Err(Error::Argument(format!("{problem}, but this is {actual}; leave it out")))
    }
}
