//! Merged reports as text and as a page.

use std::fmt;

use feedline_core::units::{format_number, format_seconds};
use feedline_report::html::{self, card};

use super::{Merged, Rank, Report, Sample};

impl Rank {
    const TITLES: [&str; 6] = ["Rank", "Host", "Samples/s", "Waited", "Work a sample", "Limit"];

    fn cells(&self) -> [String; 6] {
        let rate = format_number(self.samples_per_second);
        let waited = format!("{:.0}%", 100.0 * self.waited);
        let work = format_seconds(self.seconds_per_sample);
        let limit = self.limit.clone().unwrap_or_default();
        [self.rank.to_string(), self.host.clone(), rate, waited, work, limit]
    }
}

impl Merged {
    fn findings(&self) -> Vec<String> {
        let slowest =
            self.ranks.iter().filter(|rank| rank.rank == self.slowest_rank).flat_map(|rank| {
                let line = format!(
                    "the slowest rank is {} on {}, which waited for data {:.0}% of the time",
                    rank.rank,
                    rank.host,
                    100.0 * rank.waited
                );
                std::iter::once(line)
                    .chain(rank.remedy.iter().map(|remedy| format!("its remedy: {remedy}")))
            });
        let shard = self.slowest_shards.first_chunk().map(|[first, next]| {
            let [time, next] = [first, next].map(|shard| format_seconds(shard.seconds_per_sample));
            format!(
                "the slowest shard is {:?}, at {time} a sample; the next takes {next}",
                first.name
            )
        });
        let sample = self.slowest_samples.first().map(|Sample { key, seconds, stage, rank }| {
            format!(
                "the slowest sample is {key:?}, on rank {rank}: {}, mostly in {stage}",
                format_seconds(*seconds)
            )
        });
        let missing = self.missing_ranks.first().map(|first| {
            format!(
                "no report is here for {} of the ranks, the first being {first}",
                self.missing_ranks.len()
            )
        });
        slowest.chain(shard).chain(sample).chain(missing).collect()
    }

    fn title(&self) -> String {
        format!(
            "Loader {}: {} samples/s over {} of {} ranks",
            self.loader,
            format_number(self.samples_per_second),
            self.ranks.len(),
            self.ranks.len() + self.missing_ranks.len()
        )
    }
}

impl Report {
    pub(super) fn page(&self) -> String {
        let cards = self.loaders.iter().map(|merged| {
            let shards = merged
                .slowest_shards
                .iter()
                .map(|shard| [shard.name.clone(), format_seconds(shard.seconds_per_sample)]);
            let samples = merged
                .slowest_samples
                .iter()
                .map(|one| [one.key.clone(), one.rank.to_string(), format_seconds(one.seconds)]);
            let ranks = merged.ranks.iter().map(Rank::cells);
            maud::html! {
                (card("wide", &merged.title(), Some(html::list(merged.findings()))))
                (card("wide", "Ranks", html::table(Rank::TITLES, ranks)))
                (card("", "Slowest shards", html::table(["Shard", "Time per sample"], shards)))
                (card("", "Slowest samples", html::table(["Key", "Rank", "Time"], samples)))
            }
        });
        html::page("Feedline's ranks", "all ranks", maud::html! { @for card in cards { (card) } })
    }
}

impl crate::cli::Report for Report {
    fn has_problems(&self) -> bool {
        false
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for merged in &self.loaders {
            writeln!(f, "{}", merged.title())?;
            crate::cli::write_table(f, Rank::TITLES, merged.ranks.iter().map(Rank::cells))?;
            merged.findings().iter().try_for_each(|line| writeln!(f, "{line}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
