//! The keypoints of a COCO file's annotations.

use std::collections::HashMap;

use feedline_core::{Fault, Result, Value};
use serde::{Deserialize, Serialize};

use super::index::{any_id, parse_json};

#[derive(Serialize, Deserialize)]
pub struct Keypoints {
    /// The maximum number of keypoints per object.
    pub count: usize,
    /// By image id, each object's x, y and visibility in turn. Objects are in the file's order.
    by_image: HashMap<i64, Vec<Vec<f32>>>,
}

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    annotations: Vec<Annotation>,
}

#[derive(Deserialize)]
struct Annotation {
    #[serde(deserialize_with = "any_id")]
    image_id: i64,
    keypoints: Option<Vec<f32>>,
}

impl Keypoints {
    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
        let mut all = Self { count: 0, by_image: HashMap::new() };
        for Annotation { image_id, keypoints } in parse_json::<File>(json)?.annotations {
            let numbers = keypoints.unwrap_or_default();
            if numbers.len() % 3 != 0 {
                return Err(Fault::bad_data(format!(
                    "the keypoints of an object of image {image_id} are not triples of x, y and visibility"
                )));
            }
            all.count = all.count.max(numbers.len() / 3);
            all.by_image.entry(image_id).or_default().push(numbers);
        }
        Ok(all)
    }

    /// Objects × keypoints × 3. A keypoint that an object lacks is zeros, as an unlabelled one is.
    pub fn of_image(&self, id: i64) -> Result<Value> {
        let objects = self.by_image.get(&id).map_or(&[][..], Vec::as_slice);
        let mut numbers = vec![0.0f32; objects.len() * self.count * 3];
        for (row, object) in numbers.chunks_exact_mut(self.count * 3).zip(objects) {
            row[..object.len()].copy_from_slice(object);
        }
        Value::array(&numbers, &[objects.len(), self.count, 3])
    }
}
