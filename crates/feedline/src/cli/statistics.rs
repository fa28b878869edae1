//! `feedline statistics`: the mean, deviation, range, classes and sizes of every field.

use std::fmt;

use super::ray::{Connect, Ray};
use super::{data, progress};
use crate::cli::{Outcome, write_each};
use crate::{FieldStatistics, Result, Statistics, StatisticsOptions};

/// Of channels and classes, the text shows this many.
const MAX_SHOWN: usize = 8;
const BAR: u64 = 30;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub data: data::Arguments,
    /// Describe only these fields
    #[arg(long, value_delimiter = ',')]
    fields: Option<Vec<String>>,
    /// The channels' axis in arrays of two or more axes, 0 or -1. By default it is guessed
    #[arg(long, allow_negative_numbers = true)]
    channel_axis: Option<i8>,
    #[command(flatten)]
    ray: Ray,
}

pub fn run(arguments: Arguments, connect: Connect<'_>) -> Result<Statistics> {
    let dataset = arguments.data.open(false)?;
    let mut options = options!(StatisticsOptions, arguments => fields, channel_axis);
    options.skip_bad = true;
    options.cluster = arguments.ray.cluster(connect, std::slice::from_ref(&dataset))?;
    progress::shown(&options.progress, || crate::statistics(&dataset, &options))
}

fn shortened(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(MAX_SHOWN).filter(|&more| more > 0);
    let more = more.map(|more| format!("and {more} more"));
    items.take(MAX_SHOWN).chain(more).collect::<Vec<_>>().join(", ")
}

fn number(figure: &Option<f64>) -> String {
    match *figure {
        None => "none".into(),
        Some(number) if number.fract() == 0.0 && number.abs() < 1e15 => number.to_string(),
        Some(number) if (1e-3..1e15).contains(&number.abs()) => format!("{number:.4}"),
        Some(number) => format!("{number:.3e}"),
    }
}

fn write_field(f: &mut dyn fmt::Write, field: &FieldStatistics) -> fmt::Result {
    let FieldStatistics { name, mean, std, min, max, .. } = field;
    let scale = if field.scale == 1.0 { "" } else { " (pixels on the scale from 0 to 1)" };
    writeln!(f, "{name}{scale}")?;
    for (title, figures) in [("mean", mean), ("std", std), ("min", min), ("max", max)] {
        if !figures.is_empty() {
            writeln!(f, "  {title:11}{}", shortened(figures.iter().map(number)))?;
        }
    }
    for (title, count) in [("missing", field.missing), ("not finite", field.not_finite)] {
        if count > 0 {
            writeln!(f, "  {title:11}{count}")?;
        }
    }
    if let Some(mut counts) = field.counts.clone().filter(|counts| !counts.is_empty()) {
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let most = counts[0].1;
        let least = counts[counts.len() - 1].1;
        let shown = shortened(counts.iter().map(|(class, count)| format!("{class}: {count}")));
        writeln!(f, "  classes    {}, with {least} to {most} samples each: {shown}", counts.len())?;
    }
    for (title, sizes) in &field.sizes {
        if sizes.min == sizes.max {
            writeln!(f, "  {title:11}{}", sizes.min)?;
            continue;
        }
        writeln!(f, "  {title:11}{} to {}, mean {:.1}", sizes.min, sizes.max, sizes.mean)?;
        let tallest = sizes.histogram.iter().map(|bin| bin[2]).max().unwrap_or(1);
        for &[from, to, count] in &sizes.histogram {
            let bar = "#".repeat((count * BAR).div_ceil(tallest) as usize);
            writeln!(f, "  {:>20} {count:>10} {bar}", format!("{from}-{to}"))?;
        }
    }
    Ok(())
}

impl Outcome for Statistics {
    fn has_problems(&self) -> bool {
        self.skipped > 0
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let Statistics { samples, skipped, reasons, fields, .. } = self;
        fields.iter().try_for_each(|field| write_field(f, field))?;
        write_each(f, "bad  ", reasons)?;
        writeln!(f, "{samples} samples are described, and {skipped} bad ones left out")
    }
}
