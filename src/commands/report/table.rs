//! A report's figures for a terminal, a spreadsheet and a program.

use anyhow::Result;
use serde_json::{Value, json};
use troupe_common::metrics::mean_and_deviation;

use super::Report;
use super::groups::Group;
use super::runs::{RETURN, Run};

pub const INTERVALS: &str =
    "Each figure is the mean of the runs' last values, [with its 95% confidence interval by Student's t].";
pub const ACROSS_TASKS: &str = "Interquartile means across tasks, [with 95% intervals by a stratified bootstrap]. On each task, \
    the worst run here counts as 0 and the best as 1.";

fn waived(group: &Group) -> String {
    group.waived().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

pub fn runs_cell(group: &Group) -> String {
    let unfinished = Some(group.unfinished()).filter(|&count| count > 0).map(|count| format!(" ({count} unfinished)"));
    let waived = Some(waived(group)).filter(|words| !words.is_empty()).map(|words| format!(" (waived: {words})"));
    format!("{}{}{}", group.runs.len(), unfinished.unwrap_or_default(), waived.unwrap_or_default())
}

/// It says so where only some of the runs have the metric.
pub fn cell(group: &Group, metric: &str) -> String {
    let count = group.values(metric).len();
    let of = if count < group.runs.len() { format!(" (of {count})") } else { String::new() };
    group.estimate(metric).map_or("none".into(), |estimate| format!("{estimate}{of}"))
}

fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{:width$}", cell.replace(char::is_control, "?")));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn text(report: &Report) -> String {
    let headings = ["group", "runs"].into_iter().chain(report.columns.iter().map(|(_, heading)| *heading));
    let row = |group: &Group| {
        [group.name.clone(), runs_cell(group)]
            .into_iter()
            .chain(report.columns.iter().map(|(name, _)| cell(group, name)))
            .collect()
    };
    let rows: Vec<Vec<String>> =
        [headings.map(String::from).collect()].into_iter().chain(report.groups.iter().map(row)).collect();
    let mut text = format!("{}\n{INTERVALS}", aligned(&rows));
    if !report.across_tasks.methods.is_empty() {
        let rows: Vec<_> =
            report.across_tasks.methods.iter().map(|(name, own)| vec![name.to_string(), own.to_string()]).collect();
        text += &format!("\n\n{}\n{ACROSS_TASKS}", aligned(&rows));
    }
    report.omissions().iter().fold(text, |text, omission| text + "\n" + &omission.replace(char::is_control, "?"))
}

/// A spreadsheet would run a cell that starts as a formula does.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) && !cell.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{cell}") } else { cell.into() }
}

pub fn csv(report: &Report) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let keys: Vec<&str> = report.groups[0].settings.keys().map(String::as_str).filter(|key| *key != "env").collect();
    let figures = ["runs", "unfinished", "metric", "mean", "interval_95_low", "interval_95_high", "waived"];
    writer.write_record([&["group", "env"], &keys[..], &figures].concat().into_iter().map(as_text))?;
    for group in report.groups {
        let estimate = group.estimate(report.metric());
        let interval = estimate.and_then(|own| own.interval);
        let numbers = [estimate.map(|own| own.mean), interval.map(|own| own[0]), interval.map(|own| own[1])];
        let settings = keys.iter().map(|&key| group.settings[key].trim_matches('"'));
        let mut row: Vec<String> = [&group.name, group.env()].into_iter().chain(settings).map(as_text).collect();
        row.extend([
            group.values(report.metric()).len().to_string(),
            group.unfinished().to_string(),
            as_text(report.metric()),
        ]);
        row.extend(numbers.map(|own| own.map_or(String::new(), |number| number.to_string())));
        row.push(waived(group));
        writer.write_record(row)?;
    }
    Ok(writer.into_inner()?)
}

pub fn json(report: &Report) -> Value {
    let metric = report.metric();
    let run = |run: &Run| {
        let summary = &run.status.summary;
        json!({
            "run": run.name,
            "seed": run.config.seed,
            "status": summary.status,
            "unfinished": run.is_unfinished(),
            "steps": summary.steps,
            "return_mean": summary.return_mean,
            "value": run.last(metric),
        })
    };
    let group = |group: &Group| {
        let (mean, deviation) =
            Some(group.values(RETURN)).filter(|all| !all.is_empty()).map(|all| mean_and_deviation(&all)).unzip();
        let estimate = group.estimate(metric);
        let scores = report.columns.iter().map(|(name, _)| (name.to_string(), json!(group.estimate(name))));
        json!({
            "name": group.name,
            "settings": group.settings,
            "count": group.runs.len(),
            "unfinished": group.unfinished(),
            "waived": group.waived(),
            "return_mean": mean,
            "return_std": deviation,
            "mean": estimate.map(|own| own.mean),
            "interval": estimate.and_then(|own| own.interval),
            "scores": scores.collect::<serde_json::Map<_, _>>(),
            "best": group.best(metric).map(|run| &run.name),
            "runs": group.runs.iter().map(run).collect::<Vec<_>>(),
        })
    };
    let across = report
        .across_tasks
        .methods
        .iter()
        .map(|(name, own)| json!({ "name": name, "interquartile_mean": own.mean, "interval": own.interval }));
    json!({
        "metric": metric,
        "groups": report.groups.iter().map(group).collect::<Vec<_>>(),
        "across_tasks": across.collect::<Vec<_>>(),
        "tied_tasks": report.across_tasks.tied,
        "left_out": report.left_out,
    })
}
