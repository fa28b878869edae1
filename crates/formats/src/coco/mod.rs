//! COCO's detection format: one JSON file of annotations, and a folder of images.

mod index;
mod keypoints;
mod shapes;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Array, Block, Buffer, DType, Error, Fault, Field, Fingerprint, Kind, Provenance,
    Result, Schema, Scope, Value,
};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::Align;
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::file::{LARGEST_RECORD, check_size};
use feedline_store::sharded::{Cursor, Loaded, Shard, bytes_value};
use feedline_store::{Address, Object, Resolver, file_provenance, index_cache};

use self::index::{ImageEntry, Index, Instance};
use self::keypoints::Keypoints;

/// COCO's files are recognized by [`is_coco`] instead of by extension.
pub const SPEC: FormatSpec = FormatSpec {
    names: &["coco"],
    category: Category::Annotations,
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(open),
};

/// Category ids above this are too sparse to list their names by number.
const MAX_CLASSES: i64 = 100_000;
/// An estimate, since the image files' sizes are not queried.
const TYPICAL_IMAGE: u64 = 160_000;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Image,
    Boxes,
    Labels,
    Crowds,
    ImageId,
    Masks,
    Keypoints,
}

struct Coco {
    annotations: Arc<Object>,
    folder: Address,
    images: Resolver,
    index: Index,
    keypoints: Option<Keypoints>,
    parts: Vec<Part>,
    schema: Schema,
    /// `None` if no annotation is read beside the image.
    align: Option<Align>,
}

/// Whether `name` is a conventional name for an annotation file.
pub fn is_coco(name: &str) -> bool {
    name.ends_with(".coco.json") || split_of(name).is_some()
}

/// The split in one of COCO's official file names.
fn split_of(name: &str) -> Option<&str> {
    let rest = name.strip_prefix("instances_").or(name.strip_prefix("person_keypoints_"))?;
    rest.strip_suffix(".json")
}

/// The keypoints of a file with `keypoints` in its name, if it has any.
fn read_keypoints(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Option<Keypoints>> {
    if !objects[0].name.rsplit('/').next().is_some_and(|name| name.contains("keypoints")) {
        return Ok(None);
    }
    let build = |object: &Arc<Object>| Keypoints::parse(&object.read(0..object.size)?);
    let progress = &opening.options.progress;
    let indexes =
        index_cache::indexes(objects, "coco keypoints", progress, &mut opening.notes, build);
    let (_, keypoints) = opening.sound(objects, indexes)?.remove(0);
    Ok((keypoints.count > 0).then_some(keypoints))
}

fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let [annotations] = objects else {
        let location = opening.root.place();
        let count = objects.len();
        return Err(Error::Source(format!(
            "{location} has {count} JSON files; open one, and join several with concat"
        )));
    };
    let has_masks = opening.options.masks;
    let progress = &opening.options.progress;
    let kind = if has_masks { "coco with masks" } else { "coco" };
    let build = |object: &Arc<Object>| Index::parse(&object.read(0..object.size)?, has_masks);
    let indexes = index_cache::indexes(objects, kind, progress, &mut opening.notes, build);
    let (_, index) = opening.sound(objects, indexes)?.remove(0);
    if index.has_normalized_boxes() {
        return Err(Error::Source(format!(
            "{}: every bbox is from 0 to 1, and so is normalised, but COCO's are in pixels; \
             multiply them by each image's width and height",
            annotations.place()
        )));
    }
    let folder = find_images(annotations, &index, opening)?;
    let images = resolver(&folder, opening)?;
    if let orphans @ 1.. = index.orphans {
        let problem = "annotations name an image that is not listed, and were left out";
        opening.problems.push(format!("{problem}: {orphans}"));
    }

    let list = |name: &str| Field::ragged(name, Kind::Array, DType::I64, &[None]);
    let mut all = vec![
        (Part::Image, Field::new("image", Kind::EncodedImage)),
        (Part::Boxes, Field::ragged("boxes", Kind::Boxes, DType::F32, &[None, Some(4)])),
        (Part::Labels, list("labels")),
        (Part::Crowds, list("iscrowd")),
        (Part::ImageId, Field::array("image_id", DType::I64, &[])),
    ];
    all[2].1.classes = class_names(&index.categories);
    if has_masks {
        all.push((Part::Masks, Field::ragged("masks", Kind::Mask, DType::U8, &[None; 3])));
    }
    let keypoints = read_keypoints(objects, opening)?;
    if let Some(keypoints) = &keypoints {
        let shape = [None, Some(keypoints.count), Some(3)];
        all.push((Part::Keypoints, Field::ragged("keypoints", Kind::Array, DType::F32, &shape)));
    }
    let mut schema = Schema::new(all.iter().map(|(_, field)| field.clone()).collect());
    let chosen = feedline_format_core::projection::choose(&mut schema, opening.columns())?;
    let parts: Vec<Part> = chosen.into_iter().map(|at| all[at].0).collect();
    let has_geometry =
        [Part::Boxes, Part::Masks, Part::Keypoints].iter().any(|part| parts.contains(part));
    let align = opening.options.align.filter(|_| has_geometry && parts.contains(&Part::Image));
    let annotations = annotations.clone();
    let shard = Coco { annotations, folder, images, index, keypoints, parts, schema, align };
    Ok((shard.schema.clone(), vec![Box::new(shard)]))
}

/// By category id. An id that is not in use has an empty name.
fn class_names(categories: &[(i64, String)]) -> Option<Arc<[String]>> {
    let ids = || categories.iter().map(|&(id, _)| id);
    let largest = ids().max().filter(|_| ids().all(|id| (0..MAX_CLASSES).contains(&id)))?;
    let mut names = vec![String::new(); largest as usize + 1];
    for (id, name) in categories {
        names[*id as usize].clone_from(name);
    }
    Some(names.into())
}

fn resolver(folder: &Address, opening: &Opening<'_>) -> Result<Resolver> {
    opening.origin.moved_to(folder).resolver(&Scope::default())
}

/// The folder that was given, or else the conventional one that has the first image.
fn find_images(annotations: &Object, index: &Index, opening: &Opening<'_>) -> Result<Address> {
    let Some(first) = index.pictures.first() else {
        return Err(Error::Source(format!("{} lists no images", annotations.place())));
    };
    let here = opening.root.join(&annotations.name).parent();
    let above = here.parent();
    let name = annotations.name.rsplit('/').next().unwrap_or_default();
    let split = split_of(name).unwrap_or(name.trim_end_matches(".json"));
    let images = above.join("images");
    let usual = [above.join(split), images.join(split), here.join("images"), images, here];
    let candidates = opening.images.as_ref().map_or(&usual[..], std::slice::from_ref);
    let mut refusal = None;
    for folder in candidates {
        let file = match resolver(folder, opening)?.resolve(&first.file) {
            Ok(file) => file,
            Err(fault) => {
                let exists = folder.local().is_none_or(|path| path.is_dir());
                refusal = refusal.or(exists.then_some(fault));
                continue;
            }
        };
        match file.object(String::new()) {
            Ok(Some(_)) => return Ok(folder.clone()),
            Err(error) if opening.images.is_some() => return Err(error),
            // We may lack permission for a folder beside the data.
            _ => {}
        }
    }
    match &opening.images {
        // One missing file is a bad sample.
        Some(given) if given.local().is_none_or(|path| path.is_dir()) => Ok(given.clone()),
        _ if let Some(fault) = refusal => {
            Err(Error::BadData(format!("{}: {}", annotations.place(), fault.reason())))
        }
        _ => Err(Error::NotFound(format!(
            "{} names the image {}, which is not in {}; pass images= their folder",
            annotations.place(),
            feedline_core::redact_url(&first.file),
            candidates.iter().map(Address::place).collect::<Vec<_>>().join(" or ")
        ))),
    }
}

impl Coco {
    fn picture(&self, row: u64) -> &ImageEntry {
        &self.index.pictures[row as usize]
    }

    fn image(&self, row: u64) -> Option<Result<Address, Fault>> {
        self.parts.contains(&Part::Image).then(|| self.images.resolve(&self.picture(row).file))
    }

    fn masks(&self, picture: &ImageEntry) -> Result<Value, Fault> {
        let shape = [picture.objects.len(), picture.height as usize, picture.width as usize];
        let id = picture.id;
        let len = feedline_core::byte_len(DType::U8, &shape);
        check_size("its masks", len as u64, LARGEST_RECORD)?;
        let mut buffer = Buffer::at_least(len)?;
        buffer[..len].fill(0);
        let planes = buffer.chunks_exact_mut((shape[1] * shape[2]).max(1));
        for (number, (object, plane)) in picture.objects.iter().zip(planes).enumerate() {
            let blame = |problem| {
                Fault::bad_data(format!("the mask of object {number} of image {id} {problem}"))
            };
            object.shape.draw(picture.height, picture.width, plane).map_err(blame)?;
        }
        Ok(Value::Array(Array::from_buffer(DType::U8, &shape, buffer)))
    }
}

impl Shard for Coco {
    fn size(&self) -> u64 {
        self.rows() * TYPICAL_IMAGE
    }

    fn is_remote(&self) -> bool {
        self.folder.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        let file = &self.picture(row).file;
        self.images.resolve(file).unwrap_or_else(|_| self.annotations.address.clone()).place()
    }

    fn fingerprint(&self) -> Fingerprint {
        let keys = self.index.pictures.iter().map(|image| hash_bytes(image.file.as_bytes()));
        let sizes = self.index.pictures.iter().map(|image| image.objects.len() as u64);
        Fingerprint { keys: keys.fold(0, combine), sizes: sizes.fold(0, combine), selection: 0 }
    }

    fn is_versioned(&self) -> bool {
        !self.is_remote() && self.annotations.version().is_some()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let ImageEntry { file, id, .. } = self.picture(row);
        let annotations = self.annotations.provenance();
        let image = match self.images.resolve(file).ok()?.local() {
            Some(path) => file_provenance(path, 0)?,
            None => Provenance { id: hash_bytes(file.as_bytes()), ..Provenance::default() },
        };
        let id = combine(combine(annotations.id, *id as u64), image.id);
        let stamp = combine(annotations.stamp, image.stamp);
        Some(Provenance { id, stamp, listed: 0 })
    }

    fn rows(&self) -> u64 {
        self.index.pictures.len() as u64
    }

    fn access(&self) -> Access {
        if self.is_remote() { Access::Objects } else { Access::Direct }
    }

    fn blocks(&self) -> Vec<Block> {
        Block::even(self.rows(), self.size())
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some((rows.end - rows.start) * TYPICAL_IMAGE)
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        Some(self.index.pictures.get(row as usize)?.file.as_bytes())
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.image(row)?.ok()
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let file = self.image(rows.start).transpose()?;
        file.map_or(Ok(Bytes::new()), |file| file.read_whole()).map(Loaded::Bytes)
    }

    fn parse(&self, bytes: &Bytes, _: u64, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let picture = self.picture(row);
        let objects = || picture.objects.iter();
        let count = picture.objects.len();
        let integers =
            |of: fn(&Instance) -> i64| Value::array(&Vec::from_iter(objects().map(of)), &[count]);
        let start = values.len();
        for part in &self.parts {
            values.push(match part {
                Part::Image => bytes_value(bytes, || bytes.clone())?,
                Part::Boxes => {
                    let corners: Vec<_> = objects().flat_map(|object| object.corners).collect();
                    Value::array(&corners, &[count, 4])?
                }
                Part::Labels => integers(|object| object.category)?,
                Part::Crowds => integers(|object| object.is_crowd.into())?,
                Part::ImageId => Value::scalar(picture.id)?,
                Part::Masks => self.masks(picture)?,
                Part::Keypoints => {
                    self.keypoints.as_ref().expect("the field exists").of_image(picture.id)?
                }
            });
        }
        // Some converters leave the size out.
        let size = [picture.height, picture.width].map(|side| side as usize);
        let align = self.align.filter(|_| !size.contains(&0));
        align.map_or(Ok(()), |align| align(&self.schema, &mut values[start..], size))
    }
}
