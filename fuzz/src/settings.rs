//! Settings, checkpoints and server responses.

use std::sync::LazyLock;

use feedline::{Array, Dataset, Loader, LoaderOptions, Partitioning, Selection, State};
use feedline_core::units::{parse_bytes, parse_duration};
use feedline_io::packed::Condition;
use feedline_sql::fuzzing::{read_sql_row, read_sql_url};

use crate::scratch::{emptied, write};

/// `seeds.py` makes its states and records from the same.
static NUMBERS: LazyLock<Dataset> = LazyLock::new(|| {
    let numbers = Array::from_vec((0..20i64).collect(), &[20]).unwrap();
    feedline::from_arrays([("n", numbers.into())]).unwrap()
});

fn loader_options(choice: usize) -> LoaderOptions {
    let mut options = LoaderOptions::new(4);
    options.workers = Some(0);
    options.memory = Some(1 << 20);
    options.shuffle = true.into();
    options.in_order = choice % 2 == 1;
    options
}

fn finish_epoch(mut loader: Loader) -> feedline::Result<()> {
    loader.iter().try_for_each(|batch| batch.map(drop))?;
    let state = loader.state();
    State::from_json(&state.to_json()).expect("a loader's own state can be read");
    Ok(())
}

fn resume(choice: usize, text: &str) -> feedline::Result<()> {
    let state = State::from_json(text)?;
    let mut loader = Loader::new(&NUMBERS, &loader_options(choice))?;
    loader.load_state(&state).and_then(|()| finish_epoch(loader))
}

fn replay(choice: usize, bytes: &[u8]) -> feedline::Result<()> {
    let mut options = loader_options(choice);
    options.replay = Some(write(emptied().join("record.jsonl"), bytes));
    Loader::new(&NUMBERS, &options).and_then(finish_epoch)
}

fn select(bytes: &[u8]) -> feedline::Result<Dataset> {
    let path = write(emptied().join("selection.json"), bytes);
    Selection::read(path, &Default::default())?.apply(&NUMBERS)
}

pub fn check(choice: usize, bytes: &[u8]) {
    crate::scratch::root();
    let text = &String::from_utf8_lossy(bytes);
    let rest = choice / 8;
    match choice % 8 {
        0 => drop((parse_bytes(text), parse_duration(text), text.parse::<Partitioning>())),
        1 => drop(text.parse::<Condition>().and_then(|own| own.fitted(NUMBERS.schema()))),
        2 if rest.is_multiple_of(2) => {
            feedline_core::redact_url(text);
            drop(feedline_store::expand(text, &mut Vec::new()));
        }
        2 => read_sql_url(text),
        3 => {
            if let Some((oid, row)) = bytes.split_first_chunk() {
                read_sql_row(u16::from_be_bytes(*oid).into(), row);
            }
        }
        4 => {
            feedline_store::fuzz_parsers(text);
            feedline_report::embedded_json(text);
            drop(feedline_report::response(bytes, Vec::new));
        }
        5 => drop(resume(rest, text)),
        6 => drop(replay(rest, bytes)),
        _ => drop(select(bytes)),
    }
}
