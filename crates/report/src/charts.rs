//! The SVG charts of the HTML report.

use feedline_core::units::{format_number, format_seconds};
use feedline_telemetry::{Counters, DurationHistogram, Point};
use maud::{Markup, html};

use crate::diagnosis::percent;

const MAX_COLUMNS: f64 = 120.0;
/// A column spans at least this many batches. Otherwise single waits would look periodic.
const MIN_BATCHES: f64 = 2.0;
const BINS_PER_DECADE: f64 = 10.0;
const LEFT: f64 = 56.0;

/// A round tick interval that divides `range` into at most `max_ticks` parts.
fn tick_interval(range: f64, max_ticks: f64) -> f64 {
    let power = 10f64.powf((range / max_ticks).log10().floor());
    let mut intervals = [1.0, 2.0, 5.0, 10.0].into_iter().map(|factor| factor * power);
    intervals.find(|interval| range / interval <= max_ticks).unwrap_or(range)
}

fn coordinate(value: f64) -> String {
    format!("{value:.1}")
}

fn grid_line(right: f64, y: f64, label: &str) -> Markup {
    html! {
        line x1=(LEFT) x2=(right) y1=(coordinate(y)) y2=(coordinate(y)) {}
        text x=(LEFT - 6.0) y=(coordinate(y + 4.0)) text-anchor="end" { (label) }
    }
}

fn tick(x: f64, y: f64, label: &str) -> Markup {
    html! { text x=(coordinate(x)) y=(y) text-anchor="middle" { (label) } }
}

fn bar(class: &str, (left, right): (f64, f64), (top, bottom): (f64, f64), title: &str) -> Markup {
    let width = coordinate((right - left - 1.0).max(0.5));
    let height = coordinate(bottom - top);
    html! {
        rect class=(class) x=(coordinate(left)) y=(coordinate(top)) width=(width) height=(height) {
            title { (title) }
        }
    }
}

fn curve(class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
    let points: String = points.map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
    html! { polyline class=(class) points=(points) {} }
}

/// Plots the training loop's data wait above its throughput. The last point is the present.
///
/// Returns `None` until there has been a batch.
pub fn timeline(points: &[Point]) -> Option<Markup> {
    const RIGHT: f64 = 1100.0;
    let end = points.last().map(|last| last.counters.seconds).filter(|&end| end > 0.0)?;
    let mut columns = Vec::new();
    let mut start = Counters::default();
    for (number, point) in points.iter().enumerate() {
        let part = point.counters.since(&start);
        let is_enough = part.seconds >= end / MAX_COLUMNS && part.batches >= MIN_BATCHES;
        if is_enough || number + 1 == points.len() && part.batches > 0.0 {
            columns.push((start.seconds, part, point));
            start = point.counters.clone();
        }
    }
    let x = |seconds: f64| LEFT + (RIGHT - LEFT) * seconds / end;
    let wait_y = |share: f64| 100.0 - 90.0 * share;
    let mut rates: Vec<f64> = columns.iter().map(|(_, part, _)| part.rate()).collect();
    rates.sort_by(f64::total_cmp);
    // A burst of prefetched batches must not flatten the rest of the curve.
    let max_rate = rates.last()?.min(2.0 * rates[rates.len() * 9 / 10]).max(1e-3);
    let rate_interval = tick_interval(max_rate, 3.0);
    let top = rate_interval * (max_rate / rate_interval).ceil();
    let rate_y = |rate: f64| 185.0 - 60.0 * (rate / top).min(1.0);
    let rate_label = |rate: f64| match top >= 1e6 {
        true => format!("{}M", format_number(rate / 1e6)),
        false => format_number(rate),
    };
    let rate_points = columns.iter().flat_map(|(from, part, _)| {
        [*from, from + part.seconds].map(|time| (x(time), rate_y(part.rate())))
    });
    let gpu_points = columns
        .iter()
        .filter_map(|(_, _, point)| Some((x(point.counters.seconds), wait_y(point.gpu?))));
    let time_unit = match end {
        36_000.0.. => 3600.0,
        600.0.. => 60.0,
        _ => 1.0,
    };
    let time_interval = time_unit * tick_interval(end / time_unit, 10.0);
    Some(html! {
        svg #timeline viewBox="0 0 1120 208" role="img" aria-label="Data wait and throughput" {
            @for share in [0.0, 0.5, 1.0] {
                (grid_line(RIGHT, wait_y(share), &percent(share)))
            }
            @for count in 0..=(top / rate_interval).round() as u32 {
                @let rate = f64::from(count) * rate_interval;
                (grid_line(RIGHT, rate_y(rate), &rate_label(rate)))
            }
            @for (from, part, point) in &columns {
                @let title = format!(
                    "at {}: waited {}, {} samples/s, {} workers, {} batches ready",
                    format_seconds(*from),
                    percent(part.stalled_share()),
                    format_number(part.rate()),
                    point.levels.workers,
                    format_number(part.ready / part.batches)
                );
                @let span = (x(*from), x(from + part.seconds));
                (bar("wait", span, (wait_y(part.stalled_share()), wait_y(0.0)), &title))
            }
            (curve("rate", rate_points))
            (curve("gpu", gpu_points))
            @for count in 1..=(end / time_interval) as u32 {
                @let time = f64::from(count) * time_interval;
                (tick(x(time), 202.0, &format_seconds(time)))
            }
        }
    })
}

/// Plots a histogram of sample latencies. Both axes are logarithmic, so that outliers are visible.
pub fn latency_histogram(times: &DurationHistogram) -> Option<Markup> {
    const RIGHT: f64 = 510.0;
    const BOTTOM: f64 = 170.0;
    let mut bins = std::collections::BTreeMap::<i32, u64>::new();
    for (time, count) in times.recorded() {
        let bin = (time.max(1e-9).log10() * BINS_PER_DECADE).floor() as i32;
        *bins.entry(bin).or_default() += count;
    }
    let low = bins.keys().next()?.div_euclid(BINS_PER_DECADE as i32);
    let high = bins.keys().last()?.div_euclid(BINS_PER_DECADE as i32) + 1;
    let x = |decade: f64| LEFT + (RIGHT - LEFT) * (decade - f64::from(low)) / f64::from(high - low);
    let decades = bins.values().max()?.ilog10() + 1;
    // The axis starts half a decade below one, so that a single sample has a bar.
    let y = |count: f64| BOTTOM - 145.0 * (count.log10() + 0.5) / (f64::from(decades) + 0.5);
    Some(html! {
        svg #latency viewBox="0 14 535 178" role="img" aria-label="Sample latency" {
            @for power in (0..=decades).step_by(decades.div_ceil(5) as usize) {
                @let count = 10f64.powi(power as i32);
                @let label = if count < 1e6 { format_number(count) } else { format!("{count:e}") };
                (grid_line(RIGHT, y(count), &label))
            }
            @for (&bin, &count) in &bins {
                @let [from, to] = [bin, bin + 1].map(|bin| f64::from(bin) / BINS_PER_DECADE);
                @let [min, max] = [from, to].map(|decade| format_seconds(10f64.powf(decade)));
                @let title = format!("{} samples took {min} to {max}", format_number(count as f64));
                (bar("work", (x(from), x(to)), (y(count as f64), BOTTOM), &title))
            }
            @for decade in low..=high {
                (tick(x(decade.into()), BOTTOM + 16.0, &format_seconds(10f64.powi(decade))))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use feedline_telemetry::Levels;

    use super::*;

    fn point(seconds: f64, batches: f64) -> Point {
        let counters = Counters { seconds, batches, samples: 8.0 * batches, ..Counters::default() };
        Point { counters, levels: Levels::default(), gpu: None }
    }

    #[test]
    fn there_is_no_timeline_until_the_first_batch() {
        assert!(timeline(&[]).is_none());
        assert!(timeline(&[point(1.0, 0.0), point(2.0, 0.0)]).is_none());
        assert!(timeline(&[point(1.0, 0.0), point(2.0, 1.0)]).is_some());
    }
}
