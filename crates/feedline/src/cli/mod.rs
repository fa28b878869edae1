//! The command line, which the Rust binary and the wheel's script share.

/// Takes the place of the standard macro in all commands, so that no warning or error can bring a
/// name from the data to the terminal unescaped.
macro_rules! eprintln {
    ($($arguments:tt)*) => {
        std::eprintln!("{}", feedline_core::units::printable(&format!($($arguments)*)))
    };
}

/// `options!(Type, arguments => a, b)` is a default `Type` with those fields of `arguments`.
macro_rules! options {
    ($type:ty, $arguments:expr => $($field:ident),+ $(,)?) => {{
        let mut options = <$type>::default();
        $(options.$field = $arguments.$field;)+
        options
    }};
}

mod accelerator;
mod bench;
mod cache;
mod check;
mod data;
mod dedup;
mod doctor;
mod inspect;
mod maintenance;
mod pack;
pub mod progress;
mod ray;
mod report;
mod statistics;
mod warm;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use feedline_core::redact_url;
use feedline_core::units::printable;

pub use self::ray::Connect;
use crate::{Dataset, Error};

const SUCCESS: u8 = 0;
const PROBLEMS_IN_DATA: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

/// Look at training data, prepare it, manage its cache, and find what slows its loading.
///
/// Exits with 0 on success, 1 if the data has problems, and 2 if the command could not run.
#[derive(Parser)]
#[command(name = "feedline", bin_name = "feedline", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show a dataset's format, count, schema, size and classes
    Inspect(data::Arguments),
    /// Read and decode every sample, and list each bad or odd one
    Check(data::Arguments),
    /// Compute each field's mean, deviation, range, classes and sizes over all samples
    Statistics(statistics::Arguments),
    /// Write a dataset as shards under a manifest, or append to such a dataset
    Pack(pack::Arguments),
    /// Give a packed dataset another number of shards, or even them out
    Reshard(maintenance::Reshard),
    /// Check every file of a packed dataset, and repair it from mirrors or parity
    Verify(maintenance::Verify),
    /// Remove a packed dataset's old revisions
    Gc(maintenance::Gc),
    /// Find the samples that repeat others, and write a selection without them
    Dedup(dedup::Arguments),
    /// List, fill or empty the cache on disk
    Cache(cache::Arguments),
    /// Run a pipeline against a simulated accelerator, and report its bottleneck and what it needs
    Doctor(doctor::Arguments),
    /// Merge the reports of a job's ranks, and name the slowest rank and shard
    Report(report::Arguments),
    /// Measure a part of the machine
    Bench(bench::Arguments),
}

/// A command's result, which is printed as JSON or as text.
trait Outcome: serde::Serialize {
    fn write(&self, f: &mut dyn std::fmt::Write) -> std::fmt::Result;

    fn has_problems(&self) -> bool {
        false
    }
}

/// Runs the command in `arguments`, the first of which is the program, and returns its exit code.
pub fn run(arguments: impl IntoIterator<Item = OsString>, connect: Connect<'_>) -> u8 {
    let arguments: Vec<OsString> = arguments.into_iter().collect();
    let Arguments { command, json } = match Arguments::try_parse_from(&arguments) {
        Ok(arguments) => arguments,
        Err(error) => {
            // The message quotes arguments, which a shell's glob may have taken from file names.
            let is_plain = |text: &str| printable(text) == text;
            let message = without_secrets(&error, &arguments);
            if message == error.to_string()
                && arguments.iter().all(|own| is_plain(&own.to_string_lossy()))
            {
                let _ = error.print();
            } else {
                eprintln!("{}", message.trim_end());
            }
            return if error.use_stderr() { COULD_NOT_RUN } else { SUCCESS };
        }
    };
    match command {
        Command::Inspect(data) => finish(inspect::run(data), json),
        Command::Check(data) => finish(check::run(data), json),
        Command::Statistics(arguments) => finish(statistics::run(arguments, connect), json),
        Command::Pack(arguments) => finish(pack::run(arguments, connect), json),
        Command::Reshard(arguments) => finish(arguments.run(connect), json),
        Command::Verify(arguments) => finish(arguments.run(connect), json),
        Command::Gc(arguments) => finish(arguments.run(), json),
        Command::Dedup(arguments) => finish(dedup::run(arguments, connect), json),
        Command::Cache(arguments) => cache::run(arguments, json),
        Command::Doctor(arguments) => finish(doctor::run(arguments), json),
        Command::Report(arguments) => finish(report::run(arguments), json),
        Command::Bench(arguments) => bench::run(arguments, json),
    }
}

/// The parser's message, which quotes arguments, without the logins and queries of their URLs.
fn without_secrets(error: &clap::Error, arguments: &[OsString]) -> String {
    let mut message = error.to_string();
    for argument in arguments {
        let argument = argument.to_string_lossy();
        // Of `--name=value`, only the value is quoted.
        let value = argument.split_once('=').map(|(_, value)| value);
        for text in [&*argument].into_iter().chain(value) {
            message = message.replace(text, &redact_url(text));
        }
    }
    message
}

/// The datasets that such a command opens, for a task runner on another machine.
pub fn datasets(arguments: impl IntoIterator<Item = OsString>) -> crate::Result<Vec<Dataset>> {
    let arguments: Vec<OsString> = arguments.into_iter().collect();
    let parsed = Arguments::try_parse_from(&arguments);
    let open = |data: &data::Arguments| data.clone().open(false);
    match parsed.map_err(|error| Error::Argument(without_secrets(&error, &arguments)))?.command {
        Command::Statistics(arguments) => Ok(vec![open(&arguments.data)?]),
        Command::Pack(arguments) => Ok(vec![open(&arguments.data)?.map(arguments.output.op)?]),
        Command::Dedup(arguments) => arguments.sources().iter().map(open).collect(),
        _ => Ok(Vec::new()),
    }
}

fn finish(result: crate::Result<impl Outcome>, json: bool) -> u8 {
    let report = match result {
        Ok(report) => report,
        Err(error) => return fail(error, json),
    };
    let mut text = String::new();
    if json {
        text = format!("{:#}", serde_json::json!(report));
    } else {
        report.write(&mut text).expect("a string accepts any text");
    }
    print(text);
    if report.has_problems() { PROBLEMS_IN_DATA } else { SUCCESS }
}

fn fail(error: Error, json: bool) -> u8 {
    eprintln!("error: {error}");
    if json {
        print(serde_json::json!({"error": error.to_string()}).to_string());
    }
    match error {
        Error::Sample(error) if error.bad_data => PROBLEMS_IN_DATA,
        _ => COULD_NOT_RUN,
    }
}

/// The line for the tasks that an interrupted run had done, if there were any.
fn write_resumed(f: &mut dyn std::fmt::Write, tasks: u64) -> std::fmt::Result {
    if tasks > 0 { writeln!(f, "an interrupted run had done {tasks} tasks") } else { Ok(()) }
}

fn write_each(f: &mut dyn std::fmt::Write, title: &str, lines: &[String]) -> std::fmt::Result {
    lines.iter().try_for_each(|line| writeln!(f, "{title}{line}"))
}

/// `rows` under `titles`, in columns.
fn write_table<const N: usize>(
    f: &mut dyn std::fmt::Write,
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> std::fmt::Result {
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        writeln!(f, "{}", cells.collect::<String>().trim_end())
    })
}

/// All results go through this, so that no name in the data can control the terminal. Unlike
/// `println!`, it does not panic when the reader has left, as `head` does.
fn print(text: String) {
    let _ = writeln!(io::stdout(), "{}", printable(text.trim_end()));
}
