//! A folder of volumes in .npy, .npz or NIfTI files, with images and labels paired into samples.

mod container;
mod nifti;
mod orientation;
mod pairing;
mod parts;
mod region;
mod stored;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Cacheable, Capabilities, DType, Error, Fault, Field, Fingerprint, Identity, Kind, Provenance,
    Result, Schema, Scratch, Source, Summary, Value, parallel,
};
use feedline_format_core::array_header::Header;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::listing::{Lister, readable};
use feedline_store::settled_stamp;

use self::container::{ArrayLocation, FileType};
use self::orientation::{Mismatch, Reorientation};
use self::pairing::Case;
use self::parts::{Part, parts};
use self::stored::{MapCache, Reoriented, in_file};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["volumes"],
    category: Category::Arrays,
    extensions: &["nii"],
    magic: &[],
    can_grow: true,
    opener: Opener::LocalPath(|path, options| Ok(Arc::new(open(path.into(), options)?))),
};

const MAX_LISTED_PROBLEMS: usize = 10;
const LABEL_NAMES: [&str; 5] = ["label", "labels", "mask", "seg", "segmentation"];

/// A row's key is its case's name, or an unpaired file's path from the root.
pub struct Volumes {
    root: PathBuf,
    parts: Vec<Part>,
    cases: Vec<Case>,
    /// For each case, the bytes of its arrays.
    sizes: Vec<u64>,
    /// For each case, a cache for each part.
    kept: Vec<MapCache>,
    schema: Schema,
    fingerprint: Fingerprint,
    summary: Summary,
}

pub fn is_volume(name: &OsStr) -> bool {
    FileType::of(&name.to_string_lossy()).is_some()
}

/// Whether a file can only be one volume. An array file could also be a dataset of rows.
pub fn is_one_volume(name: &OsStr) -> bool {
    matches!(FileType::of(&name.to_string_lossy()), Some((FileType::Nifti, _)))
}

/// Lists the folder, or takes the one file, at `path`, and reads the headers.
pub fn open(path: PathBuf, options: &ReadOptions) -> Result<Volumes> {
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
    let summary = Summary::new(SPEC.name(), path.display().to_string(), 0);
    let mut volumes = Volumes {
        root,
        parts,
        cases: pairing.cases,
        sizes: Vec::new(),
        kept: Vec::new(),
        schema: Schema::default(),
        fingerprint: Fingerprint::default(),
        summary,
    };
    volumes.summary.notes = pairing.notes;
    volumes.scan_headers(options)?;
    Ok(volumes)
}

fn list(root: &Path, options: &ReadOptions) -> Result<Vec<PathBuf>> {
    let lister =
        Lister { root, extensions: vec!["npy", "npz", "nii", "gz"], progress: &options.progress };
    let (mut listing, subfolders) = lister.list_one(Path::new(""))?;
    for tree in lister.list_trees(&subfolders)? {
        listing.append(tree);
    }
    let paths = (0..listing.files.len()).map(|row| listing.files.path(Path::new(""), row));
    Ok(paths.filter(|path| is_volume(path.as_os_str())).collect())
}

impl Volumes {
    /// Reads every header, to find the schema and the cases that are bad.
    fn scan_headers(&mut self, options: &ReadOptions) -> Result<()> {
        let scans = parallel::map(&self.cases, |case| {
            let file_bytes = |file| self.root.join(file).metadata().map_or(0, |file| file.len());
            options.progress.check()?;
            Ok::<_, Error>((case.files.iter().map(file_bytes).sum::<u64>(), self.headers(case)))
        });
        let mut fields = None::<Vec<Field>>;
        let mut has_spacing = true;
        let mut problems = Vec::new();
        for (case, scan) in self.cases.iter().zip(scans) {
            let (bytes, headers) = scan?;
            self.summary.bytes += bytes;
            self.fingerprint.keys =
                combine(self.fingerprint.keys, hash_bytes(case.name.as_bytes()));
            self.fingerprint.sizes = combine(self.fingerprint.sizes, bytes);
            self.sizes
                .push(headers.iter().flatten().map(|header| header.data_bytes() as u64).sum());
            let headers = match headers {
                Ok(headers) => headers,
                Err(fault) => {
                    problems.push(fault.reason().to_owned());
                    continue;
                }
            };
            has_spacing &= headers[self.reference()].spacing.is_some();
            let found = (self.parts.iter().zip(&headers))
                .map(|(part, header)| describe(&part.field, header, &header.shape));
            fields = match fields {
                None => Some(found.collect()),
                Some(earlier) => {
                    found.zip(&earlier).map(|(found, earlier)| found.common_with(earlier)).collect()
                }
            };
        }
        let Some(mut fields) = fields else {
            let first = &problems[0];
            return Err(Error::Source(format!("no volume can be read. The first is {first}")));
        };
        for (name, shape) in [("spacing", &[3][..]), ("affine", &[4, 4])] {
            if has_spacing && fields.iter().all(|field| &*field.name != name) {
                fields.push(Field::array(name, DType::F64, shape));
            }
        }
        if let Some(more @ 1..) = problems.len().checked_sub(MAX_LISTED_PROBLEMS) {
            problems.truncate(MAX_LISTED_PROBLEMS);
            problems.push(format!("{more} more cases cannot be read"));
        }
        self.summary.problems = problems;
        self.schema = Schema::new(fields);
        self.schema.home = feedline_store::local_home();
        self.kept.resize_with(self.cases.len() * self.parts.len(), MapCache::default);
        Ok(())
    }

    fn path(&self, case: &Case, part: usize) -> PathBuf {
        self.root.join(&case.files[self.parts[part].file])
    }

    /// The case's headers, each with the shape that it has in the image's orientation.
    fn headers(&self, case: &Case) -> Result<Vec<Header>, Fault> {
        let mut headers = Vec::new();
        for (number, part) in self.parts.iter().enumerate() {
            let path = self.path(case, number);
            let found = ArrayLocation::open(path.clone(), &part.member, part.or_only);
            headers.push(found.map_err(in_file(&path))?.0.header);
        }
        let changes = self.align(case, &Vec::from_iter(&headers))?;
        for (header, change) in headers.iter_mut().zip(changes) {
            if let Some(change) = change {
                header.shape = change.shape(&header.shape);
            }
        }
        Ok(headers)
    }

    /// The part whose orientation, spacing and affine the sample has.
    fn reference(&self) -> usize {
        let names = || self.parts.iter().map(|part| &*part.field);
        let image = names().position(|name| name == "image");
        image.or_else(|| names().position(|name| !LABEL_NAMES.contains(&name))).unwrap_or(0)
    }

    /// For each part, the reorientation that matches the image. Fails if their grids differ.
    fn align(&self, case: &Case, headers: &[&Header]) -> Result<Vec<Option<Reorientation>>, Fault> {
        let is_spatial =
            |at: &usize| headers[*at].grid().is_some() || headers[*at].spacing.is_some();
        let image = std::iter::once(self.reference()).chain(0..headers.len()).find(is_spatial);
        let align = |(part, header): (usize, &&Header)| {
            let Some(image) = image.filter(|&image| image != part) else { return Ok(None) };
            orientation::align(header, headers[image]).map_err(|mismatch| {
            let Mismatch { what, volume, image: expected, advice } = mismatch;
            let reason = format!(
            "the {what} differ: this {} is {volume}, but the {} in {} is {expected}{advice}",
            self.parts[part].field,
            self.parts[image].field,
            readable(&self.path(case, image)),
            );
            in_file(&self.path(case, part))(Fault::bad_data(reason))
            })
        };
        headers.iter().enumerate().map(align).collect()
    }
}

fn describe(name: &str, header: &Header, shape: &[usize]) -> Field {
    let mut field = Field::array(name, header.dtype(), shape);
    field.kind = Kind::Volume;
    field.channels_last = header.spacing.is_some() && header.shape.len() > 3;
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
        let case = &self.cases[row as usize];
        match &case.files[..] {
            [only] => readable(&self.root.join(only)),
            _ => format!("case {:?} of {}", case.name, readable(&self.root)),
        }
    }

    fn size(&self, row: u64) -> Option<u64> {
        Some(self.sizes[row as usize])
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        let case = &self.cases[row as usize];
        let kept = &self.kept[row as usize * self.parts.len()..];
        let open = |(number, part): (usize, &Part)| {
            kept[number].open(&self.path(case, number), &part.member, part.or_only)
        };
        let volumes = self.parts.iter().enumerate().map(open).collect::<Result<Vec<_>, Fault>>()?;
        let headers: Vec<&Header> = volumes.iter().map(stored::Volume::header).collect();
        let changes = self.align(case, &headers)?;
        for (number, (header, field)) in headers.iter().zip(&self.schema.fields).enumerate() {
            let shape = changes[number].map(|change| change.shape(&header.shape));
            let found = describe(&field.name, header, shape.as_ref().unwrap_or(&header.shape));
            let reason = if field.clone().common_with(&found).as_ref() != Some(field) {
                let found = found.type_name();
                let expected = field.type_name();
                format!("it is {found}, but the dataset was opened with {expected}; open it again")
            } else if field.channels_last && !found.channels_last && header.shape.len() > 3 {
                "it has its channels first, but the NIfTI files beside it have theirs last".into()
            } else {
                continue;
            };
            return Err(in_file(&self.path(case, number))(Fault::bad_data(reason)));
        }
        let image = headers[self.reference()];
        let spacing = image.spacing.unwrap_or([f64::NAN; 3]);
        let affine = image.placement.as_ref().map_or([[f64::NAN; 4]; 4], |it| it.affine);
        values.extend(volumes.into_iter().zip(changes).map(|(volume, change)| match change {
            Some(change) => Value::Stored(Box::new(Reoriented::new(volume, change))),
            None => Value::Stored(Box::new(volume)),
        }));
        for field in &self.schema.fields[self.parts.len()..] {
            values.push(match &*field.name {
                "spacing" => Value::array(&spacing, &[3])?,
                _ => Value::array(affine.as_flattened(), &[4, 4])?,
            });
        }
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities { cacheable: Some(self), ..Capabilities::default() }
    }
}

impl Cacheable for Volumes {
    fn identity(&self) -> Identity {
        let members: Vec<_> = self.parts.iter().map(|part| (&part.member, part.or_only)).collect();
        let has_affine = self.schema.fields.len() > self.parts.len();
        Identity {
            place: readable(&self.root),
            reading: format!("volumes {members:?}{}", if has_affine { " aligned" } else { "" }),
            is_versioned: true,
        }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let case = &self.cases[row as usize];
        let mut whole = Provenance::default();
        for path in (0..self.parts.len()).map(|part| self.path(case, part)) {
            whole.id = combine(whole.id, hash_bytes(path.as_os_str().as_encoded_bytes()));
            whole.stamp = combine(whole.stamp, settled_stamp(&path)?);
        }
        Some(whole)
    }
}
