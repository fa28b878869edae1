//! How to open a dataset.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{DType, Error, Progress, Result};
use feedline_format_core::options::{Align, CsvOptions, ReadOptions, check_columns, encoding};
use feedline_formats::{Format, csv};
use feedline_store::{Mirror, StorageOptions, Stores, Watch};

/// How to open a dataset. The defaults detect everything.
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
    /// Folders and URL prefixes that paths in the data may point to, beside the dataset's folder.
    pub allow: Vec<PathBuf>,
    /// Other places with the same files, which are read where the source fails.
    pub mirrors: Vec<Mirror>,
    /// The revision of a packed dataset. By default the latest.
    pub revision: Option<u64>,
    /// Keeps only the samples for which it holds, such as `year >= 2020 and kind == 'a'`.
    pub condition: Option<String>,
    /// Whether files that arrive join at the next epoch.
    pub watch: Watch,
    /// Whether a loader gives the samples as they arrive, in one endless pass.
    pub follow: bool,
    /// Whether a damaged shard, or a sample that lacks one of its files, is left out. Otherwise it
    /// is an error.
    pub skip_incomplete: bool,
    /// Whether a damaged shard is left out, in a format that has any.
    #[doc(hidden)]
    pub tolerates_damage: bool,
    /// How many times its size compressed data may unpack to, beyond 256 MiB. By default 500.
    pub max_expansion: Option<u64>,
    /// Folders of images, audio or video: the subfolders to read, in the order that numbers them.
    pub classes: Option<Vec<String>>,
    /// The same, and folders of frames: the extensions of samples; `""` stands for none.
    pub extensions: Option<Vec<String>>,
    /// IDX: the labels file, if its name does not follow from the images file's.
    pub labels: Option<PathBuf>,
    /// For each field, the pattern of its files' paths from the folder; files whose `*` stand for
    /// the same text make one sample.
    pub patterns: Option<Vec<(String, String)>>,
    /// COCO: the folder or URL of the images, if it is not a usual one.
    pub images: Option<PathBuf>,
    /// COCO: whether samples have `masks`.
    pub masks: bool,
    /// COCO: brings a row's annotations into the frame of its upright image.
    #[doc(hidden)]
    pub align: Option<Align>,
    /// Token files: the tokens in a sample. Without it, a sample is one of Megatron's documents.
    pub window: Option<u64>,
    /// Token files: the type of the ids, if no index says it.
    pub dtype: Option<DType>,
    /// Token files: whether a label is the next token. False is for a model that shifts them.
    /// Windows with labels require it.
    pub shift_labels: Option<bool>,
    /// WebDataset: whether a key ends at the last dot of a name, and not at the first.
    pub split_at_last_dot: bool,
    /// Text, JSON and CSV: the encoding, if it is not UTF-8 and has no byte-order mark.
    pub encoding: Option<String>,
    /// CSV: what settles an ambiguous file.
    pub csv: CsvOptions,
    /// Lets another thread watch or stop the work.
    pub progress: Progress,
}

impl OpenOptions {
    pub(crate) fn stores(&self) -> Arc<Stores> {
        Stores::allowing(self.storage.clone(), self.allow.clone())
    }

    pub(crate) fn for_reading(&self) -> ReadOptions {
        ReadOptions {
            columns: self.columns.clone(),
            condition: self.condition.clone(),
            skip_incomplete: self.skip_incomplete,
            tolerates_damage: self.tolerates_damage,
            max_expansion: self.max_expansion,
            classes: self.classes.clone(),
            extensions: self.extensions.clone(),
            labels: self.labels.clone(),
            patterns: self.patterns.clone(),
            masks: self.masks,
            align: self.align,
            window: self.window,
            dtype: self.dtype,
            shift_labels: self.shift_labels,
            split_at_last_dot: self.split_at_last_dot,
            encoding: self.encoding.clone(),
            csv: self.csv.clone(),
            progress: self.progress.clone(),
        }
    }

    pub(crate) fn grows(&self) -> bool {
        self.follow || self.watch != Watch::No
    }

    pub(crate) fn chooses_split(&self) -> bool {
        self.split.is_some() || self.config.is_some()
    }

    /// The split and the config in words, which are empty if neither is given.
    pub(crate) fn split_choice(&self) -> String {
        match self.chooses_split() {
            true => format!(" {:?}", (&self.config, &self.split)),
            false => String::new(),
        }
    }

    /// The options for the `folder` that holds the chosen split.
    pub(crate) fn within(&self, folder: &Path) -> Self {
        let mut options = Self { split: None, config: None, ..self.clone() };
        options.mirrors.iter_mut().for_each(|mirror| mirror.place.push(folder));
        options
    }

    /// The options that a record's values depend on, beside its fields' names and types.
    pub(crate) fn parsing(&self) -> String {
        let CsvOptions { delimiter, quote, header, skip_rows, decimal, types, .. } = &self.csv;
        let csv = (delimiter, quote, header, skip_rows, decimal, types);
        let tokens = (self.window, self.dtype, self.for_reading().shifts_labels());
        format!("{:?}", (self.split_at_last_dot, &self.encoding, csv, tokens))
    }

    /// The format that was given, or that alone has some option which was.
    pub(crate) fn implied_format(&self) -> Option<Format> {
        let coco = (self.images.is_some() || self.masks).then_some(Format::Coco);
        self.format
            .or(coco)
            .or((self.window.is_some() || self.dtype.is_some()).then_some(Format::Tokens))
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
        if self.grows() && !format.spec().can_grow {
            return Err(Error::Argument(format!(
                "the {} format cannot be watched or followed",
                format.name()
            )));
        }
        let CsvOptions { delimiter, quote, header, skip_rows, decimal, types, .. } = &self.csv;
        let given = [
            (
                "classes",
                self.classes.is_some() && format.spec().media().is_none(),
                Format::ImageFolder,
            ),
            (
                "extensions",
                self.extensions.is_some() && format.spec().media().is_none(),
                Format::ImageFolder,
            ),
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
        match given.into_iter().find(|&(_, given, owner)| given && owner != format) {
            Some((option, _, owner)) => Err(Error::Argument(format!(
                "{option}= is an option of the {} format, but this is {}; leave it out",
                owner.name(),
                if self.patterns.is_some() && format != Format::Volumes {
                    "opened with patterns="
                } else {
                    format.name()
                }
            ))),
            None => Ok(()),
        }
    }
}
