//! Errors for valid files of unsupported formats, which name the format and a library that reads it.

use std::collections::BTreeSet;

use feedline_core::{Error, Result};
use feedline_store::{Address, Object};

use crate::compression::unpacked_name;
use crate::extensions::{self, is_among, undecodable_format};
use crate::magic;

/// A way of storing datasets that Feedline does not read.
pub struct Container {
    name: &'static str,
    extensions: &'static [&'static str],
    advice: Advice,
    /// Whether the format is a folder, so that other files in it are its metadata.
    pub is_folder: bool,
}

enum Advice {
    /// A library that reads it.
    Read(&'static str),
    Other(&'static str),
}

const fn files(
    name: &'static str,
    extensions: &'static [&'static str],
    advice: Advice,
) -> Container {
    Container { name, extensions, advice, is_folder: false }
}

const fn folder(
    name: &'static str,
    extensions: &'static [&'static str],
    library: &'static str,
) -> Container {
    Container { name, extensions, advice: Advice::Read(library), is_folder: true }
}

const UNPACK: Advice = Advice::Other("unpack it, and open the folder");
const ZARR: Container = folder("Zarr", &["zarr"], "zarr");
const PICKLE: Container = files("pickle", &["pkl", "pickle"], Advice::Read("Python's pickle"));
const DICOM: Container = files("DICOM", &["dcm", "dicom", "ima"], Advice::Read("pydicom"));
const SQLITE: Container = files("SQLite", &["sqlite", "sqlite3", "db3"], Advice::Read("sqlite3"));
const NIFTI_PAIR: Container = files("NIfTI .hdr/.img", &[], Advice::Other(magic::CONVERT_PAIR));
const CONTAINERS: [Container; 21] = [
    ZARR,
    PICKLE,
    DICOM,
    SQLITE,
    folder("LMDB", &["mdb", "lmdb"], "lmdb"),
    folder("MDS", &["mds"], "mosaicml-streaming"),
    folder("Lance", &["lance"], "pylance"),
    files("HDF5", &["h5", "hdf5", "hdf", "he5", "h5ad"], Advice::Read("h5py")),
    files("NetCDF", &["nc", "nc4"], Advice::Read("xarray")),
    files("MATLAB", &["mat"], Advice::Read("scipy.io.loadmat")),
    files("NRRD", &["nrrd"], Advice::Read("SimpleITK")),
    files("MetaImage", &["mha", "mhd"], Advice::Read("SimpleITK")),
    files("Avro", &["avro"], Advice::Read("fastavro")),
    files("ORC", &["orc"], Advice::Read("pyarrow.orc")),
    files("PyTorch (.pt)", &["pt", "pth", "ckpt"], Advice::Read("torch.load")),
    files("safetensors", &["safetensors"], Advice::Read("safetensors")),
    files("Excel (.xlsx or .xls)", &["xlsx", "xlsm", "xls"], Advice::Read("pandas.read_excel")),
    files("FFCV", &["beton"], Advice::Read("ffcv")),
    files("zip", &["zip"], UNPACK),
    files("7z", &["7z"], UNPACK),
    files("RAR", &["rar"], UNPACK),
];

impl Container {
    /// The container that the file at `path` is or belongs to, judging by its name.
    pub fn of(path: &str) -> Option<&'static Self> {
        let path = unpacked_name(path);
        let named = |name: &str| {
            let extension = extensions::of(name);
            CONTAINERS.iter().find(|container| is_among(extension, container.extensions))
        };
        let mut names = path.rsplit('/');
        match names.next()? {
            "zarr.json" => Some(&ZARR),
            "dicomdir" => Some(&DICOM),
            name => named(name)
                .or_else(|| names.filter_map(named).find(|container| container.is_folder)),
        }
    }

    pub fn error(&self, location: &str) -> Error {
        let advice = match self.advice {
            Advice::Read(library) => {
                format!("read it with {library}, and pass the samples to fl.from_python")
            }
            Advice::Other(advice) => advice.into(),
        };
        Error::Source(format!("{location}: the {} format is not supported; {advice}", self.name))
    }
}

/// The error for a listing in which nothing is readable, if its format can be identified.
pub fn identify(root: &Address, objects: &[Object]) -> Option<Error> {
    let named = |object: &Object| Some(Container::of(&object.name)?.error(&object.place()));
    if let Some(error) = objects.iter().find_map(named) {
        return Some(error);
    }
    let with = |end: &str| objects.iter().find(|object| unpacked_name(&object.name).ends_with(end));
    if let Some(header) = with(".hdr").filter(|_| with(".img").is_some()) {
        return Some(NIFTI_PAIR.error(&header.place()));
    }
    // The metadata of Zarr 2 is hidden, and so is not listed.
    let has_zarr = |folder: &Address| {
        let exists = |name| matches!(folder.join(name).object(String::new()), Ok(Some(_)));
        folder.can_list() && (exists(".zarray") || exists(".zgroup"))
    };
    let first = objects.first();
    if has_zarr(root) || first.is_some_and(|file| has_zarr(&file.address.parent())) {
        return Some(ZARR.error(&root.place()));
    }
    let largest = objects.iter().max_by_key(|object| object.size)?;
    let head = largest.read(0..largest.size.min(magic::HEAD)).ok()?;
    match &head[..] {
        [0x80, 2..=5, b'}' | b']' | b'(' | b'c', ..] => Some(PICKLE.error(&largest.place())),
        _ if head.starts_with(b"SQLite format 3") => Some(SQLITE.error(&largest.place())),
        _ if head.get(128..132) == Some(b"DICM") => Some(DICOM.error(&largest.place())),
        _ => {
            let (what, advice) = magic::identify(&head)
                .filter(|(what, _)| ![magic::GZIP, magic::ZSTD].contains(what))?;
            Some(Error::Source(format!("{}: it is {what}; {advice}", largest.place())))
        }
    }
}

/// Fails if no op can decode one of the files in `names`, rather than skipping it silently.
pub fn refuse_undecodable(
    location: &str,
    names: impl Iterator<Item = impl AsRef<str>> + Clone,
) -> Result<()> {
    let mut undecodable = names
        .clone()
        .filter_map(|name| Some((undecodable_format(extensions::of(name.as_ref()))?, name)));
    let Some((format, first)) = undecodable.next() else { return Ok(()) };
    let all: BTreeSet<String> =
        names.map(|name| extensions::of(name.as_ref()).to_ascii_lowercase()).collect();
    let all: Vec<&String> = all.iter().collect();
    let decodable: Vec<_> = all.iter().filter(|it| undecodable_format(it).is_none()).collect();
    let leave_out = match decodable.is_empty() {
        true => String::new(),
        false => format!(", or extensions={decodable:?} to leave them out"),
    };
    Err(Error::Source(format!(
        "{location} has {} files, such as {}, and that format is not supported. Convert them with {}, \
         or pass extensions={all:?} to get their bytes and decode them in a callable{leave_out}",
        format.name,
        first.as_ref(),
        format.reader
    )))
}
