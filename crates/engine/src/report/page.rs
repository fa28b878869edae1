//! A loader's measurements as one page.

use feedline_core::units::{format_bytes, format_number, format_seconds};

use super::html::{self, card, escaped};
use super::verdict::percent;
use super::{Bottleneck, Stats, Verdict, charts, explain};
use crate::measure::{Monitor, Picture, Point};
use crate::workers::Shared;

const ROWS_SHOWN: usize = 5;

pub fn render(monitor: &Monitor, stats: &Stats) -> String {
    let (engine, book) = (monitor.engine(), monitor.journal.open());
    let mut points = book.timeline.points.clone();
    points.push(Point { tally: book.totals(), levels: book.levels, gpu: None });
    let (times, pictures) = (book.sample_times.clone(), book.pictures.clone().unwrap_or_default());
    drop(book);
    let engine = engine.as_deref();

    let gpu = if points.iter().any(|point| point.gpu.is_some()) {
        "<i class=\"gpu\"></i>GPU busy"
    } else {
        ""
    };
    let noted = |chart: String, note: &str| {
        if chart.is_empty() { chart } else { format!("{chart}<p class=\"note\">{note}</p>") }
    };
    let legend = format!(
        "<i class=\"wait\"></i>share of the time that your loop waited for data<i class=\"work\"></i>samples a second{gpu}"
    );
    let [p50, p90, p99, max] = {
        let all = stats.sample_seconds;
        [all.p50, all.p90, all.p99, all.max].map(format_seconds)
    };
    let percentiles = format!(
        "Samples by their time. Median {p50}; 90% within {p90}; 99% within {p99}; longest {max}."
    );
    let samples =
        stats.slowest_samples.iter().take(ROWS_SHOWN).map(|sample| {
            [sample.key.clone(), sample.stage.clone(), format_seconds(sample.seconds)]
        });
    let shards =
        (stats.slowest_shards.iter().take(ROWS_SHOWN).filter(|_| stats.slowest_shards.len() > 1))
            .map(|shard| {
                [
                    shard.name.clone(),
                    format_number(shard.samples as f64),
                    format_seconds(shard.seconds_per_sample),
                ]
            });
    let shards = html::table(["Shard", "Samples", "Time a sample"], shards);
    let body = [
        header(monitor, stats, engine),
        stats
            .verdict
            .as_ref()
            .map_or(card("wide", "Limit", "<h1>No batch has been taken yet</h1>"), verdict),
        tiles(stats),
        card("wide", "Waits over time", &noted(charts::timeline(&points), &legend)),
        card(
            "",
            "Time per stage",
            &noted(
                stages(stats),
                "<i class=\"work\"></i>computing<i class=\"wait\"></i>waiting, as for a read or the GIL",
            ),
        ),
        card("", "Spread of sample times", &noted(charts::spread(&times), &percentiles)),
        card("wide", "Samples, as your model gets them", &gallery(&pictures, engine)),
        card(
            if shards.is_empty() { "wide" } else { "" },
            "Slowest samples",
            &html::table(["Key", "Mostly in", "Time"], samples),
        ),
        card("", "Slowest shards", &shards),
        card("wide", "Actors", &actors(stats)),
        card("wide", "Details", &format!("<pre>{}</pre>", escaped(&details(stats, engine)))),
    ];
    html::page("Feedline report", &body.concat())
}

fn header(monitor: &Monitor, stats: &Stats, engine: Option<&Shared>) -> String {
    let options = &monitor.options;
    let place = engine
        .and_then(|engine| engine.dataset().sources().next())
        .map(|source| source.location.clone());
    let rank = (options.world_size > 1)
        .then(|| format!("rank {} of {}", options.rank, options.world_size));
    let [samples, batches] =
        [stats.samples, stats.batches].map(|count| format_number(count as f64));
    let run =
        format!("{samples} samples in {batches} batches, over {}", format_seconds(stats.seconds));
    let parts = place.into_iter().chain(rank).chain([run]).collect::<Vec<_>>();
    format!("<header><b>Feedline</b><span>{}</span></header>\n", escaped(&parts.join(" · ")))
}

fn verdict(verdict: &Verdict) -> String {
    let [_, (_, evidence), _] = explain::verdict_lines(verdict);
    let evidence: String =
        evidence.iter().map(|line| format!("<li>{}</li>", escaped(line))).collect();
    let remedies = verdict.remedies.iter().map(|remedy| {
        let (action, rate) = (escaped(&remedy.action), format_number(remedy.samples_per_second));
        format!("<p class=\"remedy\"><b>{:.1}×</b><span>{action}<small>predicted: {rate} samples/s</small></span></p>", remedy.gain)
    });
    let (class, otherwise) = match verdict.bottleneck {
        Bottleneck::Loop => (" fine", "Nothing to do: faster loading would gain you under 5%."),
        _ => ("", "No setting is predicted to gain a tenth."),
    };
    let remedies = remedies.reduce(|all, next| all + &next).unwrap_or(otherwise.into());
    format!(
        "<section id=\"verdict\" class=\"wide verdict{class}\"><div><h2>The limit</h2><h1>{}</h1><ul>{evidence}</ul></div>\
         <div><h2>What would help</h2>{remedies}</div></section>\n",
        escaped(&verdict.summary)
    )
}

fn tiles(stats: &Stats) -> String {
    let machine = &stats.machine;
    let gpu = machine.gpus.get(crate::machine::local_rank() % machine.gpus.len().max(1));
    let tiles = [
        ("Samples a second", Some(format_number(stats.samples_per_second))),
        ("Your loop worked", Some(percent(stats.utilisation))),
        ("99% of waits within", Some(format_seconds(stats.wait.p99))),
        ("Cores busy", Some(format!("{:.1} of {}", machine.busy_cores, machine.cores))),
        ("Workers", Some(stats.workers.to_string())),
        ("Actors", stats.remote.as_ref().map(|remote| remote.actors.len().to_string())),
        ("Cache hits", stats.cache_hit_rate.map(percent)),
        ("Retries", (stats.io.requests > 0).then(|| format_number(stats.io.retries as f64))),
        ("Memory in RAM", machine.resident_bytes.map(format_bytes)),
        ("GPU busy", gpu.map(|gpu| percent(gpu.utilisation))),
    ];
    let tiles = tiles.into_iter().filter_map(|(title, value)| {
        Some(format!("<div><span>{title}</span><b>{}</b></div>", value?))
    });
    format!("<div class=\"tiles\">{}</div>\n", tiles.collect::<String>())
}

fn stages(stats: &Stats) -> String {
    let (transfer, made) =
        (&stats.transfer, stats.stages.iter().filter(|stage| stage.seconds > 0.0));
    let mut rows: Vec<_> = made
        .map(|stage| {
            (
                &*stage.name,
                stage.seconds,
                stage.microseconds_per_sample / 1e6,
                stage.blocked,
                stage.latency,
            )
        })
        .collect();
    if transfer.seconds > 0.0 {
        rows.push((
            "transfer, a batch",
            transfer.seconds,
            transfer.seconds / stats.batches as f64,
            1.0,
            transfer.latency,
        ));
    }
    let Some(longest) = rows.iter().map(|row| row.1).reduce(f64::max) else { return String::new() };
    let rows = rows.into_iter().map(|(name, seconds, mean, blocked, latency)| {
        let [work, wait] = [1.0 - blocked, blocked].map(|share| 100.0 * share * seconds / longest);
        let [mean, p50, p99] = [mean, latency.p50, latency.p99].map(format_seconds);
        format!(
            "<tr><td>{}</td><td class=\"bar\"><div><i class=\"work\" style=\"width:{work:.1}%\"></i>\
             <i class=\"wait\" style=\"width:{wait:.1}%\"></i></div></td><td>{mean}</td><td>{p50}</td><td>{p99}</td></tr>\n",
            escaped(name)
        )
    });
    let titles = "<tr><th>Stage</th><th></th><th>Mean</th><th>Median</th><th>99%</th></tr>";
    format!("<table id=\"stages\" class=\"stages\">{titles}\n{}</table>", rows.collect::<String>())
}

fn actors(stats: &Stats) -> String {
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
    html::table(
        ["Actor", "Share", "Samples", "Time a sample", "Busy", "Fetched", "Cache hits"],
        rows,
    )
}

fn gallery(pictures: &[Picture], engine: Option<&Shared>) -> String {
    let figure = |picture: &Picture| {
        let key = picture
            .index
            .zip(engine)
            .and_then(|(index, engine)| engine.dataset().key_at_hand(index));
        let (image, key) = (
            html::image(picture.width, picture.height, &picture.pixels)?,
            escaped(&key.unwrap_or_default()),
        );
        Some(format!("<figure title=\"{key}\">{image}<figcaption>{key}</figcaption></figure>\n"))
    };
    let figures: String = pictures.iter().filter_map(figure).collect();
    if figures.is_empty() {
        figures
    } else {
        format!("<div id=\"samples\" class=\"gallery\">\n{figures}</div>")
    }
}

fn details(stats: &Stats, engine: Option<&Shared>) -> String {
    let of_engine = engine.into_iter().flat_map(|engine| {
        [
            ("Steps", explain::steps(engine)),
            ("Cache", explain::caching(engine.dataset(), stats)),
            ("Engine", explain::engine(engine, stats)),
            ("Actors", explain::actors(engine.dataset(), stats)),
            ("Reading", explain::reading(stats)),
        ]
    });
    explain::table(of_engine.chain([("Machine", explain::machine(stats))]))
}
