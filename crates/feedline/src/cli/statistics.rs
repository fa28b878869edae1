//! `feedline statistics`: the mean, deviation, range, classes and sizes of every field.

use std::fmt;

use super::ray::{Connect, Ray};
use super::{data, progress};
use crate::{FieldStatistics, Result, Statistics, StatisticsOptions};

/// Of channels and classes, the text shows so many.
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

#[derive(serde::Serialize)]
pub struct Report(Statistics);

pub fn run(
    Arguments { data, fields, channel_axis, ray }: Arguments,
    connect: Connect<'_>,
) -> Result<Report> {
    let dataset = data.open(false)?;
    let mut options = StatisticsOptions::default();
    (options.fields, options.skip_bad) = (fields, true);
    options.channel_axis = channel_axis;
    options.elsewhere = ray.elsewhere(connect, std::slice::from_ref(&dataset))?;
    progress::shown(&options.progress, || crate::statistics(&dataset, &options)).map(Report)
}

impl super::Report for Report {
    fn has_problems(&self) -> bool {
        self.0.skipped > 0
    }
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

fn write_field(f: &mut fmt::Formatter<'_>, field: &FieldStatistics) -> fmt::Result {
    let FieldStatistics { name, mean, std, min, max, .. } = field;
    writeln!(
        f,
        "{name}{}",
        if field.scale == 1.0 { "" } else { " (pixels on the scale from 0 to 1)" }
    )?;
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
        writeln!(
            f,
            "  {:11}{}, with {least} to {most} samples each: {shown}",
            "classes",
            counts.len()
        )?;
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

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Statistics { samples, skipped, reasons, fields, .. } = &self.0;
        fields.iter().try_for_each(|field| write_field(f, field))?;
        reasons.iter().try_for_each(|reason| writeln!(f, "bad  {reason}"))?;
        writeln!(f, "{samples} samples are described, and {skipped} bad ones left out")
    }
}
