//! What the formats share while they open shards.

use std::sync::Arc;

use feedline_core::{Error, Fault, Result, Schema};

use super::packing::Expansion;
use super::{Format, arrow, coco, frame_folder, media_files, npy_rows, records, tokens};
use crate::OpenOptions;
use crate::layout::{hive, metadata};
use crate::sharded::Shard;
use crate::store::{Address, Metadata, Object, Origin, Replicas};

/// Notes and problems beyond so many are only counted.
const MOST_TOLD: usize = 10;

pub type Opened = (Schema, Vec<Box<dyn Shard>>);

/// What the paths of a table's files have settled of the `where` condition.
#[derive(Clone, Default)]
pub struct Pruning {
    /// The partition keys. Comparisons of these hold for all rows of the files that were opened.
    pub keys: Vec<String>,
    /// Whether they hold for no file, so that one was opened only for its schema.
    pub matches_nothing: bool,
}

#[derive(Clone)]
pub struct Opening<'a> {
    pub options: &'a OpenOptions,
    /// The folder that the objects' names start from.
    pub root: Address,
    /// For each path that was opened, the folder that it is or lies in.
    pub folders: Vec<Address>,
    pub origin: Origin,
    /// That folder and its mirrors, if it has any.
    pub replicas: Option<Arc<Replicas>>,
    /// The folder of a COCO file's images, if it was given.
    pub images: Option<Address>,
    /// The classes of all splits, if one has been chosen.
    pub classes: Option<Vec<String>>,
    pub metadata: Option<Metadata>,
    pub pruning: Pruning,
    /// Whether a damaged shard is left out, and not an error.
    pub is_lenient: bool,
    /// The name of each that was, and what is wrong with it.
    pub damaged: Vec<(String, String)>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

impl<'a> Opening<'a> {
    pub fn new(options: &'a OpenOptions, root: Address, origin: Origin) -> Self {
        let (damaged, notes, problems) = Default::default();
        Self {
            options,
            root,
            origin,
            folders: Vec::new(),
            replicas: None,
            images: None,
            classes: None,
            metadata: None,
            pruning: Pruning::default(),
            is_lenient: options.skip_incomplete || options.tolerates_damage,
            damaged,
            notes,
            problems,
        }
    }

    /// Indexes `objects`, which are files of `format`.
    pub fn open(&mut self, format: Format, objects: Vec<Object>) -> Result<Opened> {
        let objects: Vec<Arc<Object>> = objects.into_iter().map(Arc::new).collect();
        let is_media = matches!(
            format,
            Format::ImageFolder
                | Format::AudioFolder
                | Format::VideoFolder
                | Format::FrameFolder
                | Format::Coco
        );
        if !is_media {
            self.origin.set_tables(objects.iter().map(|object| &object.address));
        }
        let (mut schema, shards) = match (self.metadata.clone(), self.classes.clone()) {
            (Some(described), _) => metadata::open(format, &objects, &described, self),
            (_, Some(classes)) if self.options.classes.is_none() => {
                let options = OpenOptions { classes: Some(classes), ..self.options.clone() };
                self.with_options(&options, |inner| inner.open_files(format, &objects))
            }
            _ if is_media || format == Format::Tokens => self.open_files(format, &objects),
            _ => hive::open(format, &objects, self),
        }?;
        schema.home = self.origin.home();
        [&mut self.notes, &mut self.problems].into_iter().for_each(shorten);
        Ok((schema, shards))
    }

    /// Does `work` under other options, and keeps what it reports.
    pub fn with_options<T>(
        &mut self,
        options: &OpenOptions,
        work: impl FnOnce(&mut Opening<'_>) -> T,
    ) -> T {
        let mut inner = Opening { options, ..self.clone() };
        let result = work(&mut inner);
        self.damaged = inner.damaged;
        self.notes = inner.notes;
        self.problems = inner.problems;
        result
    }

    /// Indexes `objects` with only the fields that they hold themselves.
    pub fn open_files(&mut self, format: Format, objects: &[Arc<Object>]) -> Result<Opened> {
        match format {
            Format::WebDataset => records::open::<records::Tar>(objects, self),
            Format::TfRecord => records::open::<records::TfRecord>(objects, self),
            Format::Jsonl => records::open::<records::Jsonl>(objects, self),
            Format::Csv => records::open::<records::Csv>(objects, self),
            Format::Text => records::open::<records::Text>(objects, self),
            Format::Parquet => arrow::parquet::open(objects, self),
            Format::Arrow => arrow::ipc::open(objects, self),
            Format::Npy => npy_rows::open(objects, self),
            Format::ImageFolder | Format::AudioFolder | Format::VideoFolder => {
                media_files::open(format, objects, self)
            }
            Format::FrameFolder => frame_folder::open(objects, self),
            Format::Coco => coco::open(objects, self),
            Format::Tokens => tokens::open(objects, self),
            Format::Idx | Format::Volumes => unreachable!("{format:?} has no shards"),
        }
    }

    pub fn expansion(&self) -> Expansion {
        self.options.expansion()
    }

    pub fn columns(&self) -> Option<&'a [String]> {
        self.options.columns.as_deref()
    }

    /// The objects whose index could be made, each with it. There is at least one.
    pub fn sound<T>(
        &mut self,
        objects: &[Arc<Object>],
        indexes: Vec<Result<T, Fault>>,
    ) -> Result<Vec<(Arc<Object>, T)>> {
        self.options.progress.check()?;
        let mut sound = Vec::new();
        for (object, index) in objects.iter().zip(indexes) {
            let told = |fault: &Fault| format!("{}: {}", object.place(), fault.reason());
            match index {
                Ok(index) => sound.push((object.clone(), index)),
                Err(fault) if self.is_lenient && fault.is_bad_data() => {
                    self.damaged.push((object.name.clone(), told(&fault)))
                }
                Err(fault) if fault.is_bad_data() => return Err(Error::BadData(told(&fault))),
                Err(fault) => return Err(Error::Source(told(&fault))),
            }
        }
        match self.damaged.first() {
            Some((_, why)) if sound.is_empty() => Err(Error::BadData(why.clone())),
            _ => Ok(sound),
        }
    }
}

fn shorten(lines: &mut Vec<String>) {
    if let Some(more @ 2..) = lines.len().checked_sub(MOST_TOLD) {
        lines.truncate(MOST_TOLD);
        lines.push(format!("and {more} more like these"));
    }
}
