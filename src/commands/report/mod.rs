//! `troupe report`: runs side by side, with the seeds of each experiment taken together.

mod chart;
mod groups;
mod page;
mod runs;
mod statistics;
mod table;

use std::collections::BTreeSet;

use anyhow::Result;
use troupe_common::error::{Refusal, nearest};
use troupe_common::{refuse, say};

use self::groups::{AcrossTasks, Group, LeftOut};
use self::runs::{RETURN, Run, SCORES};
use crate::cli;
use crate::commands::output;

struct Report<'a> {
    groups: &'a [Group],
    /// Each one's metric and heading. The first is the one that was asked for.
    columns: Vec<(&'a str, &'a str)>,
    across_tasks: AcrossTasks<'a>,
    left_out: Vec<LeftOut>,
}

impl Report<'_> {
    fn metric(&self) -> &str {
        self.columns[0].0
    }

    /// A sentence for each run and each task that the figures leave out.
    fn omissions(&self) -> Vec<String> {
        let runs = self.left_out.iter().map(|LeftOut { run, why }| format!("{run} is left out: {why}."));
        let tasks = self.across_tasks.tied.iter();
        runs.chain(tasks.map(|env| format!("{env} is left out of the means across tasks: all its runs tie."))).collect()
    }

    fn envs(&self) -> BTreeSet<&str> {
        self.groups.iter().map(Group::env).collect()
    }
}

/// The mean return says nothing of self-play or of cloning.
fn usual_metric(runs: &[Run]) -> &'static str {
    let is_telling = |run: &Run| run.config.self_play.pool == 0 && !run.config.learns_from_data();
    let all_have = |metric: &&str| !runs.iter().any(is_telling) && runs.iter().all(|run| run.last(metric).is_some());
    ["random_score", "eval_return_mean", "held_out_loss"].into_iter().find(all_have).unwrap_or(RETURN)
}

fn check_metric(metric: &str, runs: &[Run]) -> Result<(), Refusal> {
    if metric == RETURN || runs.iter().any(|run| run.last(metric).is_some()) {
        return Ok(());
    }
    let known: BTreeSet<&str> =
        runs.iter().flat_map(|run| run.known.iter().chain(run.curves.keys())).map(String::as_str).collect();
    let inner = known.iter().copied().find(|own| own.ends_with(&format!(".{metric}")));
    let close = inner.or(nearest(metric, known.iter().copied())).filter(|close| *close != metric);
    let hint = close.map_or(String::new(), |close| format!("did you mean `{close}`? "));
    refuse!("no run has the metric `{metric}`\n  fix: {hint}They have {}", Vec::from_iter(known).join(", "))
}

pub fn main(options: &cli::Report) -> Result<u8> {
    let asked = options.metric.as_deref().map(|name| match name.trim() {
        "success_rate" => "info.is_success",
        "eval_success_rate" => "eval_info.is_success",
        name => name,
    });
    let mut runs = runs::find(&options.runs, asked)?;
    runs::count_failures(&mut runs);
    let unfinished = runs.extract_if(.., |run| run.is_unfinished() && !options.unfinished);
    let why = |run: &Run| format!("it is unfinished ({}), and --unfinished would count it", run.status.summary.status);
    let mut left_out: Vec<LeftOut> = unfinished.map(|run| LeftOut { why: why(&run), run: run.name }).collect();
    if runs.is_empty() {
        refuse!("no run there has finished\n  fix: resume them, or add --unfinished to compare them as they stand");
    }
    let metric = asked.unwrap_or_else(|| usual_metric(&runs));
    check_metric(metric, &runs)?;
    let first = SCORES.into_iter().find(|(name, _)| *name == metric).unwrap_or((metric, metric));
    let is_shown = |(name, _): &(&str, &str)| *name != metric && runs.iter().any(|run| run.last(name).is_some());
    let columns = [first].into_iter().chain(SCORES.into_iter().filter(is_shown)).collect();
    let groups = &groups::group(runs, &mut left_out);
    let report = Report { groups, columns, across_tasks: groups::across_tasks(groups, metric), left_out };
    if let Some(path) = &options.html {
        output::write(path, page::render(&report).into_string().as_bytes())?;
    }
    if let Some(path) = &options.csv {
        output::write(path, &table::csv(&report)?)?;
    }
    if let Some(path) = &options.svg {
        output::write(path, page::figure(&report).into_string().as_bytes())?;
    }
    say::result(if options.json { format!("{:#}", table::json(&report)) } else { table::text(&report) }).map(|()| 0)
}
