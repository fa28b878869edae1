//! The tasks of `pack`, `reshard` and `verify`, as other machines are told of them.

use feedline_core::Result;
use feedline_io::packed::{FileEntry, Manifest, ShardEntry};
use serde::{Deserialize, Serialize};

use super::draft::{Desk, from_text};
use super::home::Whereabouts;
use super::parity::Group;
use super::spill::SpillOrder;
use super::survey::{Entry, Input, Survey};
use super::verify;
use crate::errand::{Errand, Site};
use crate::job::Job;

/// A revision in the making.
#[derive(Serialize, Deserialize)]
pub struct Revision {
    pub home: Whereabouts,
    /// The job's folder, from the dataset's.
    pub scratch: String,
    pub manifest: String,
}

/// How to make an [`Input`] again.
#[derive(Serialize, Deserialize)]
pub struct InputRecipe {
    shards: Option<Vec<usize>>,
    key_field: Option<String>,
    key_prefix: String,
    skips_bad: bool,
}

impl InputRecipe {
    pub fn of(input: &Input) -> Self {
        let shards = input.shards.clone();
        let key_field = input.key_field.clone();
        Self { shards, key_field, key_prefix: input.key_prefix.clone(), skips_bad: input.skips_bad }
    }

    fn input(self, site: &Site, home: &Whereabouts, manifest: &Manifest) -> Result<Input> {
        let Self { shards, key_field, key_prefix, skips_bad } = self;
        let dataset = match &shards {
            Some(numbers) => home.open()?.dataset(manifest, numbers)?,
            None => site.dataset(0)?.clone(),
        };
        Ok(Input { dataset, shards, key_field, key_prefix, reveal: site.reveal.clone(), skips_bad })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Surveying {
    pub revision: Revision,
    pub input: InputRecipe,
    pub order: Option<SpillOrder>,
}

impl Errand for Surveying {
    const NAME: &'static str = "survey";
    type Task = Vec<u64>;
    type Output = Survey;

    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(Vec<u64>, &Job) -> Result<Survey> + Send + Sync + 'static> {
        let Revision { home, scratch, manifest } = self.revision;
        let manifest = from_text(&manifest);
        let scratch = home.open()?.folder.0.join(scratch);
        let input = self.input.input(site, &home, &manifest)?;
        let order = self.order;
        Ok(move |indices: Vec<u64>, job: &Job| {
            let _held = input.dataset.pin_each(indices.iter().copied());
            input.survey_part(
                job,
                &manifest,
                order.as_ref().map(|order| (&scratch, order)),
                &indices,
            )
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Writing {
    pub revision: Revision,
    /// Without it, the samples are in the spills.
    pub input: Option<InputRecipe>,
}

/// A shard's name, its partition and its samples.
type Shard = (String, Option<u64>, Vec<Entry>);

impl Errand for Writing {
    const NAME: &'static str = "write";
    type Task = Shard;
    type Output = String;

    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(Shard, &Job) -> Result<String> + Send + Sync + 'static> {
        let Revision { home, scratch, manifest } = self.revision;
        let manifest = from_text(&manifest);
        let folder = home.open()?.folder;
        let input = self.input.map(|input| input.input(site, &home, &manifest)).transpose()?;
        Ok(move |(name, partition, entries): Shard, job: &Job| {
            let desk = Desk {
                folder: &folder,
                scratch: &folder.0.join(&scratch),
                manifest: &manifest,
                job,
            };
            desk.write(name, partition, &entries.iter().collect::<Vec<_>>(), input.as_ref())
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Coding {
    pub home: Whereabouts,
    pub scratch: String,
}

/// A group's shards, and the paths of its parity.
type Members = (String, Vec<String>);

impl Errand for Coding {
    const NAME: &'static str = "code";
    type Task = Members;
    type Output = String;

    fn prepare(
        self,
        _: &Site,
    ) -> Result<impl Fn(Members, &Job) -> Result<String> + Send + Sync + 'static> {
        let folder = self.home.open()?.folder;
        let drafts = folder.0.join(self.scratch);
        Ok(move |(shards, paths): Members, job: &Job| {
            let shards: Vec<ShardEntry> = from_text(&shards);
            Group { folder: &folder, drafts: &drafts, job, shards: shards.iter().collect() }
                .cover(paths)
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Checking(pub Whereabouts);

impl Errand for Checking {
    const NAME: &'static str = "check";
    type Task = FileEntry;
    type Output = Option<String>;

    fn prepare(
        self,
        _: &Site,
    ) -> Result<impl Fn(FileEntry, &Job) -> Result<Option<String>> + Send + Sync + 'static> {
        let folder = self.0.open()?.folder;
        Ok(move |file: FileEntry, job: &Job| verify::problem(&folder, &file, job))
    }
}
