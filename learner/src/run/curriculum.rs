//! Moving the environments to the next level, once episodes on the present one are good enough.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use troupe_common::calls::Call;
use troupe_common::config::{Config, Curriculum};
use troupe_common::metrics::mean;
use troupe_common::say;
use troupe_common::trajectory::Episode;
use troupe_runs::{Level, Progress};

use crate::dispatch::Delivered;

/// A run ends if its first so many episodes all lack the metric.
const PATIENCE: usize = 10;

fn metric_of(episode: &Episode, metric: &str) -> Option<f64> {
    match metric.split_once('.') {
        Some(("info", key)) => episode.info(key),
        Some((_, policy)) => episode.returns.iter().find(|(name, _)| name == policy).map(|(_, own)| *own),
        None if metric == "length_mean" => Some(episode.length as f64),
        None if metric == "pool_score" => episode.outcome,
        None => Some(episode.score),
    }
}

fn enter(curriculum: &Curriculum, progress: &mut Progress, position: usize) {
    let Some(call) = curriculum.call(position, progress.updates) else { return };
    say::note(format_args!(
        "curriculum: from step {}, level {position} is played: {}({})",
        progress.steps, call.method, curriculum.levels[position]
    ));
    progress.level = Some(Level { position, call: progress.calls.len(), ..Level::default() });
    progress.calls.push(call);
}

/// Sets the first level or, where the call for the present one was taken back or has been changed, that one again.
pub(super) fn begin(Config { curriculum, .. }: &Config, progress: &mut Progress) {
    progress.level.take_if(|_| curriculum.call.is_none());
    let is_same = |made: &Call, level: &Level| curriculum.call(level.position, made.version).as_ref() == Some(made);
    match &progress.level {
        Some(level) if progress.calls.get(level.call).is_some_and(|made| is_same(made, level)) => {}
        level => {
            let position = level.as_ref().map_or(0, |level| level.position);
            enter(curriculum, progress, position.min(curriculum.levels.len().saturating_sub(1)));
        }
    }
}

pub(super) fn is_on_last_level(config: &Config, progress: &Progress) -> bool {
    progress.level.as_ref().is_none_or(|level| level.position + 1 >= config.curriculum.levels.len())
}

fn check_metric(config: &Config, progress: &Progress) -> Result<()> {
    let (metric, window) = (&config.curriculum.metric, &progress.window);
    // With self-play, only some games are against the pool.
    let is_known = metric == "pool_score" && config.self_play.pool > 0;
    if is_known || window.len() < PATIENCE || window.iter().any(|episode| metric_of(episode, metric).is_some()) {
        return Ok(());
    }
    let named = |episode: &Episode| {
        let info = episode.info.iter().map(|(key, _)| format!("info.{key}"));
        info.chain(episode.returns.iter().map(|(name, _)| format!("returns.{name}"))).collect::<Vec<_>>()
    };
    let known: BTreeSet<String> = window.iter().flat_map(named).chain(["return_mean".into()]).collect();
    bail!(
        "`curriculum.metric` is `{metric}`, and none of {} episodes has had that\n  fix: use one of {}, or put the key in \
         every episode's last `info`",
        window.len(),
        known.into_iter().collect::<Vec<_>>().join(", ")
    )
}

/// Takes in a batch that `progress` has already counted.
pub(super) fn follow(config: &Config, progress: &mut Progress, delivered: &[Delivered]) -> Result<()> {
    let curriculum = &config.curriculum;
    if progress.level.as_ref().is_some_and(|level| level.position == 0) {
        check_metric(config, progress)?;
    }
    let Some(level) = &mut progress.level else { return Ok(()) };
    if level.metric != curriculum.metric {
        level.metric = curriculum.metric.clone();
        level.values.clear();
    }
    let mut episodes = Vec::new();
    for part in delivered.iter().filter(|part| part.version.0 >= progress.calls[level.call].version) {
        let steps = level.steps.entry(part.group.0).or_default();
        let timed = part.trajectory.timed_episodes(part.envs.len());
        episodes.extend(timed.filter(|(step, episode)| episode.length <= *steps + *step as u64 + 1));
        *steps += config.rollout.length as u64;
    }
    episodes.sort_by_key(|(step, _)| *step);
    level.episodes += episodes.len() as u64;
    // A flag such as `is_success` may be there only when it is true.
    let absent = curriculum.metric.starts_with("info.").then_some(0.0);
    level.values.extend(episodes.iter().filter_map(|(_, episode)| metric_of(episode, &curriculum.metric).or(absent)));
    level.values.drain(..level.values.len().saturating_sub(curriculum.episodes));
    if level.values.len() == curriculum.episodes && mean(level.values.iter().copied()) >= curriculum.threshold {
        let next = level.position + 1;
        enter(curriculum, progress, next);
    }
    Ok(())
}
