//! A folder of images, with a subfolder for each class, numbered as torchvision numbers them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Array, ArrayView, Cacheable, Capabilities, Columnar, DType, Error, Fault, Field, FileBacked,
    Fingerprint, Identity, Kind, Provenance, Result, Schema, Scratch, Source, Summary, Value,
};
use feedline_format_core::extensions::{
    self, IMAGES, Media, UNDECODABLE_IMAGES, undecodable_format,
};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_format_core::{classes, pair_detection, unsupported};
use feedline_store::file::read_record;
use feedline_store::listing::{FileIndex, Lister, Listing, Skipped, note, readable};
use feedline_store::{Address, Object, Stores, file_provenance};
use feedline_sys::files::readahead;

use crate::media_folder;

/// [`open`] is the fast path for a plain local folder.
pub const SPEC: FormatSpec = FormatSpec {
    names: &["image_folder"],
    category: Category::Media(Media::Image),
    extensions: &[],
    magic: &[],
    can_grow: true,
    opener: Opener::Shards(|objects, opening| media_folder::open(Media::Image, objects, opening)),
};

/// The listed files. A row's key is its path from the root.
pub struct ImageFolder {
    root: PathBuf,
    files: FileIndex,
    labels: Option<Array>,
    schema: Schema,
    fingerprint: Fingerprint,
    summary: Summary,
    /// The tables among the other files, which may contain labels.
    pub tables: Vec<PathBuf>,
}

/// Lists the folder at `root`. No image is read.
pub fn open(root: PathBuf, options: &ReadOptions) -> Result<ImageFolder> {
    let extensions = match &options.extensions {
        Some(given) => given.iter().map(|extension| extension.trim_start_matches('.')).collect(),
        None => {
            let undecodable = UNDECODABLE_IMAGES.iter().flat_map(|format| format.extensions);
            IMAGES.iter().chain(undecodable).copied().collect()
        }
    };
    let lister = Lister { root: &root, extensions, progress: &options.progress };
    let (top, subfolders) = lister.list_one(Path::new(""))?;
    let mut notes = Vec::new();
    let classes = match &options.classes {
        Some(given) => chosen_classes(given, &subfolders, &mut notes)?,
        None => subfolders.clone(),
    };
    // A class without a folder keeps its number.
    let (numbers, present): (Vec<i64>, Vec<OsString>) = (0..)
        .zip(classes.iter().cloned())
        .filter(|(_, name)| subfolders.binary_search(name).is_ok())
        .unzip();

    let mut listing = Listing::default();
    let mut labels = Vec::new();
    let mut empty = Skipped::default();
    for ((tree, label), name) in lister.list_trees(&present)?.into_iter().zip(numbers).zip(present)
    {
        if tree.files.is_empty() {
            empty.add(Skipped::one(name.into()));
        }
        labels.extend(std::iter::repeat_n(label, tree.files.len()));
        listing.append(tree);
    }
    let labelled = !labels.is_empty() || options.classes.is_some();
    if labelled {
        let count = top.files.len() as u64;
        let first = (count > 0).then(|| top.files.path(Path::new(""), 0));
        let outside = Skipped { count, first };
        notes.extend(note("images outside any class folder were skipped", &outside));
        notes.extend(note("class folders hold no image, but keep their number", &empty));
        listing.tables.extend(top.tables);
        listing.other_files.add(top.other_files);
    } else {
        listing.append(top);
    }
    if listing.files.is_empty() {
        let (address, files) = all_files(&root, options)?;
        let known = unsupported::identify(&address, &files).filter(|_| options.classes.is_none());
        return Err(known.unwrap_or_else(|| no_images(&root, options, &listing.other_files)));
    }
    check_samples(&root, &listing.files, options)?;
    notes.extend(note("files without an image's extension were skipped", &listing.other_files));
    notes.extend(note("links to a folder that contains them were skipped", &listing.loops));

    let mut folder = ImageFolder::new(root, listing.files, notes);
    folder.tables = listing.tables;
    if labelled {
        folder.add_labels(labels, &classes)?;
    }
    Ok(folder)
}

fn chosen_classes(
    given: &[String],
    subfolders: &[OsString],
    notes: &mut Vec<String>,
) -> Result<Vec<OsString>> {
    classes::check_unique(given)?;
    let classes: Vec<OsString> = given.iter().map(OsString::from).collect();
    let mut missing = Skipped::default();
    for name in classes.iter().filter(|name| subfolders.binary_search(name).is_err()) {
        missing.add(Skipped::one(name.into()));
    }
    if missing.count == classes.len() as u64 {
        let some = &subfolders[..subfolders.len().min(5)];
        return Err(Error::Argument(format!("classes names no subfolder; they begin {some:?}")));
    }
    notes.extend(note("classes have no folder, but keep their number", &missing));
    Ok(classes)
}

/// All files below `root`, since the image listing drops the others.
fn all_files(root: &Path, options: &ReadOptions) -> Result<(Address, Vec<Object>)> {
    let root = Stores::default().address(root)?;
    let mut files = root.list(usize::MAX, &options.progress)?;
    files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok((root, files))
}

/// Fails if `files` are images and their masks, or if some are of an unsupported format.
fn check_samples(root: &Path, files: &FileIndex, options: &ReadOptions) -> Result<()> {
    let location = readable(root);
    let names = || (0..files.len()).map(|row| files.name(row).to_string_lossy());
    let mut folders = files.folders().filter_map(Path::file_name);
    if options.classes.is_none()
        && (folders.any(|name| pair_detection::is_target_folder(&name.to_string_lossy()))
            || names().any(|name| pair_detection::is_target_file(&name)))
    {
        pair_detection::refuse_pairs(
            &location,
            &all_files(root, options)?.1,
            Media::Image,
            options,
        )?;
    }
    let is_undecodable = |name: &str| undecodable_format(extensions::of(name)).is_some();
    if options.extensions.is_none() && names().any(|name| is_undecodable(&name)) {
        let paths = (0..files.len()).map(|row| readable(&files.path(Path::new(""), row)));
        unsupported::refuse_undecodable(&location, paths)?;
    }
    Ok(())
}

fn no_images(root: &Path, options: &ReadOptions, others: &Skipped) -> Error {
    let root = root.display();
    let extensions = options.extensions.as_ref().map_or(IMAGES.join(", "), |list| list.join(", "));
    Error::Source(match &others.first {
        None => format!("{root} holds no images; expected files such as {root}/cat/1.jpg"),
        Some(first) => format!(
            "{root} holds no images: none of its {} files (such as {}) ends in {extensions}. To read other \
             image files, pass extensions=[...]; to read an IDX file, open the file itself",
            others.count,
            first.display(),
        ),
    })
}

impl ImageFolder {
    fn new(root: PathBuf, mut files: FileIndex, notes: Vec<String>) -> Self {
        files.shrink_to_fit();
        let bytes = files.sizes().iter().sum();
        let summary = Summary::new(SPEC.name(), root.display().to_string(), bytes);
        let mut schema = Schema::new(vec![Field::new("image", Kind::EncodedImage)]);
        schema.home = feedline_store::local_home();
        let fingerprint = Fingerprint::default();
        let tables = Vec::new();
        let mut folder = Self { root, files, labels: None, schema, fingerprint, summary, tables };
        let mut empty = Skipped::default();
        for (row, &size) in folder.files.sizes().iter().enumerate() {
            folder.fingerprint.keys = combine(folder.fingerprint.keys, folder.key_hash(row as u64));
            folder.fingerprint.sizes = combine(folder.fingerprint.sizes, size);
            if size == 0 {
                empty.add(Skipped::one(folder.relative_path(row as u64)));
            }
        }
        folder.summary.notes = notes;
        folder.summary.problems.extend(note("files are empty, or are broken links", &empty));
        folder
    }

    fn add_labels(&mut self, mut labels: Vec<i64>, classes: &[OsString]) -> Result<()> {
        let mut field = Field::array("label", DType::I64, &[]);
        field.classes = Some(classes.iter().map(|name| readable(name.as_ref())).collect());
        self.schema.fields.push(field);
        labels.shrink_to_fit();
        self.labels = Some(Array::from_vec(labels, &[self.files.len()])?);
        Ok(())
    }

    fn path(&self, row: u64) -> PathBuf {
        self.files.path(&self.root, row as usize)
    }

    fn relative_path(&self, row: u64) -> PathBuf {
        self.files.path(Path::new(""), row as usize)
    }
}

impl Source for ImageFolder {
    fn rows(&self) -> u64 {
        self.files.len() as u64
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        readable(&self.relative_path(row))
    }

    fn key_hash(&self, row: u64) -> u64 {
        hash_bytes(self.relative_path(row).as_os_str().as_bytes())
    }

    fn location(&self, row: u64) -> String {
        readable(&self.path(row))
    }

    fn size(&self, row: u64) -> Option<u64> {
        Some(self.files.sizes()[row as usize])
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, scratch: &mut Scratch) -> Result<(), Fault> {
        values.push(Value::Bytes(read_record(&self.path(row), scratch)?));
        if let Some(labels) = &self.labels {
            values.push(Value::Array(labels.row(row as usize)?));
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
        Capabilities::default().with_files(self).with_columnar(self).with_cacheable(self)
    }
}

impl FileBacked for ImageFolder {
    fn supports_readahead(&self) -> bool {
        true
    }

    fn readahead(&self, row: u64) -> bool {
        readahead(&self.path(row))
    }

    fn local_file(&self, row: u64) -> Option<PathBuf> {
        Some(self.path(row))
    }
}

impl Columnar for ImageFolder {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.labels.as_ref().filter(|_| field == 1).map(Array::view)
    }
}

impl Cacheable for ImageFolder {
    fn identity(&self) -> Identity {
        let location = readable(&self.root.components().collect::<PathBuf>());
        Identity { place: location, reading: String::new(), is_versioned: true }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let listed = self.column(1).map_or(0, |labels| hash_bytes(labels.row(row as usize).bytes));
        file_provenance(&self.path(row), listed)
    }
}
