//! Refuses random geometric ops that would take fields apart which belong together.

use feedline_core::{Error, Result, Step};

use super::Edit;

/// Refuses one op that is repeated for a second field, since each would make its own draw.
pub fn refuse_separate_draws(edits: &[Edit]) -> Result<()> {
    let mut earlier: Vec<(&str, String)> = Vec::new();
    for edit in edits {
        let moves = match edit {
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
                    "{op}: one op for {other:?} and another for {field:?} make separate draws, \
                     which misaligns them; use one op with field=[{other:?}, {field:?}], or pass \
                     field=[{other:?}] and field=[{field:?}] for independent views"
                )));
            }
            earlier.push((op, field));
        }
    }
    Ok(())
}
