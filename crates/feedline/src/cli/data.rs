//! The arguments that name a dataset, and opening it with a spinner.

use std::path::PathBuf;

use super::progress::with_spinner;
use crate::{
    CsvHeader, CsvOptions, DType, Dataset, Error, Format, OpenOptions, Result, Selection, Step,
    StorageOptions, recipes,
};

#[derive(Clone, clap::Args)]
pub struct Storage {
    /// A setting of a remote store, such as region=eu-west-1; once for each
    #[arg(long, value_name = "NAME=VALUE")]
    storage_option: Vec<String>,
}

impl Storage {
    pub fn options(&self) -> Result<StorageOptions> {
        // Clap's own error would repeat the value, which may be a secret.
        let pairs: Result<_, _> = self.storage_option.iter().map(|text| pair(text)).collect();
        pairs.map_err(|problem| Error::Argument(format!("--storage-option: {problem}")))
    }
}

#[derive(Clone, clap::Args)]
#[group(id = "source")]
pub struct Arguments {
    /// Files, folders, globs or URLs
    #[arg(required = true)]
    data: Vec<PathBuf>,
    /// image_folder, audio_folder, video_folder, frame_folder, coco, volumes, idx, tokens,
    /// webdataset, tfrecord, parquet, arrow, npy, jsonl, csv or text, if it should not be detected
    #[arg(long)]
    format: Option<Format>,
    /// The fields to read, separated by commas
    #[arg(long, value_delimiter = ',')]
    columns: Option<Vec<String>>,
    /// The split to read, of a folder that has several, such as train
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The config to read, of those that the folder's README.md declares
    #[arg(long, value_name = "NAME")]
    config: Option<String>,
    /// Only the samples that match this, such as "year >= 2020 and kind == 'a'"
    #[arg(long = "where", value_name = "CONDITION")]
    condition: Option<String>,
    /// The revision of a packed dataset. By default the latest
    #[arg(long)]
    revision: Option<u64>,
    /// Another place with the same files, which is read where this fails; once for each
    #[arg(long, value_name = "PLACE")]
    mirror: Vec<PathBuf>,
    /// A folder or URL prefix outside the dataset that paths in the data may point to; once for each
    #[arg(long, value_name = "PREFIX")]
    allow: Vec<PathBuf>,
    /// Only the samples that a selection from `feedline dedup` keeps; once for each, in the order
    /// in which they were made
    #[arg(long, value_name = "FILE")]
    pub select: Vec<PathBuf>,
    #[command(flatten)]
    pub storage: Storage,
    /// Leave out damaged shards, and samples that lack one of their files
    #[arg(long)]
    skip_incomplete: bool,
    /// How many times its size compressed data may unpack to
    #[arg(long)]
    max_expansion: Option<u64>,
    /// Image folders: the extensions of samples, separated by commas
    #[arg(long, value_delimiter = ',')]
    extensions: Option<Vec<String>>,
    /// IDX: the labels file, if its name does not follow from the images file's
    #[arg(long)]
    labels: Option<PathBuf>,
    /// A field and the pattern of its files' paths from the folder, such as mask='masks/*.png'; once
    /// for each field. Files whose * stand for the same text make one sample
    #[arg(long, value_name = "FIELD=PATTERN", value_parser = pair)]
    pattern: Option<Vec<(String, String)>>,
    /// COCO: the folder or URL of the images, if it is not a usual one
    #[arg(long)]
    images: Option<PathBuf>,
    /// COCO: read the masks too
    #[arg(long)]
    masks: bool,
    /// Token files: the tokens in a sample
    #[arg(long)]
    window: Option<u64>,
    /// Token files: the type of the ids, such as uint16, if no index says it
    #[arg(long)]
    dtype: Option<DType>,
    /// Token files: true if a label is the next token; false for a model that shifts the labels
    /// itself, as those of transformers do
    #[arg(long, value_name = "BOOL")]
    shift_labels: Option<bool>,
    /// WebDataset: a key ends at the last dot of a name, and not at the first
    #[arg(long)]
    split_at_last_dot: bool,
    /// Text, JSON and CSV: the encoding, if it is not UTF-8 and has no byte-order mark
    #[arg(long)]
    encoding: Option<String>,
    /// CSV: the character between cells
    #[arg(long)]
    delimiter: Option<String>,
    /// CSV: the character around cells; '' stands for none
    #[arg(long)]
    quote: Option<String>,
    /// CSV: true, false, or the columns' names separated by commas
    #[arg(long)]
    header: Option<String>,
    /// CSV: the lines above the header
    #[arg(long)]
    skip_rows: Option<u64>,
    /// CSV: the decimal mark, . or ,
    #[arg(long)]
    decimal: Option<String>,
    /// CSV: columns and their types (text, int64, float64 or bool), separated by commas
    #[arg(long, value_name = "COLUMN=TYPE", value_delimiter = ',', value_parser = pair)]
    types: Option<Vec<(String, String)>>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write a name, an = and a value")?;
    Ok((name.into(), value.into()))
}

impl Arguments {
    /// With `tolerates_damage`, a damaged shard is one of the source's problems.
    pub fn open(self, tolerates_damage: bool) -> Result<Dataset> {
        let mut options = options!(OpenOptions, self =>
            format, columns, max_expansion, condition, revision, split, config, allow, extensions,
            skip_incomplete, labels, split_at_last_dot, encoding, images, masks, window, dtype,
            shift_labels,
        );
        options.storage = self.storage.options()?;
        options.mirrors = self.mirror.into_iter().map(Into::into).collect();
        options.tolerates_damage = tolerates_damage;
        options.patterns = self.pattern;
        options.csv = options!(CsvOptions, self => quote, skip_rows, decimal, types);
        options.csv.delimiter = self.delimiter.map(|text| text.replace("\\t", "\t"));
        let names = |text: &str| CsvHeader::Names(text.split(',').map(Into::into).collect());
        options.csv.header = self.header.map(|text| {
            text.to_ascii_lowercase().parse().map_or_else(|_| names(&text), CsvHeader::Present)
        });
        let progress = options.progress.clone();
        let text = move || format!("opening: {} files", progress.files());
        let opened = with_spinner(text, || crate::open_all(&self.data, &options))?;
        let select = |data, path| Selection::read(path, &options.storage)?.apply(&data);
        self.select.iter().try_fold(opened, select)
    }

    /// The same, for a command that does not report the notes itself.
    pub fn open_and_warn(self) -> Result<Dataset> {
        self.open(false).inspect(|dataset| {
            dataset.metadata().notes().for_each(|note| eprintln!("warning: {note}"))
        })
    }

    /// Other data that is read in the same way, whole.
    pub fn for_other(&self, data: Vec<PathBuf>) -> Self {
        Self {
            data,
            split: None,
            config: None,
            condition: None,
            revision: None,
            mirror: Vec::new(),
            select: Vec::new(),
            ..self.clone()
        }
    }
}

/// An op, such as `DecodeImage` or `Resize:{"size": 256}`.
fn op(text: &str) -> Result<Step> {
    let (name, params) = text.split_once(':').unwrap_or((text, "{}"));
    let params = serde_json::from_str(params).map_err(|error| {
        Error::Argument(format!("the parameters must be a JSON object: {error}"))
    })?;
    feedline_ops::registry::make(name, params)
}

/// Parses an op. Clap's own error would repeat its parameters, which may hold a password.
#[derive(Clone)]
pub struct OpParser;

impl clap::builder::TypedValueParser for OpParser {
    type Value = Step;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Step, clap::Error> {
        op(&text.to_string_lossy()).map_err(|error| {
            let message = format!("invalid value for '--op': {error}");
            command.clone().error(clap::error::ErrorKind::ValueValidation, message)
        })
    }
}

#[derive(clap::Args)]
pub struct Transforms {
    /// The ops of a recipe, such as imagenet_train or imagenet_eval:256
    #[arg(long, value_name = "NAME[:SIZE]", value_parser = recipe)]
    recipe: Option<Recipe>,
    /// An op after those, such as DecodeImage or 'Resize:{"size": 256}'; once for each
    #[arg(long, value_name = "NAME[:JSON]", value_parser = OpParser)]
    pub op: Vec<Step>,
}

impl Transforms {
    pub fn of_recipe(&self) -> impl Iterator<Item = Step> {
        self.recipe.iter().flat_map(|recipe| recipe.0.clone())
    }
}

#[derive(Clone)]
struct Recipe(Vec<Step>);

/// A recipe, such as `imagenet_train` or `imagenet_eval:256`.
fn recipe(text: &str) -> Result<Recipe> {
    let (name, size) = text.split_once(':').map_or((text, None), |(name, size)| (name, Some(size)));
    let size = size.map(|size| {
        size.parse().map_err(|_| Error::Argument(format!("{size:?} is not a size in pixels")))
    });
    recipes::named(name, size.transpose()?, None).map(Recipe)
}
