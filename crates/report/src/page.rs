//! The HTML report of one loader.

use feedline_core::units::{format_bytes, format_number, format_seconds};
use feedline_telemetry::{Percentiles, Picture, Point};
use maud::{Markup, html};

use crate::diagnosis::{Bottleneck, Diagnosis, percent};
use crate::html::{self, card};
use crate::measurements::Measurements;
use crate::stats::Stats;
use crate::view::EngineView;
use crate::{charts, explain};

const MAX_ROWS: usize = 5;

pub fn render(loader: &Measurements, stats: &Stats) -> String {
    let engine = loader.engine();
    let engine = engine.as_deref();
    let metrics = loader.recorder.open();
    let mut points = metrics.timeline.points.clone();
    points.push(Point { counters: metrics.totals(), levels: metrics.levels, gpu: None });
    let times = metrics.sample_times.clone();
    let pictures = metrics.pictures.clone().unwrap_or_default();
    drop(metrics);

    let Percentiles { p50, p90, p99, max, .. } = stats.sample_seconds;
    let [p50, p90, p99, max] = [p50, p90, p99, max].map(format_seconds);
    let latency = charts::latency_histogram(&times).map(|chart| {
        html! { (chart) p.note { (format!("p50 {p50}; p90 {p90}; p99 {p99}; max {max}")) } }
    });
    let shards = slowest_shards(stats);
    let engine_sections = engine.into_iter().flat_map(|engine| engine.describe(stats));
    let details = explain::table(engine_sections.chain([("Machine", explain::machine(stats))]));
    let cards = html! {
        @match &stats.verdict {
            Some(diagnosis) => (diagnosis_card(diagnosis)),
            None => (card("wide", "Bottleneck", Some(html! { h1 { "No batch has been yielded yet" } }))),
        }
        (tiles(stats))
        (card("wide", "Data wait and throughput", timeline(&points)))
        (card("", "Time per stage", stages(stats)))
        (card("", "Sample latency", latency))
        (card("wide", "Samples, as the model receives them", thumbnails(&pictures, engine)))
        (card(if shards.is_some() { "" } else { "wide" }, "Slowest samples", slowest_samples(stats)))
        (card("", "Slowest shards", shards))
        (card("wide", "Actors", actors(stats)))
        (card("wide", "Details", Some(html! { pre { (details) } })))
    };
    html::page("Feedline report", &subtitle(loader, stats, engine), cards)
}

fn subtitle(loader: &Measurements, stats: &Stats, engine: Option<&dyn EngineView>) -> String {
    let Measurements { rank, world_size, .. } = *loader;
    let location = engine.and_then(EngineView::location);
    let rank = (world_size > 1).then(|| format!("rank {rank} of {world_size}"));
    let [samples, batches] =
        [stats.samples, stats.batches].map(|count| format_number(count as f64));
    let run =
        format!("{samples} samples in {batches} batches, over {}", format_seconds(stats.seconds));
    location.into_iter().chain(rank).chain([run]).collect::<Vec<_>>().join(" · ")
}

fn diagnosis_card(diagnosis: &Diagnosis) -> Markup {
    let is_fine = diagnosis.bottleneck == Bottleneck::Loop;
    html! {
        section #diagnosis .wide.diagnosis.fine[is_fine] {
            div {
                h2 { "Bottleneck" }
                h1 { (diagnosis.summary) }
                (html::list(explain::evidence(diagnosis)))
            }
            div {
                h2 { "Recommendations" }
                @for recommendation in &diagnosis.remedies {
                    @let rate = format_number(recommendation.samples_per_second);
                    p.recommendation {
                        b { (format!("{:.1}×", recommendation.gain)) }
                        span { (recommendation.action) small { "predicted: " (rate) " samples/s" } }
                    }
                }
                @if is_fine {
                    "None: faster loading would gain less than 5%."
                } @else if diagnosis.remedies.is_empty() {
                    "None: no setting is predicted to gain 10% or more."
                }
            }
        }
    }
}

fn tiles(stats: &Stats) -> Markup {
    let machine = &stats.machine;
    let gpu = machine.gpus.get(feedline_core::machine::local_rank() % machine.gpus.len().max(1));
    let tiles = [
        ("Throughput (samples/s)", Some(format_number(stats.samples_per_second))),
        ("Training loop busy", Some(percent(stats.utilisation))),
        ("Data wait, p99", Some(format_seconds(stats.wait.p99))),
        ("Cores busy", Some(format!("{:.1} of {}", machine.busy_cores, machine.cores))),
        ("Workers", Some(stats.workers.to_string())),
        ("Actors", stats.remote.as_ref().map(|remote| remote.actors.len().to_string())),
        ("Cache hits", stats.cache_hit_rate.map(percent)),
        ("Retries", (stats.io.requests > 0).then(|| format_number(stats.io.retries as f64))),
        ("Resident memory", machine.resident_bytes.map(format_bytes)),
        ("GPU busy", gpu.map(|gpu| percent(gpu.utilisation))),
    ];
    html! {
        div.tiles {
            @for (title, value) in tiles {
                @if let Some(value) = value { div { span { (title) } b { (value) } } }
            }
        }
    }
}

fn timeline(points: &[Point]) -> Option<Markup> {
    Some(html! {
        (charts::timeline(points)?)
        p.note {
            i.wait {} "share of time spent waiting for data"
            i.work {} "throughput (samples/s)"
            @if points.iter().any(|point| point.gpu.is_some()) { i.gpu {} "GPU busy" }
        }
    })
}

fn stages(stats: &Stats) -> Option<Markup> {
    let mut rows = Vec::new();
    for stage in stats.stages.iter().filter(|stage| stage.seconds > 0.0) {
        let mean = stage.microseconds_per_sample / 1e6;
        rows.push((&*stage.name, stage.seconds, mean, stage.blocked, stage.latency));
    }
    let transfer = &stats.transfer;
    if transfer.seconds > 0.0 {
        let mean = transfer.seconds / stats.batches as f64;
        rows.push(("transfer, per batch", transfer.seconds, mean, 1.0, transfer.latency));
    }
    let max_seconds = rows.iter().map(|row| row.1).reduce(f64::max)?;
    let width = |seconds: f64| format!("width:{:.1}%", 100.0 * seconds / max_seconds);
    Some(html! {
        table #stages .stages {
            tr { th { "Stage" } th {} th { "Mean" } th { "p50" } th { "p99" } }
            @for (name, seconds, mean, blocked, latency) in rows {
                tr {
                    td { (name) }
                    td.bar { div {
                        i.work style=(width((1.0 - blocked) * seconds)) {}
                        i.wait style=(width(blocked * seconds)) {}
                    } }
                    @for time in [mean, latency.p50, latency.p99] { td { (format_seconds(time)) } }
                }
            }
        }
        p.note { i.work {} "on CPU" i.wait {} "blocked, such as on I/O or the GIL" }
    })
}

fn slowest_samples(stats: &Stats) -> Option<Markup> {
    let rows = (stats.slowest_samples.iter().take(MAX_ROWS))
        .map(|sample| [sample.key.clone(), sample.stage.clone(), format_seconds(sample.seconds)]);
    html::table(["Key", "Slowest stage", "Latency"], rows)
}

fn slowest_shards(stats: &Stats) -> Option<Markup> {
    let rows = stats.slowest_shards.iter().take(MAX_ROWS).map(|shard| {
        let samples = format_number(shard.samples as f64);
        [shard.name.clone(), samples, format_seconds(shard.seconds_per_sample)]
    });
    html::table(["Shard", "Samples", "Time per sample"], rows)
        .filter(|_| stats.slowest_shards.len() > 1)
}

fn actors(stats: &Stats) -> Option<Markup> {
    let rows = stats.remote.iter().flat_map(|remote| &remote.actors).map(|actor| {
        [
            format!("{} on {} ({:.8})", actor.number, actor.address, actor.node),
            percent(actor.share),
            format_number(actor.samples as f64),
            format_seconds(actor.seconds_per_sample),
            percent(actor.busy),
            format_bytes(actor.fetched_bytes),
            actor.cache_hit_rate.map_or(String::new(), percent),
        ]
    });
    let titles = ["Actor", "Share", "Samples", "Time per sample", "Busy", "Fetched", "Cache hits"];
    html::table(titles, rows)
}

fn thumbnails(pictures: &[Picture], engine: Option<&dyn EngineView>) -> Option<Markup> {
    let figure = |picture: &Picture| {
        let key = picture.index.zip(engine).and_then(|(index, engine)| engine.key(index));
        let key = key.unwrap_or_default();
        let image = html::image(picture.width, picture.height, &picture.pixels)?;
        Some(html! { figure title=(key) { (image) figcaption { (key) } } })
    };
    let mut figures = pictures.iter().filter_map(figure).peekable();
    figures.peek()?;
    Some(html! { div #samples .thumbnails { @for figure in figures { (figure) } } })
}
