//! `troupe report`: runs side by side, with those that differ only in seed taken together.

mod chart;
mod page;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_common::config::Config;
use troupe_common::error::Refusal;
use troupe_common::metrics::mean_and_deviation;
use troupe_common::say;
use troupe_runs::{Folder, Outcome, Status};

use crate::cli;

/// Settings that do not set a run apart.
const INCIDENTAL: [&str; 5] = ["seed", "out", "device", "place", "stop_after"];

#[derive(Deserialize)]
struct Point {
    step: f64,
    seconds: f64,
    return_mean: Option<f64>,
    eval_return_mean: Option<f64>,
}

struct Run {
    name: String,
    config: Config,
    status: Status,
    points: Vec<Point>,
}

impl Run {
    fn open(folder: &Path) -> Result<Self> {
        let folder = Folder(folder.into());
        let config = folder.config()?;
        let metrics = std::fs::read_to_string(folder.metrics_file()).unwrap_or_default();
        let mut points = Vec::new();
        for (number, line) in metrics.split_inclusive('\n').enumerate() {
            match serde_json::from_str(line) {
                Ok(point) => points.push(point),
                // A live run may be in the middle of its last line.
                Err(_) if !line.ends_with('\n') || line.trim().is_empty() => {}
                Err(error) => say::warning(format_args!(
                    "line {} of {} is left out: {error}",
                    number + 1,
                    folder.metrics_file().display()
                )),
            }
        }
        Ok(Self { name: folder.to_string(), config, status: Status::of_folder(&folder)?, points })
    }

    fn is_unfinished(&self) -> bool {
        !matches!(self.status.summary.status, Outcome::Finished | Outcome::Solved)
    }

    fn last_return(&self) -> Option<f64> {
        self.status.summary.return_mean
    }
}

struct Group {
    name: String,
    /// Its values of the keys in which groups differ.
    settings: BTreeMap<String, String>,
    runs: Vec<Run>,
}

impl Group {
    /// Of the runs' last mean returns.
    fn mean_and_deviation(&self) -> Option<(f64, f64)> {
        let returns: Vec<f64> = self.runs.iter().filter_map(Run::last_return).collect();
        (!returns.is_empty()).then(|| mean_and_deviation(&returns))
    }

    fn best(&self) -> Option<&Run> {
        let scored = self.runs.iter().filter_map(|run| Some((run.last_return()?, run)));
        scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, run)| run)
    }

    fn to_json(&self) -> Value {
        let run = |run: &Run| {
            let summary = &run.status.summary;
            json!({ "run": run.name, "seed": run.config.seed, "status": summary.status, "unfinished": run.is_unfinished(), "steps": summary.steps, "return_mean": summary.return_mean })
        };
        let (mean, deviation) = self.mean_and_deviation().unzip();
        json!({
            "name": self.name,
            "settings": self.settings,
            "count": self.runs.len(),
            "unfinished": self.runs.iter().filter(|run| run.is_unfinished()).count(),
            "return_mean": mean,
            "return_std": deviation,
            "best": self.best().map(|run| &run.name),
            "runs": self.runs.iter().map(run).collect::<Vec<_>>(),
        })
    }
}

/// The settings that set a run apart, as text.
fn telling(config: &Config) -> BTreeMap<String, String> {
    let all = config.settings();
    // A script's code is told by the fingerprint that it starts with.
    let fingerprint =
        |key: &str| all.text(key).filter(|_| key.starts_with("code."))?.split(':').next().map(String::from);
    let shown = |key: &str| fingerprint(key).unwrap_or_else(|| all.show(key));
    all.keys().filter(|key| !INCIDENTAL.contains(key)).map(|key| (key.into(), shown(key))).collect()
}

fn group(runs: Vec<Run>) -> Vec<Group> {
    let (mut positions, mut groups) = (HashMap::new(), Vec::<Group>::new());
    for run in runs {
        let position = *positions.entry(telling(&run.config)).or_insert_with_key(|settings| {
            groups.push(Group { name: String::new(), settings: settings.clone(), runs: Vec::new() });
            groups.len() - 1
        });
        groups[position].runs.push(run);
    }
    let mut counts = HashMap::<_, usize>::new();
    groups.iter().flat_map(|group| &group.settings).for_each(|setting| *counts.entry(setting).or_default() += 1);
    let differing = counts.into_iter().filter(|(_, count)| *count < groups.len());
    let keys: BTreeSet<String> = differing.map(|((key, _), _)| key.clone()).collect();
    for (number, group) in groups.iter_mut().enumerate() {
        group.settings =
            keys.iter().map(|key| (key.clone(), group.settings.remove(key).unwrap_or("unset".into()))).collect();
        let shown = group.settings.iter().filter(|(key, _)| *key != "env");
        let shown: Vec<String> = shown.take(3).map(|(key, value)| format!(", {key} = {value}")).collect();
        let env = &group.runs[0].config.env;
        group.name = if shown.len() <= 2 {
            env.clone() + &shown.concat()
        } else {
            format!("{env}{}, … (group {})", shown[0], number + 1)
        };
    }
    groups
}

pub fn main(options: &cli::Report) -> Result<u8> {
    let mut seen = BTreeSet::new();
    let folders = options.runs.iter().filter(|folder| folder.canonicalize().map_or(true, |real| seen.insert(real)));
    let open = |folder: &std::path::PathBuf| {
        Run::open(folder).map_err(|error| {
            Refusal(format!(
                "{} is not a run's folder: {error:#}\n  fix: name only folders that `troupe train` wrote",
                folder.display()
            ))
        })
    };
    let groups = group(folders.map(open).collect::<Result<_, _>>()?);
    if let Some(path) = &options.html {
        crate::output::write(path, page::render(&groups).into_string().as_bytes())?;
    }
    if options.json {
        say::result(format_args!("{:#}", json!({ "groups": groups.iter().map(Group::to_json).collect::<Vec<_>>() })))?;
        return Ok(0);
    }
    for group in &groups {
        let unfinished = group.runs.iter().filter(|run| run.is_unfinished()).count();
        say::result(format_args!(
            "{}: mean return {} over {} ({unfinished} unfinished)",
            group.name,
            page::score(group),
            say::count(group.runs.len(), "run")
        ))?;
    }
    Ok(0)
}
