//! A leased group, with all that its actor keeps of it: its rows so far, memories, and games against opponents.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use troupe_common::config::Config;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::trajectory::{ActorTime, Episode, Trajectory};
use troupe_envs::{Environments, Group};

use crate::Players;
use crate::sheet::{Carried, Sheet};

const DAMAGED: &str = "a lease's snapshot is damaged";

/// A game in which an earlier version has every seat but one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Match {
    pub opponent: u64,
    pub seat: usize,
}

impl Match {
    /// For the game that this environment begins at this step of its own.
    fn draw(config: &Config, players: &Players, index: usize, step: u64) -> Option<Self> {
        let mut rng = Rng::at(config.seed, Purpose::Opponent, &[index as u64, step]);
        let opponent = *players.pool.get(rng.below(players.pool.len()))?;
        let seat = rng.below(players.lineup.seats());
        (f64::from(rng.unit()) < config.self_play.share).then_some(Self { opponent, seat })
    }
}

/// The actor's own part of the snapshot of a vector or PettingZoo environment. That of any other is its memory.
#[derive(Serialize, Deserialize)]
struct Saved<C> {
    sheets: Vec<C>,
    matches: Vec<Option<Match>>,
}

pub struct Held {
    pub lease: u64,
    pub group: Group,
    /// One for each policy, from the first rollout on.
    pub(crate) sheets: Vec<Sheet>,
    /// With self-play, one for each environment.
    pub(crate) matches: Vec<Option<Match>>,
    /// The actor's own part of the lease's snapshot, until the first rollout.
    saved: Vec<u8>,
    has_gaps: bool,
    episodes: Vec<Episode>,
    episode_steps: Vec<u32>,
    steps: u64,
    pub(crate) time: ActorTime,
}

impl Held {
    /// A snapshot is the environments' own part, then the actor's, then the number of bytes in that as a u64.
    pub fn new(lease: u64, first: usize, seeds: Vec<u32>, mut snapshot: Vec<u8>) -> Result<Self> {
        let mut saved = Vec::new();
        if let Some((rest, length)) = snapshot.split_last_chunk() {
            let start = rest.len().checked_sub(u64::from_le_bytes(*length) as usize).context(DAMAGED)?;
            saved = rest[start..].into();
            snapshot.truncate(start);
        }
        Ok(Self {
            lease,
            group: Group::new(first, seeds, snapshot),
            sheets: Vec::new(),
            matches: Vec::new(),
            saved,
            has_gaps: false,
            episodes: Vec::new(),
            episode_steps: Vec::new(),
            steps: 0,
            time: ActorTime::default(),
        })
    }

    fn take_up(&mut self, config: &Config, players: &Players, step: u64) -> Result<()> {
        self.has_gaps = players.lineup.has_gaps(config);
        let Saved { sheets, matches } = match std::mem::take(&mut self.saved) {
            bytes if self.has_gaps && !bytes.is_empty() => rmp_serde::from_slice(&bytes).context(DAMAGED)?,
            bytes => {
                Saved { sheets: vec![Carried::of_states(bytemuck::pod_collect_to_vec(&bytes))], matches: Vec::new() }
            }
        };
        let mut sheets = sheets.into_iter();
        for (policy, acting) in players.newest.iter().enumerate() {
            let slots = self.group.indices.len() * players.lineup.members(policy).len();
            let carried = sheets.next().unwrap_or_default();
            self.sheets.push(Sheet::new(&acting.network, slots, config.rollout.length, carried)?);
        }
        self.matches = matches;
        if config.self_play.pool > 0 && self.matches.len() != self.group.indices.len() {
            self.matches = self.group.indices.clone().map(|index| Match::draw(config, players, index, step)).collect();
        }
        Ok(())
    }

    pub(crate) fn begin(&mut self, config: &Config, players: &Players, step: u64) -> Result<()> {
        if self.sheets.is_empty() {
            self.take_up(config, players, step)?;
        }
        self.sheets.iter_mut().for_each(Sheet::begin);
        Ok(())
    }

    /// Writes down what the environments' step gave. `step` counts from the run's start.
    pub(crate) fn record(&mut self, config: &Config, players: &Players, step: u64) {
        let Self { group, sheets, matches, .. } = self;
        sheets.iter_mut().zip(&group.policies).for_each(|(sheet, slots)| sheet.note_answers(slots));
        self.steps += group.steps;
        for ended in group.ended.drain(..) {
            let next = || Match::draw(config, players, group.indices.start + ended.env, step + 1);
            let played = matches.get_mut(ended.env).and_then(|game| std::mem::replace(game, next()));
            self.episodes.push(ended.judged(&players.lineup, played.map(|game| game.seat)));
            self.episode_steps.extend(self.has_gaps.then_some((step % config.rollout.length as u64) as u32));
        }
    }

    fn own_snapshot(&self) -> Vec<u8> {
        if !self.has_gaps {
            return bytemuck::cast_slice(&self.sheets[0].carried.states).into();
        }
        let saved =
            Saved { sheets: self.sheets.iter().map(|own| &own.carried).collect(), matches: self.matches.clone() };
        rmp_serde::to_vec_named(&saved).expect("a snapshot is plain data")
    }

    /// The rollout just collected, unless a fault ended it.
    pub fn finish(&mut self, environments: &mut Environments) -> Option<Trajectory> {
        let saved = self.group.fault.is_none().then(|| environments.save(&mut self.group)).flatten();
        if self.group.fault.is_some() {
            return None;
        }
        let sheets = self.sheets.iter_mut().zip(&self.group.policies);
        let mut others: Vec<Trajectory> =
            sheets.map(|(sheet, slots)| sheet.finish(slots, self.has_gaps, environments.gives_cut_masks())).collect();
        let first = others.remove(0);
        let snapshot = saved.map(|theirs| {
            let own = self.own_snapshot();
            [&theirs[..], &own, &(own.len() as u64).to_le_bytes()].concat()
        });
        Some(Trajectory {
            others,
            episodes: std::mem::take(&mut self.episodes),
            episode_steps: std::mem::take(&mut self.episode_steps),
            steps: std::mem::take(&mut self.steps) * u64::from(self.has_gaps),
            opponents: self.matches.iter().flatten().map(|game| game.opponent).collect(),
            snapshot: snapshot.unwrap_or_default().into(),
            time: self.time,
            ..first
        })
    }
}
