//! A folder of volumes in .npy, .npz or NIfTI files, with images and labels paired into samples.

mod container;
mod header;
mod nifti;
mod npy;
mod pairing;
mod parts;
mod region;
mod stored;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Array, DType, Error, Fault, Field, Fingerprint, Identity, Kind, Provenance, Result, Schema,
    Source, Spares, Summary, Value,
};

pub use self::container::zip_fault;
use self::container::{FileType, Found};
pub use self::header::Header;
pub use self::npy::read_header as read_npy_header;
use self::pairing::Case;
use self::parts::{Part, parts};
use self::stored::{Kept, in_file};
use crate::listing::{Lister, readable};
use crate::store::settled_stamp;
use crate::{Format, OpenOptions, parallel};

const MOST_PROBLEMS_NAMED: usize = 10;

/// A row's key is its case's name, or an unpaired file's path from the root.
pub struct Volumes {
    root: PathBuf,
    parts: Vec<Part>,
    cases: Vec<Case>,
    /// For each case, the bytes of its arrays.
    sizes: Vec<u64>,
    /// For each case, one for each part.
    kept: Vec<Kept>,
    schema: Schema,
    fingerprint: Fingerprint,
    summary: Summary,
}

pub fn is_volume(name: &OsStr) -> bool {
    FileType::of(&name.to_string_lossy()).is_some()
}

/// Whether a file can only be one volume. An array file could as well hold many rows.
pub fn is_one_volume(name: &OsStr) -> bool {
    matches!(FileType::of(&name.to_string_lossy()), Some((FileType::Nifti, _)))
}

/// Lists the folder, or takes the one file, at `path`, and reads the headers.
pub fn open(path: PathBuf, options: &OpenOptions) -> Result<Volumes> {
    let (root, files) = match path.parent().zip(path.file_name()).filter(|_| !path.is_dir()) {
        Some((folder, name)) => (folder.to_owned(), vec![PathBuf::from(name)]),
        None => (path.clone(), list(&path, options)?),
    };
    if !files.first().is_some_and(|file| is_volume(file.as_os_str())) {
        let path = path.display();
        return Err(Error::Source(format!("{path} holds no .npy, .npz, .nii or .nii.gz volume")));
    }
    let mut pairing = match root == path {
        true => pairing::pair(&root, files, options)?,
        false => pairing::unpaired(files),
    };
    let parts = parts(&root, &mut pairing, options)?;
    let summary = Summary::new(Format::Volumes.name(), path.display().to_string(), 0);
    let (sizes, kept, schema, fingerprint) = Default::default();
    let mut volumes =
        Volumes { root, parts, cases: pairing.cases, sizes, kept, schema, fingerprint, summary };
    volumes.summary.notes = pairing.notes;
    volumes.survey(options)?;
    Ok(volumes)
}

fn list(root: &Path, options: &OpenOptions) -> Result<Vec<PathBuf>> {
    let lister =
        Lister { root, extensions: vec!["npy", "npz", "nii", "gz"], progress: &options.progress };
    let (mut listing, subfolders) = lister.list_one(Path::new(""))?;
    lister.list_trees(&subfolders)?.into_iter().for_each(|tree| listing.append(tree));
    let paths = (0..listing.files.len()).map(|row| listing.files.path(Path::new(""), row));
    Ok(paths.filter(|path| is_volume(path.as_os_str())).collect())
}

impl Volumes {
    /// Reads every header, to find the schema and the cases that are bad.
    fn survey(&mut self, options: &OpenOptions) -> Result<()> {
        let surveys = parallel::map(&self.cases, |case| {
            let file_bytes = |file| self.root.join(file).metadata().map_or(0, |file| file.len());
            options
                .progress
                .check()
                .map(|()| (case.files.iter().map(file_bytes).sum::<u64>(), self.headers(case)))
        });
        let (mut fields, mut has_spacing, mut problems) = (None::<Vec<Field>>, true, Vec::new());
        for (case, survey) in self.cases.iter().zip(surveys) {
            let (bytes, headers) = survey?;
            self.summary.bytes += bytes;
            self.fingerprint.keys =
                combine(self.fingerprint.keys, hash_bytes(case.name.as_bytes()));
            self.fingerprint.sizes = combine(self.fingerprint.sizes, bytes);
            self.sizes
                .push(headers.iter().flatten().map(|header| header.data_bytes() as u64).sum());
            let Ok(headers) = headers.map_err(|fault| problems.push(fault.reason().to_owned()))
            else {
                continue;
            };
            has_spacing &= headers[0].spacing.is_some();
            let own =
                self.parts.iter().zip(&headers).map(|(part, header)| describe(&part.field, header));
            fields = match fields {
                None => Some(own.collect()),
                Some(earlier) => {
                    own.zip(&earlier).map(|(own, earlier)| own.common_with(earlier)).collect()
                }
            };
        }
        let Some(mut fields) = fields else {
            return Err(Error::Source(format!(
                "no volume can be read. The first is {}",
                problems[0]
            )));
        };
        if has_spacing && fields.iter().all(|field| &*field.name != "spacing") {
            fields.push(Field::array("spacing", DType::F64, &[3]));
        }
        if let Some(more @ 1..) = problems.len().checked_sub(MOST_PROBLEMS_NAMED) {
            problems.truncate(MOST_PROBLEMS_NAMED);
            problems.push(format!("{more} more cases cannot be read"));
        }
        (self.schema, self.summary.problems) = (Schema::new(fields), problems);
        self.schema.home = crate::store::local_home();
        self.kept.resize_with(self.cases.len() * self.parts.len(), Kept::default);
        Ok(())
    }

    fn path(&self, case: &Case, part: usize) -> PathBuf {
        self.root.join(&case.files[self.parts[part].file])
    }

    fn headers(&self, case: &Case) -> Result<Vec<Header>, Fault> {
        let header = |(number, part): (usize, &Part)| {
            let path = self.path(case, number);
            let found =
                Found::open(path.clone(), &part.member, part.or_only).map_err(in_file(&path))?;
            Ok(found.0.header)
        };
        let headers =
            self.parts.iter().enumerate().map(header).collect::<Result<Vec<_>, Fault>>()?;
        self.check_grids(case, headers.iter()).map(|()| headers)
    }

    fn check_grids<'a>(
        &self,
        case: &Case,
        headers: impl Iterator<Item = &'a Header>,
    ) -> Result<(), Fault> {
        let mut volumes = headers.enumerate().filter(|(_, header)| header.grid().is_some());
        let Some((first, ours)) = volumes.next() else { return Ok(()) };
        let Some((other, theirs)) = volumes.find(|(_, header)| header.grid() != ours.grid()) else {
            return Ok(());
        };
        let reason = format!(
            "the shapes differ: this {} is {:?}, but the {} in {} is {:?}",
            self.parts[other].field,
            &theirs.shape[..],
            self.parts[first].field,
            readable(&self.path(case, first)),
            &ours.shape[..]
        );
        Err(in_file(&self.path(case, other))(Fault::bad_data(reason)))
    }
}

fn describe(name: &str, header: &Header) -> Field {
    let mut field = Field::array(name, header.dtype(), &header.shape);
    (field.kind, field.channels_last) =
        (Kind::Volume, header.spacing.is_some() && header.shape.len() > 3);
    field
}

impl Source for Volumes {
    fn rows(&self) -> u64 {
        self.cases.len() as u64
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        self.cases[row as usize].name.clone()
    }

    fn location(&self, row: u64) -> String {
        let (case, root) = (&self.cases[row as usize], &self.root);
        match &case.files[..] {
            [only] => readable(&root.join(only)),
            _ => format!("case {:?} of {}", case.name, readable(root)),
        }
    }

    fn size(&self, row: u64) -> Option<u64> {
        Some(self.sizes[row as usize])
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Spares) -> Result<(), Fault> {
        let (case, mut volumes) = (&self.cases[row as usize], Vec::with_capacity(self.parts.len()));
        for (number, (part, field)) in self.parts.iter().zip(&self.schema.fields).enumerate() {
            let (path, kept) =
                (self.path(case, number), &self.kept[row as usize * self.parts.len() + number]);
            let volume = kept.open(&path, &part.member, part.or_only)?;
            let found = describe(&part.field, volume.header());
            if field.clone().common_with(&found).as_ref() != Some(field) {
                let (found, expected) = (found.type_name(), field.type_name());
                let reason = format!(
                    "it is {found}, but the dataset was opened with {expected}; open it again"
                );
                return Err(in_file(&path)(Fault::bad_data(reason)));
            }
            if field.channels_last && !found.channels_last && volume.header().shape.len() > 3 {
                let reason =
                    "it has its channels first, but the NIfTI files beside it have theirs last";
                return Err(in_file(&path)(Fault::bad_data(reason)));
            }
            volumes.push(volume);
        }
        self.check_grids(case, volumes.iter().map(stored::Volume::header))?;
        let spacing = volumes[0].header().spacing.unwrap_or([f64::NAN; 3]);
        values.extend(volumes.into_iter().map(|volume| Value::Stored(Box::new(volume))));
        if self.schema.fields.len() > self.parts.len() {
            values.push(Value::Array(Array::from_vec(spacing.into(), &[3])?));
        }
        Ok(())
    }

    fn identity(&self) -> Identity {
        let members: Vec<_> = self.parts.iter().map(|part| (&part.member, part.or_only)).collect();
        Identity {
            place: readable(&self.root),
            reading: format!("volumes {members:?}"),
            is_versioned: true,
        }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let (case, mut whole) = (&self.cases[row as usize], Provenance::default());
        for path in (0..self.parts.len()).map(|part| self.path(case, part)) {
            whole.id = combine(whole.id, hash_bytes(path.as_os_str().as_encoded_bytes()));
            whole.stamp = combine(whole.stamp, settled_stamp(&path)?);
        }
        Some(whole)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }
}
