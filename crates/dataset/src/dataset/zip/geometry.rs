//! Rejecting a zip in which a random geometric op would misalign one dataset with another.

use feedline_core::{Error, Kind, Result};

use super::names;
use crate::Dataset;

const PIXELS: [Kind; 3] = [Kind::EncodedImage, Kind::Image, Kind::Frames];
const ANNOTATIONS: [Kind; 2] = [Kind::Mask, Kind::Boxes];

/// The name of its first random geometric op.
fn random_move(part: &Dataset) -> Option<&'static str> {
    let mut ops = part.pipeline.branches().flat_map(|branch| branch.ops());
    ops.find_map(|op| op.random_moves(false).first().map(|(name, _)| *name))
}

fn has_any(part: &Dataset, kinds: &[Kind]) -> bool {
    let source_schemas = part.each_source().map(|source| source.schema());
    let mut fields = source_schemas.chain([part.schema()]).flat_map(|schema| &schema.fields);
    fields.any(|field| kinds.contains(&field.kind))
}

/// Each part has its own random parameters, so a crop of the images would not match that of their
/// masks.
pub fn check_alignment(parts: &[Dataset]) -> Result<()> {
    for (at, moved) in parts.iter().enumerate() {
        let Some(op) = random_move(moved) else { continue };
        for (_, other) in parts.iter().enumerate().filter(|(other_at, _)| *other_at != at) {
            let is_misaligned = match has_any(other, &PIXELS) {
                true => names::belong_together(moved, other)?,
                false => has_any(other, &ANNOTATIONS),
            };
            if is_misaligned {
                return Err(Error::Argument(format!(
                    "zip: {op} moves the pixels of {} with its own random parameters, which \
                     misaligns them with {}. Zip first, then map one op with field=[a, b], or one \
                     with field=[a] and one with field=[b] for independent views",
                    moved.schema(),
                    other.schema(),
                )));
            }
        }
    }
    Ok(())
}
