//! Rejecting random geometric ops that would misalign fields which belong together.

use feedline_core::{Error, Result, Step};

use super::Edit;

/// Fails if an op is repeated for a second field, since each would pick its own random parameters.
pub fn check_alignment(edits: &[Edit]) -> Result<()> {
    let mut earlier: Vec<(&str, String)> = Vec::new();
    for stage in edits {
        let moves = match stage {
            Edit::Step(Step::Op(op)) => op.random_moves(false),
            Edit::Rename(names) => {
                for (_, field) in &mut earlier {
                    if let Some((_, new)) = names.iter().find(|(old, _)| **old == **field) {
                        *field = new.to_string();
                    }
                }
                continue;
            }
            _ => continue,
        };
        for (op, field) in moves.into_iter().filter_map(|(op, field)| Some((op, field?))) {
            if let Some((_, other)) = earlier.iter().find(|own| own.0 == op && own.1 != field) {
                return Err(Error::Argument(format!(
                    "{op}: one op for {other:?} and another for {field:?} use separate random \
                     parameters, which misaligns them; use one op with field=[{other:?}, {field:?}], \
                     or pass field=[{other:?}] and field=[{field:?}] for independent views"
                )));
            }
            earlier.push((op, field));
        }
    }
    Ok(())
}
