//! Merged reports as text and as a page.

use std::fmt;

use feedline_core::units::{format_number, format_seconds};
use feedline_report::html::{self, card};

use super::{Merged, Rank, Report, Sample};
use crate::cli::Outcome;
use crate::cli::report::Shard;

impl Rank {
    const TITLES: [&str; 6] = ["Rank", "Host", "Samples/s", "Waited", "Work/sample", "Bottleneck"];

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
        let mut lines = Vec::new();
        for Rank { rank, host, waited, remedy, .. } in
            self.ranks.iter().filter(|it| it.rank == self.slowest_rank)
        {
            let share = 100.0 * waited;
            lines.push(format!(
"the slowest rank is {rank} on {host}, which waited for data {share:.0}% of the time"
));
            lines.extend(remedy.iter().map(|action| format!("recommendation: {action}")));
        }
        let shard = self.slowest_shards.first_chunk().map(|[first, next]| {
            let [time, next] = [first, next].map(|shard| format_seconds(shard.seconds_per_sample));
            let name = &first.name;
            format!("the slowest shard is {name:?}, at {time} a sample; the next takes {next}")
        });
        let sample = self.slowest_samples.first().map(|Sample { key, seconds, stage, rank }| {
            let time = format_seconds(*seconds);
            format!("the slowest sample is {key:?}, on rank {rank}: {time}, mostly in {stage}")
        });
        let count = self.missing_ranks.len();
        let describe =
            |first| format!("no report is here for {count} of the ranks, the first being {first}");
        let missing = self.missing_ranks.first().map(describe);
        lines.into_iter().chain(shard).chain(sample).chain(missing).collect()
    }

    fn title(&self) -> String {
        let rate = format_number(self.samples_per_second);
        let ranks = self.ranks.len();
        let total = ranks + self.missing_ranks.len();
        format!("Loader {}: {rate} samples/s over {ranks} of {total} ranks", self.loader)
    }
}

impl Report {
    pub(super) fn page(&self) -> String {
        let cards = self.loaders.iter().map(|merged| {
            let shard = |it: &Shard| [it.name.clone(), format_seconds(it.seconds_per_sample)];
            let sample =
                |it: &Sample| [it.key.clone(), it.rank.to_string(), format_seconds(it.seconds)];
            let shards = merged.slowest_shards.iter().map(shard);
            let samples = merged.slowest_samples.iter().map(sample);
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

impl Outcome for Report {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        for merged in &self.loaders {
            writeln!(f, "{}", merged.title())?;
            crate::cli::write_table(f, Rank::TITLES, merged.ranks.iter().map(Rank::cells))?;
            merged.findings().iter().try_for_each(|line| writeln!(f, "{line}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
