//! Choosing a format for a path.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use feedline_core::{Error, Progress, Result, Source};

use crate::detect::detect;
use crate::file::open_error;
use crate::format::{idx, image_folder, volumes};

/// A way of storing a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder of image files, with a subfolder for each class.
    ImageFolder,
    /// The array files of MNIST and its relatives, plain or gzipped.
    Idx,
    /// A folder of .npy, .npz or NIfTI volumes, with images and labels paired.
    Volumes,
}

impl Format {
    const ALL: [Format; 3] = [Format::ImageFolder, Format::Idx, Format::Volumes];

    /// The name by which Python and the command line know the format.
    pub fn name(self) -> &'static str {
        match self {
            Format::ImageFolder => "image_folder",
            Format::Idx => "idx",
            Format::Volumes => "volumes",
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Format::name);
            Error::Argument(format!("format must be one of {known:?}, not {name:?}"))
        })
    }
}

/// How to open a dataset. The defaults detect everything.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The format, if it should not be detected.
    pub format: Option<Format>,
    /// Image folders: the subfolders to read, in the order that numbers them.
    pub classes: Option<Vec<String>>,
    /// Image folders: the extensions of samples; `""` stands for none.
    pub extensions: Option<Vec<String>>,
    /// IDX: the labels file, if its name does not follow from the images file's.
    pub labels: Option<PathBuf>,
    /// Volumes: each field, and the pattern of its files' paths from the folder. Files whose `*`
    /// stand for the same text make one sample.
    pub patterns: Option<Vec<(String, String)>>,
    /// Volumes: whether a case that lacks a file is left out. Otherwise it is an error.
    pub skip_incomplete: bool,
    /// Lets another thread watch or stop the work.
    pub progress: Progress,
}

impl OpenOptions {
    fn check_for(&self, format: Format) -> Result<()> {
        let given = [
            ("classes", self.classes.is_some(), Format::ImageFolder),
            ("extensions", self.extensions.is_some(), Format::ImageFolder),
            ("labels", self.labels.is_some(), Format::Idx),
            ("patterns", self.patterns.is_some(), Format::Volumes),
            ("skip_incomplete", self.skip_incomplete, Format::Volumes),
        ];
        match given.into_iter().find(|&(_, given, owner)| given && owner != format) {
            Some((option, _, owner)) => Err(Error::Argument(format!(
                "{option}= is an option of the {} format, but this is {}; leave it out",
                owner.name(),
                format.name()
            ))),
            None => Ok(()),
        }
    }
}

/// Opens the dataset at `path`.
pub fn open(path: &Path, options: &OpenOptions) -> Result<Arc<dyn Source>> {
    if path.to_string_lossy().contains("://") && !path.exists() {
        let url = path.display();
        return Err(Error::Source(format!("cannot open {url}: only local paths are supported")));
    }
    if path.to_string_lossy().contains(['*', '?']) && !path.exists() {
        let pattern = path.display();
        return Err(Error::NotFound(format!(
            "{pattern} does not exist, and patterns are not expanded; open the folder itself"
        )));
    }
    // The program may change its working directory while it reads.
    let path = std::path::absolute(path)
        .map_err(|_| Error::Argument(format!("{path:?} is not a usable path")))?;
    let is_folder = path.metadata().map_err(|error| open_error(&path, error))?.is_dir();
    let implied = options.patterns.as_ref().filter(|_| is_folder).map(|_| Format::Volumes);
    let format = options.format.or(implied).unwrap_or_else(|| detect(&path, is_folder));
    if options.format.is_none() && format == Format::Idx && volumes::is_volume(path.as_os_str()) {
        return Err(Error::Source(format!(
            "{} could be one volume or many rows; pass format=\"volumes\" for the former, or load \
             it and use from_arrays",
            path.display()
        )));
    }
    options.check_for(format)?;
    match format {
        Format::ImageFolder => Ok(Arc::new(image_folder::open(path, options)?)),
        Format::Idx => Ok(Arc::new(idx::open(&path, options)?)),
        Format::Volumes => Ok(Arc::new(volumes::open(path, options)?)),
    }
}
