//! A COCO file's annotations, by image.

use std::collections::HashMap;

use feedline_core::Fault;
use serde::de::{DeserializeOwned, Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;

use super::shapes::{Compact, Shape};

#[derive(Serialize, Deserialize)]
pub struct Index {
    /// In ascending id order, as in torchvision.
    pub pictures: Vec<ImageEntry>,
    pub categories: Vec<(i64, String)>,
    /// How many annotations refer to no listed image.
    pub orphans: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ImageEntry {
    pub id: i64,
    pub file: String,
    pub height: u32,
    pub width: u32,
    pub objects: Vec<Instance>,
}

#[derive(Serialize, Deserialize)]
pub struct Instance {
    pub corners: [f32; 4],
    pub category: i64,
    pub is_crowd: bool,
    pub shape: Shape,
}

#[derive(Deserialize)]
struct File<S> {
    images: Vec<Image>,
    /// A test set has none.
    #[serde(default = "Vec::new")]
    annotations: Vec<Annotation<S>>,
    #[serde(default)]
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Image {
    #[serde(deserialize_with = "any_id")]
    id: i64,
    file_name: String,
    #[serde(default)]
    height: f64,
    #[serde(default)]
    width: f64,
}

#[derive(Deserialize)]
struct Annotation<S> {
    #[serde(deserialize_with = "any_id")]
    image_id: i64,
    #[serde(deserialize_with = "any_id")]
    category_id: i64,
    /// Left, top, width and height.
    bbox: [f64; 4],
    iscrowd: Option<Flag>,
    segmentation: Option<S>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "0 or 1 for iscrowd")]
enum Flag {
    Number(f64),
    Word(bool),
}

#[derive(Deserialize)]
struct Category {
    #[serde(deserialize_with = "any_id")]
    id: i64,
    name: Option<String>,
}

/// Converters also write 7 as `7.0` or `"7"`.
pub fn any_id<'de, D: Deserializer<'de>>(from: D) -> Result<i64, D::Error> {
    let given = Json::deserialize(from)?;
    let whole = given.as_f64().filter(|id| id.fract() == 0.0 && id.abs() < 9e15);
    let id = given.as_i64().or(whole.map(|id| id as i64)).or_else(|| given.as_str()?.parse().ok());
    id.ok_or_else(|| D::Error::custom(format!("the id {given} is not an integer")))
}

pub fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
        .map_err(|error| Fault::bad_data(format!("it is not COCO's JSON in UTF-8: {error}")))
}

impl Index {
    pub fn parse(json: &[u8], has_masks: bool) -> Result<Self, Fault> {
        match has_masks {
            true => Self::of(json, |Compact(shape)| shape),
            false => Self::of(json, |IgnoredAny| Shape::Missing),
        }
    }

    /// Whether all boxes are fractions of their image's size. A centre plus a size may reach 2.
    pub fn has_normalized_boxes(&self) -> bool {
        let objects = self.pictures.iter().flat_map(|picture| &picture.objects);
        let mut sides = objects.flat_map(|object| object.corners);
        sides.clone().all(|side| side <= 2.0) && sides.any(|side| side > 0.0 && side.fract() != 0.0)
    }

    fn of<S: DeserializeOwned>(json: &[u8], shape_of: fn(S) -> Shape) -> Result<Self, Fault> {
        let mut file: File<S> = parse_json(json)?;
        file.images.sort_by_key(|image| image.id);
        if let Some(pair) = file.images.windows(2).find(|pair| pair[0].id == pair[1].id) {
            return Err(Fault::bad_data(format!("two images have the id {}", pair[0].id)));
        }
        let rows: HashMap<i64, usize> = file.images.iter().map(|image| image.id).zip(0..).collect();
        let picture = |Image { id, file_name, height, width }| ImageEntry {
            id,
            file: file_name.replace('\\', "/"),
            height: height as u32,
            width: width as u32,
            objects: Vec::new(),
        };
        let mut pictures = file.images.into_iter().map(picture).collect::<Vec<_>>();
        let mut orphans = 0;
        for Annotation { image_id, category_id, bbox, iscrowd, segmentation } in file.annotations {
            let Some(&row) = rows.get(&image_id) else {
                orphans += 1;
                continue;
            };
            let [left, top, width, height] = bbox.map(|number| number as f32);
            pictures[row].objects.push(Instance {
                corners: [left, top, left + width, top + height],
                category: category_id,
                is_crowd: matches!(iscrowd, Some(Flag::Number(1.0..) | Flag::Word(true))),
                shape: segmentation.map_or(Shape::Missing, shape_of),
            });
        }
        let named = |category: Category| (category.id, category.name.unwrap_or_default());
        Ok(Self { pictures, categories: file.categories.into_iter().map(named).collect(), orphans })
    }
}
