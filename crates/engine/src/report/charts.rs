//! The page's charts, as SVG.

use std::fmt::Write;

use feedline_core::units::{format_number, format_seconds};

use super::verdict::percent;
use crate::measure::{Point, Tally, Times};

const MOST_COLUMNS: f64 = 120.0;
/// A column spans at least so many batches, or single waits would look like a rhythm.
const LEAST_BATCHES: f64 = 2.0;
const BINS_PER_DECADE: f64 = 10.0;
const LEFT: f64 = 56.0;

/// A round step that cuts `range` into no more than `most` parts.
fn round_step(range: f64, most: f64) -> f64 {
    let power = 10f64.powf((range / most).log10().floor());
    [1.0, 2.0, 5.0, 10.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| range / step <= most)
        .unwrap_or(range)
}

fn rule(svg: &mut String, right: f64, y: f64, label: &str) {
    let _ = write!(
        svg,
        r#"<line x1="{LEFT}" x2="{right}" y1="{y:.1}" y2="{y:.1}"/><text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
        LEFT - 6.0,
        y + 4.0
    );
}

fn tick(svg: &mut String, x: f64, y: f64, label: &str) {
    let _ = write!(svg, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#);
}

fn bar(
    svg: &mut String,
    class: &str,
    (left, right): (f64, f64),
    (top, bottom): (f64, f64),
    title: &str,
) {
    let (width, height) = ((right - left - 1.0).max(0.5), bottom - top);
    let _ = write!(
        svg,
        r#"<rect class="{class}" x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}"><title>{title}</title></rect>"#
    );
}

fn curve(svg: &mut String, class: &str, points: impl Iterator<Item = (f64, f64)>) {
    let points: String = points.map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
    let _ = write!(svg, r#"<polyline class="{class}" points="{points}"/>"#);
}

/// The loop's waits above its rate, over the time within passes. The last point is the present.
pub fn timeline(points: &[Point]) -> String {
    const RIGHT: f64 = 1100.0;
    let Some(end) = points.last().map(|last| last.tally.seconds).filter(|&end| end > 0.0) else {
        return String::new();
    };
    let (mut columns, mut start) = (Vec::new(), Tally::default());
    for (number, point) in points.iter().enumerate() {
        let part = point.tally.since(&start);
        let is_enough = part.seconds >= end / MOST_COLUMNS && part.batches >= LEAST_BATCHES;
        if is_enough || number + 1 == points.len() && part.batches > 0.0 {
            columns.push((start.seconds, part, point));
            start = point.tally.clone();
        }
    }
    let x = |seconds: f64| LEFT + (RIGHT - LEFT) * seconds / end;
    let (mut svg, waits) = (String::new(), |share: f64| 100.0 - 90.0 * share);
    [0.0, 0.5, 1.0]
        .into_iter()
        .for_each(|share| rule(&mut svg, RIGHT, waits(share), &percent(share)));
    let mut rates: Vec<f64> = columns.iter().map(|(_, part, _)| part.rate()).collect();
    rates.sort_by(f64::total_cmp);
    // A burst of batches that were ready must not flatten the rest.
    let highest = rates[rates.len() - 1].min(2.0 * rates[rates.len() * 9 / 10]).max(1e-3);
    let step = round_step(highest, 3.0);
    let top = step * (highest / step).ceil();
    let rate = |rate: f64| 185.0 - 60.0 * (rate / top).min(1.0);
    for level in (0..=(top / step).round() as usize).map(|count| count as f64 * step) {
        let label = if top >= 1e6 {
            format!("{}M", format_number(level / 1e6))
        } else {
            format_number(level)
        };
        rule(&mut svg, RIGHT, rate(level), &label);
    }
    for (from, part, point) in &columns {
        let title = format!(
            "at {}: waited {}, {} samples/s, {} workers, {} batches ready",
            format_seconds(*from),
            percent(part.stalled_share()),
            format_number(part.rate()),
            point.levels.workers,
            format_number(part.ready / part.batches)
        );
        bar(
            &mut svg,
            "wait",
            (x(*from), x(from + part.seconds)),
            (waits(part.stalled_share()), waits(0.0)),
            &title,
        );
    }
    let level = |(from, part, _): &(f64, Tally, _)| {
        [*from, from + part.seconds].map(|time| (x(time), rate(part.rate())))
    };
    curve(&mut svg, "rate", columns.iter().flat_map(level));
    curve(
        &mut svg,
        "gpu",
        columns
            .iter()
            .filter_map(|(_, _, point)| Some((x(point.tally.seconds), waits(point.gpu?)))),
    );
    let unit = if end >= 36_000.0 {
        3600.0
    } else if end >= 600.0 {
        60.0
    } else {
        1.0
    };
    let step = unit * round_step(end / unit, 10.0);
    (1..=(end / step) as usize)
        .map(|count| count as f64 * step)
        .for_each(|time| tick(&mut svg, x(time), 202.0, &format_seconds(time)));
    format!(
        r#"<svg id="timeline" viewBox="0 0 1120 208" role="img" aria-label="Waits and rate over time">{svg}</svg>"#
    )
}

/// How many samples took how long. Both axes are logarithmic, so that a few slow ones show.
pub fn spread(times: &Times) -> String {
    const RIGHT: f64 = 510.0;
    const BOTTOM: f64 = 170.0;
    let bin = |time: f64| (time.max(1e-9).log10() * BINS_PER_DECADE).floor() as i32;
    let mut bins = std::collections::BTreeMap::<i32, u64>::new();
    times.each().for_each(|(time, count)| *bins.entry(bin(time)).or_default() += count);
    let (Some(first), Some(last), Some(most)) =
        (bins.keys().next(), bins.keys().last(), bins.values().max())
    else {
        return String::new();
    };
    let [low, high] = [first, last].map(|bin| bin.div_euclid(BINS_PER_DECADE as i32));
    let x =
        |decade: f64| LEFT + (RIGHT - LEFT) * (decade - f64::from(low)) / f64::from(high + 1 - low);
    let decades = most.ilog10() + 1;
    // Half a decade below one, so that a single sample has a bar.
    let y = |count: f64| BOTTOM - 145.0 * (count.log10() + 0.5) / (f64::from(decades) + 0.5);
    let mut svg = String::new();
    for count in
        (0..=decades).step_by(decades.div_ceil(5) as usize).map(|power| 10f64.powi(power as i32))
    {
        rule(
            &mut svg,
            RIGHT,
            y(count),
            &if count < 1e6 { format_number(count) } else { format!("{count:e}") },
        );
    }
    for (&bin, &count) in &bins {
        let [from, to] = [bin, bin + 1].map(|bin| f64::from(bin) / BINS_PER_DECADE);
        let [shortest, longest] = [from, to].map(|decade| format_seconds(10f64.powf(decade)));
        let title = format!("{} samples took {shortest} to {longest}", format_number(count as f64));
        bar(&mut svg, "work", (x(from), x(to)), (y(count as f64), BOTTOM), &title);
    }
    (low..=high + 1).for_each(|decade| {
        tick(&mut svg, x(decade.into()), BOTTOM + 16.0, &format_seconds(10f64.powi(decade)))
    });
    format!(
        r#"<svg id="spread" viewBox="0 14 535 178" role="img" aria-label="The spread of sample times">{svg}</svg>"#
    )
}
