//! Finding runs, and reading the metrics that a report shows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use troupe_common::config::{Config, Difference, Waiver};
use troupe_common::error::Refusal;
use troupe_common::experiment::{Change, Experiment};
use troupe_common::trajectory::Episode;
use troupe_common::{refuse, say};
use troupe_runs::{Folder, Outcome, Status};

pub const RETURN: &str = "return_mean";
const SUCCESS: &str = "info.is_success";
const EVAL_SUCCESS: &str = "eval_info.is_success";
/// Those that a report shows wherever runs have them, each with its heading.
pub const SCORES: [(&str, &str); 7] = [
    (RETURN, "return"),
    (SUCCESS, "success rate"),
    ("eval_return_mean", "evaluation return"),
    (EVAL_SUCCESS, "evaluation success rate"),
    ("pool_score", "score against the pool"),
    ("random_score", "score against random play"),
    ("held_out_loss", "held-out loss"),
];

#[derive(Clone, Copy)]
pub struct Point {
    pub step: f64,
    pub seconds: f64,
    pub value: f64,
}

pub struct Run {
    pub name: String,
    pub config: Config,
    pub status: Status,
    pub experiment: Experiment,
    pub waived: BTreeSet<Waiver>,
    pub curves: BTreeMap<String, Vec<Point>>,
    /// The name of each number in its last line.
    pub known: Vec<String>,
}

/// A key of `info` may have dots of its own.
fn number(line: &Value, name: &str) -> Option<f64> {
    line[name].as_f64().or_else(|| name.split_once('.').and_then(|(table, rest)| number(line.get(table)?, rest)))
}

/// As [`number`]. Release 0.1 took a success rate over only those episodes that had the key, and gave their share.
fn metric(line: &Value, name: &str) -> Option<f64> {
    let share = line["info_share"][Episode::SUCCESS].as_f64().filter(|_| name == SUCCESS);
    number(line, name).map(|value| value * share.unwrap_or(1.0))
}

fn names(line: &Value) -> Vec<String> {
    let own = |(key, value): (&String, &Value)| match value {
        Value::Object(_) => names(value).into_iter().map(|inner| format!("{key}.{inner}")).collect(),
        _ => vec![key.clone()],
    };
    line.as_object().into_iter().flatten().flat_map(own).collect()
}

impl Run {
    fn open(folder: &Path, asked: Option<&str>) -> Result<Self> {
        let folder = Folder(folder.into());
        let config = folder.config()?;
        let wanted: BTreeSet<&str> = SCORES.iter().map(|(name, _)| *name).chain(asked).collect();
        let metrics = std::fs::read(folder.metrics_file()).unwrap_or_default();
        let mut curves = BTreeMap::<String, Vec<Point>>::new();
        let mut last = Value::Null;
        for (position, text) in metrics.split_inclusive(|&byte| byte == b'\n').enumerate() {
            match serde_json::from_slice(text) {
                Ok(line) => last = line,
                // A live run may be in the middle of its last line.
                Err(_) if !text.ends_with(b"\n") || text.trim_ascii().is_empty() => continue,
                Err(error) => {
                    let file = folder.metrics_file();
                    say::warning(format_args!("line {} of {} is left out: {error}", position + 1, file.display()));
                    continue;
                }
            }
            for &name in &wanted {
                if let [Some(step), Some(seconds), Some(value)] =
                    ["step", "seconds", name].map(|key| metric(&last, key))
                {
                    curves.entry(name.into()).or_default().push(Point { step, seconds, value });
                }
            }
        }
        let (status, origin) = (Status::of_folder(&folder)?, folder.origin());
        let mut experiment = Experiment::of(&config, &origin);
        // Release 0.1 kept no history, but a run that a resume cut short has gone past its own end.
        let step = status.summary.steps;
        if experiment.changes.is_empty() && step >= config.steps + 2 * config.batch_steps() as u64 {
            let difference = Difference { key: "steps".into(), old: "more".into(), new: config.steps.to_string() };
            experiment.changes.push(Change { step, difference });
        }
        Ok(Self {
            name: folder.to_string(),
            config,
            status,
            experiment,
            waived: origin.waived,
            curves,
            known: names(&last),
        })
    }

    pub fn is_unfinished(&self) -> bool {
        !matches!(self.status.summary.status, Outcome::Finished | Outcome::Solved)
    }

    pub fn last(&self, metric: &str) -> Option<f64> {
        if metric == RETURN { self.status.summary.return_mean } else { Some(self.curves.get(metric)?.last()?.value) }
    }
}

/// An environment may say `is_success` only on success. So where any run on it has, the others' episodes have all failed.
pub fn count_failures(runs: &mut [Run]) {
    for (success, played) in [(SUCCESS, RETURN), (EVAL_SUCCESS, "eval_return_mean")] {
        let has_any = |run: &&Run| run.curves.contains_key(SUCCESS) || run.curves.contains_key(EVAL_SUCCESS);
        let envs: BTreeSet<String> = runs.iter().filter(has_any).map(|run| run.config.env.clone()).collect();
        for run in runs.iter_mut().filter(|run| envs.contains(&run.config.env)) {
            let known = run.curves.remove(success).unwrap_or_default();
            let rate =
                |step: f64| known.binary_search_by(|own| own.step.total_cmp(&step)).map_or(0.0, |at| known[at].value);
            let curve = run
                .curves
                .get(played)
                .map(|all| all.iter().map(|&own| Point { value: rate(own.step), ..own }).collect());
            run.curves.extend(curve.map(|curve| (success.into(), curve)));
        }
    }
}

/// It enters no run's folder, and no hidden one. It follows no link, but for one that is itself a run.
fn runs_under(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = std::fs::read_dir(folder).into_iter().flatten().flatten().collect();
    entries.sort_by_key(|entry| entry.file_name());
    let inside = |entry: std::fs::DirEntry| match entry.path() {
        path if Folder(path.clone()).is_a_runs() => vec![path],
        _ if entry.file_name().as_encoded_bytes().starts_with(b".") => Vec::new(),
        path if entry.file_type().is_ok_and(|kind| kind.is_dir()) => runs_under(&path),
        _ => Vec::new(),
    };
    entries.into_iter().flat_map(inside).collect()
}

/// Each once, however often it is named.
pub fn find(paths: &[PathBuf], metric: Option<&str>) -> Result<Vec<Run>, Refusal> {
    let mut seen = BTreeSet::new();
    let mut runs = Vec::new();
    // A shell's `*` also names the logs beside a sweep's runs.
    for path in paths.iter().filter(|path| !(path.is_file() && path.with_extension("").is_dir())) {
        let found = if Folder(path.clone()).is_a_runs() { Vec::new() } else { runs_under(path) };
        let is_named = found.is_empty();
        for folder in if is_named { vec![path.clone()] } else { found } {
            match Run::open(&folder, metric) {
                Ok(_) if !folder.canonicalize().is_ok_and(|real| seen.insert(real)) => {}
                Ok(run) => runs.push(run),
                Err(error) if is_named => refuse!(
                    "{} is not a run's folder, and has none under it: {error:#}\n  fix: name folders that `troupe train` or \
                     `troupe sweep` wrote",
                    folder.display()
                ),
                Err(error) => say::warning(format_args!("{} is left out: {error:#}", folder.display())),
            }
        }
    }
    if runs.is_empty() {
        refuse!("no run there can be read\n  fix: name folders that `troupe train` or `troupe sweep` wrote");
    }
    Ok(runs)
}
