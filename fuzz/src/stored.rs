//! Feedline's own files: packed datasets, indexes and caches. An input is a list of damages to them.
//!
//! Samples must then be right or fail. Only a manifest may also get a checksum that fits its damage.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use feedline::{
    CacheOptions, Compression, Dataset, OpenOptions, PackOptions, Result, SequenceOptions,
    ShardFormat, Value,
};
use feedline_core::seed::hash_bytes;

use crate::scratch::{emptied, root, write};

const ROWS: usize = 12;
const PACKED: [(ShardFormat, Option<Compression>, &str); 5] = [
    (ShardFormat::Tar, None, "size"),
    (ShardFormat::Tar, Some(Compression::Zstd), "hash"),
    (ShardFormat::TfRecord, Some(Compression::Gzip), "directory:kind"),
    (ShardFormat::Parquet, None, "range:n"),
    (ShardFormat::Arrow, None, "size"),
];
const KINDS: usize = PACKED.len() + 2;

/// Some files, and what is read by way of them while they are sound.
struct Sound {
    files: Vec<(PathBuf, Vec<u8>)>,
    samples: Vec<String>,
}

fn source() -> Result<Dataset> {
    let path = root().join("source.jsonl");
    if !path.exists() {
        let row = |n| {
            format!(
                "{{\"n\":{n},\"kind\":\"k{}\",\"input_ids\":[{n},7,9],\"more\":{{\"a\":[null,\"b\"]}}}}\n",
                n % 3
            )
        };
        let file =
            fs::File::open(write(path.clone(), (0..ROWS).map(row).collect::<String>().as_bytes()));
        // A file that has only just been written is not trusted to stay as it is.
        file.and_then(|file| file.set_modified(std::time::UNIX_EPOCH)).unwrap();
    }
    feedline::open(path)
}

fn open(kind: usize, folder: &Path, condition: Option<&str>) -> Result<Dataset> {
    if kind < PACKED.len() {
        let mut options = OpenOptions::default();
        options.condition = condition.map(Into::into);
        return feedline::open_with(folder.join("packed"), &options);
    } else if kind == PACKED.len() {
        let mut options = SequenceOptions::default();
        options.shift_labels = Some(true);
        return source()?.pack_sequences(8, &options);
    }
    let mut options = CacheOptions::default();
    (options.dir, options.disk) = (Some(folder.join("cache")), Some(1 << 24));
    source()?.cache(&options)
}

fn spelled(value: &Value) -> String {
    match value {
        Value::Array(array) => format!("{:?}", (array.dtype(), array.shape(), array.bytes())),
        Value::List(items) => format!("{:?}", items.iter().map(spelled).collect::<Vec<_>>()),
        Value::Map(items) => {
            items.iter().map(|(name, item)| name.clone() + &spelled(item)).collect()
        }
        other => format!("{other:?}"),
    }
}

fn sample(data: &Dataset, index: u64) -> Result<String> {
    let fields: String = data
        .sample(index, 0, 0)?
        .iter()
        .map(|(name, value)| format!("{name}={} ", spelled(value)))
        .collect();
    let key = data.key(index)?;
    Ok(format!("{fields}{key} {:?}", data.find(&key)?))
}

fn files_in(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let files = |path: PathBuf| {
        fs::read(&path).map_or_else(|_| files_in(&path), |all| vec![(path.clone(), all)])
    };
    paths.into_iter().flat_map(files).collect()
}

fn make(kind: usize) -> Result<Sound> {
    let folder = emptied();
    if let Some(&(format, compression, by)) = PACKED.get(kind) {
        let mut options = PackOptions::default();
        (options.format, options.compression) = (Some(format), compression);
        (options.by, options.shards) = (Some(by.parse()?), (!by.starts_with("dir")).then_some(2));
        feedline::pack(&source()?, folder.join("packed"), &options)?;
        fs::remove_dir_all(folder.join("cache")).unwrap();
    }
    let data = open(kind, &folder, None)?;
    let samples = (0..data.len()).map(|index| sample(&data, index)).collect::<Result<_>>()?;
    drop(data);
    let mut files = files_in(&folder);
    // Their names have hashes of the scratch folder's path, which a finding must not depend on.
    files.sort_by_key(|(path, bytes)| (path.extension().map(ToOwned::to_owned), bytes.len()));
    Ok(Sound { files, samples })
}

fn damage(bytes: &mut Vec<u8>, [how, high, low, byte]: [u8; 4]) {
    let Some(at) = usize::from(u16::from_be_bytes([high, low])).checked_rem(bytes.len()) else {
        return;
    };
    match how % 8 {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2 => bytes.insert(at, byte),
        3 => {
            drop(bytes.splice(at..at, std::iter::repeat_n(b'0' + byte % 10, usize::from(how / 8))))
        }
        4 => bytes[at] = b'0' + byte % 10,
        _ => bytes[at] = byte,
    }
}

/// Whether it is a manifest.
fn reseal(bytes: &mut Vec<u8>) -> bool {
    let line = b"  \"checksum\": ";
    let Some(end) = bytes.windows(line.len()).rposition(|own| own == line) else { return false };
    let sum = format!("\"{:016x}\"\n}}\n", hash_bytes(&bytes[..end]));
    bytes.splice(end + line.len().., sum.into_bytes());
    true
}

pub fn check(choice: usize, damages: &[u8]) {
    static SOUND: LazyLock<[Sound; KINDS]> =
        LazyLock::new(|| std::array::from_fn(|kind| make(kind).unwrap()));
    let kind = choice % KINDS;
    let reseals = choice / KINDS % 2 == 1;
    let mut files = SOUND[kind].files.clone();
    let expected = &SOUND[kind].samples;
    for &[file, how @ ..] in damages.as_chunks::<5>().0 {
        damage(&mut files[usize::from(file) % SOUND[kind].files.len()].1, how);
    }
    let folder = emptied();
    let mut is_forged = false;
    for (path, mut bytes) in files {
        is_forged |= reseals && reseal(&mut bytes);
        write(path, &bytes);
    }
    if kind < PACKED.len() {
        let _ = open(kind, &folder, Some("n > 3 and kind == 'k1'"));
    }
    let data = open(kind, &folder, None);
    // A cache's damaged entries are made again at once.
    let must_succeed = kind > PACKED.len();
    assert!(data.is_ok() || !must_succeed, "{:?}", data.err());
    let Ok(data) = data else { return };
    assert!(is_forged || data.len() == expected.len() as u64);
    for (index, expected) in (0..data.len()).zip(expected) {
        match sample(&data, index) {
            Ok(found) => assert!(is_forged || found == *expected, "{found} is not {expected}"),
            Err(error) => assert!(!must_succeed, "{error}"),
        }
    }
}
