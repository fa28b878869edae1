//! Refusing a zip in which one dataset's pixels move at random, and what belongs with them does not.

use feedline_core::{Error, Kind, Result, Step};

use super::names;
use crate::dataset::Dataset;
use crate::pipeline::Edit;

const PIXELS: [Kind; 3] = [Kind::EncodedImage, Kind::Image, Kind::Frames];
const ANNOTATIONS: [Kind; 2] = [Kind::Mask, Kind::Boxes];

/// The name of its first op that moves pixels at random.
fn random_move(part: &Dataset) -> Option<&'static str> {
    let mut edits = part.pipeline.branches().flat_map(|branch| &branch.edits);
    edits.find_map(|edit| match edit {
        Edit::Step(Step::Op(op)) => op.random_moves(false).first().map(|(name, _)| *name),
        _ => None,
    })
}

fn holds(part: &Dataset, kinds: &[Kind]) -> bool {
    let source_schemas = part.pipeline.branches().map(|branch| branch.source.schema());
    let mut fields = source_schemas.chain([part.schema()]).flat_map(|schema| &schema.fields);
    fields.any(|field| kinds.contains(&field.kind))
}

/// Each part draws for itself, so a crop of the images would not be that of their masks.
pub fn refuse_separate_draws(parts: &[Dataset]) -> Result<()> {
    for (at, moved) in parts.iter().enumerate() {
        let Some(op) = random_move(moved) else { continue };
        for (_, other) in parts.iter().enumerate().filter(|(other_at, _)| *other_at != at) {
            let is_misaligned = match holds(other, &PIXELS) {
                true => names::belong_together(moved, other)?,
                false => holds(other, &ANNOTATIONS),
            };
            if is_misaligned {
                return Err(Error::Argument(format!(
                    "zip: {op} moves the pixels of {} with a draw of its own, which misaligns them \
                     with {}. Zip first, then map one op with field=[a, b], or one with field=[a] \
                     and one with field=[b] for independent views",
                    moved.schema(),
                    other.schema(),
                )));
            }
        }
    }
    Ok(())
}
