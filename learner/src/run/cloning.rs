//! Batches from demonstrations, and the loss on the episodes that are held out of them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use troupe_common::config::Config;
use troupe_common::metrics::Metrics;
use troupe_common::origin::Rules;
use troupe_common::parts::Parts;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::trajectory::{GroupId, Trajectory, WeightsVersion};
use troupe_common::{refuse, say};
use troupe_graph::Later;
use troupe_policy::{Acting, MakeEngine, Manner, Policy};

use super::Run;
use super::algorithms::Algorithms;
use super::experience::Experience;
use super::state::State;
use crate::Spool;
use crate::dispatch::{Batch, Delivered};
use crate::recorder::HELD_OUT_LOSS;
use crate::spool::Rows;

/// One episode in so many is held out.
const HELD_OUT_EVERY: usize = 10;
/// No more episodes are held out once those have so many steps.
const MOST_HELD_OUT: u64 = 50_000;
/// Whole episodes are held out only if they are no more than this share of all steps.
const MOST_HELD_OUT_SHARE: f64 = 0.25;
/// Held-out sequences that go through the network together.
const TOGETHER: usize = 64;
const STATES: &str = "demonstrations.states";

pub(super) struct Cloning<'a> {
    config: &'a Config,
    spool: Spool,
    /// The episodes that are trained on, each with the steps of those before it.
    trained: Vec<(u64, Range<u64>)>,
    steps: u64,
    held_out: Vec<Range<u64>>,
    acting: Acting,
    /// The memory of each of the batch's sequences.
    states: Vec<f32>,
    /// Whether each row also needs its reward, and what it led to.
    wants_transitions: bool,
}

fn steps_in(episodes: &[Range<u64>]) -> u64 {
    episodes.iter().map(|own| own.end - own.start).sum()
}

/// Those to train on, and those to hold out. Where whole episodes would be too much, only the end of one is held out.
fn split(episodes: &[Range<u64>], rules: Rules) -> [Vec<Range<u64>>; 2] {
    let every = HELD_OUT_EVERY.min(episodes.len());
    let mut parts = [Vec::new(), Vec::new()];
    let mut held = 0;
    for (number, episode) in (1..).zip(episodes) {
        let is_held = number % every == 0 && held < MOST_HELD_OUT;
        held += if is_held { episode.end - episode.start } else { 0 };
        parts[usize::from(is_held)].push(episode.clone());
    }
    let (all, [trained, held_out]) = (steps_in(episodes), &mut parts);
    if episodes.len() == 1 || rules >= Rules::STRICT && held as f64 > MOST_HELD_OUT_SHARE * all as f64 {
        let longest = held_out.iter().max_by_key(|own| own.end - own.start).expect("some were held out").clone();
        let middle = longest.end - all.div_ceil(HELD_OUT_EVERY as u64).min(longest.end - longest.start - 1).max(1);
        trained.extend(held_out.drain(..).map(|own| if own == longest { own.start..middle } else { own }));
        trained.retain(|own| !own.is_empty());
        held_out.push(middle..longest.end);
    }
    parts
}

impl<'a> Cloning<'a> {
    pub fn new(
        config: &'a Config,
        spool: Spool,
        policy: &Policy,
        parts: &Parts,
        engine: MakeEngine,
        wants_transitions: bool,
    ) -> Result<Self> {
        let name = config.algorithm_name();
        if let Some(lacking) = spool.lacking.as_ref().filter(|_| wants_transitions) {
            refuse!("{name} learns from rewards and endings, and {lacking}");
        }
        if wants_transitions && policy.network.state_width() > 0 {
            refuse!(
                "{name} learns from single transitions, so it cannot train `network.memory`\n  fix: set that to none"
            );
        }
        if policy.network.state_width() > 0 && policy.network.head.decisions.log_prob.is_none() {
            refuse!(
                "with `network.memory`, {name} must act by a distribution that has log-probabilities\n  fix: use one, or no memory"
            );
        }
        if spool.steps() < 2 {
            refuse!("the demonstrations have {}\n  fix: record more", say::count(spool.steps() as usize, "step"));
        }
        let [trained, held_out] = split(&spool.episodes, policy.origin.rules);
        let held = match spool.episodes.len() {
            1 => "its last tenth is".into(),
            _ if !spool.episodes.contains(&held_out[0]) => format!("the last {} steps of one are", steps_in(&held_out)),
            _ => format!(
                "{} of them, with {} steps, {}",
                held_out.len(),
                steps_in(&held_out),
                if held_out.len() == 1 { "is" } else { "are" }
            ),
        };
        say::note(format_args!(
            "learning from {} steps in {}; {held} held out",
            spool.steps(),
            say::count(spool.episodes.len(), "episode")
        ));
        let mut steps = 0;
        let place = |own: Range<u64>| {
            steps += own.end - own.start;
            (steps - (own.end - own.start), own)
        };
        let trained = trained.into_iter().map(place).collect();
        let width = config.envs * policy.network.state_width();
        let states = if parts.named.is_empty() { vec![0.0; width] } else { parts.floats(STATES, width)? };
        let cloning =
            Self { config, spool, trained, steps, held_out, acting: policy.acting(engine)?, states, wants_transitions };
        if wants_transitions
            && !(0..steps).any(|position| cloning.transition(position).is_ok_and(|found| found.is_some()))
        {
            refuse!("each episode of the demonstrations is one step that did not terminate\n  fix: record longer ones");
        }
        Ok(cloning)
    }

    /// The step at this position and the one that it led to, or its own if it terminated. What an episode that was cut
    /// off led to is not known.
    fn transition(&self, position: u64) -> Result<Option<[u64; 2]>> {
        let (step, is_last) = self.find(position);
        Ok(if is_last {
            (self.spool.read([step])?.terminated == [1]).then_some([step; 2])
        } else {
            Some([step, step + 1])
        })
    }

    /// Each row is an episode of one step, which is cut off at the observation that it led to.
    fn transitions(&self, update: u64) -> Result<Trajectory> {
        let mut rng = Rng::at(self.config.seed, Purpose::Demonstrations, &[update]);
        let mut drawn = Vec::new();
        while drawn.len() < self.config.batch_steps() {
            drawn.extend(self.transition(rng.below(self.steps as usize) as u64)?);
        }
        let mut rows = self.spool.read(drawn.iter().map(|[step, _]| *step))?;
        let next = self.spool.read(drawn.iter().filter(|[step, next]| next != step).map(|[_, next]| *next))?;
        rows.observations.extend_from_within(..self.config.envs * self.spool.spaces.row_bytes());
        Ok(Trajectory {
            observations: rows.observations.into(),
            cut_observations: next.observations.into(),
            end_masks: [&rows.masks[..self.config.envs * self.acting.network.actions.mask_width], &next.masks].concat(),
            masks: rows.masks,
            actions: rows.actions,
            log_probs: vec![0.0; drawn.len()],
            rewards: rows.rewards,
            terminated: drawn.iter().map(|[step, next]| u8::from(next == step)).collect(),
            truncated: drawn.iter().map(|[step, next]| u8::from(next != step)).collect(),
            ..Trajectory::default()
        })
    }

    /// The step at this position among those that are trained on, and whether it is its episode's last.
    fn find(&self, position: u64) -> (u64, bool) {
        let (before, episode) = &self.trained[self.trained.partition_point(|(before, _)| *before <= position) - 1];
        let step = episode.start + position - before;
        (step, step + 1 == episode.end)
    }

    /// With memory, the sequences go round the data side by side, evenly spaced. With none, steps are drawn at random.
    fn draw(&self, update: u64) -> Vec<(u64, bool)> {
        let [sequences, length] = [self.config.envs, self.config.rollout.length].map(|count| count as u64);
        let mut rng = Rng::at(self.config.seed, Purpose::Demonstrations, &[update]);
        let position = |row: u64| match self.states.is_empty() {
            true => rng.below(self.steps as usize) as u64,
            false => (row % sequences * self.steps / sequences + update * length + row / sequences) % self.steps,
        };
        (0..sequences * length).map(position).map(|position| self.find(position)).collect()
    }

    /// Takes the memories through these rows, and gives the sum of their actions' log-probabilities.
    fn follow(acting: &mut Acting, rows: &Rows, range: Range<usize>, states: &mut [f32]) -> Result<f64> {
        let network = acting.network.clone();
        let span = |width: usize| range.start * width..range.end * width;
        let observations = &rows.observations[span(network.inputs.row_bytes)];
        acting.add(observations, &rows.masks[span(network.actions.mask_width)], states, |_| Rng(0));
        acting.dictate(&rows.actions[span(network.actions.width())]);
        let mut sum = 0.0;
        for (i, decision) in acting.decide(Manner::Dictated)?.enumerate() {
            states[i * decision.state.len()..][..decision.state.len()].copy_from_slice(decision.state);
            sum += f64::from(decision.log_prob);
        }
        Ok(sum)
    }

    fn load(&mut self, algorithms: &Algorithms) -> Result<()> {
        let policies = algorithms.policies();
        self.acting.load(policies.first().parameters.get()?, policies.first().scaling())
    }

    fn trajectory(&mut self, update: u64) -> Result<Trajectory> {
        let (steps, ends): (Vec<u64>, Vec<bool>) = self.draw(update).into_iter().unzip();
        let mut rows = self.spool.read(steps)?;
        let first_states = self.states.clone();
        let (sequences, width) = (self.config.envs, self.acting.network.state_width());
        for (step, ends) in ends.chunks(sequences).enumerate().filter(|_| width > 0) {
            Self::follow(&mut self.acting, &rows, step * sequences..(step + 1) * sequences, &mut self.states)?;
            self.states.chunks_mut(width).zip(ends).filter(|(_, ends)| **ends).for_each(|(own, _)| own.fill(0.0));
        }
        // Nothing reads the row after each sequence's last, but an encoder may take only real ones.
        rows.observations.extend_from_within(..sequences * self.spool.spaces.row_bytes());
        Ok(Trajectory {
            observations: rows.observations.into(),
            masks: rows.masks,
            actions: rows.actions,
            log_probs: vec![0.0; ends.len()],
            rewards: vec![0.0; ends.len()],
            truncated: vec![0; ends.len()],
            terminated: ends.into_iter().map(u8::from).collect(),
            last_states: self.states.clone(),
            first_states,
            ..Trajectory::default()
        })
    }

    fn held_out_loss(&mut self) -> Result<f64> {
        let width = self.acting.network.state_width();
        // With no memory, each step is a sequence.
        let singly = |own: &Range<u64>| own.clone().map(|step| step..step + 1);
        let mut sequences =
            if width > 0 { self.held_out.clone() } else { self.held_out.iter().flat_map(singly).collect() };
        sequences.sort_by_key(|own| std::cmp::Reverse(own.end - own.start));
        let mut sum = 0.0;
        for together in sequences.chunks(TOGETHER) {
            let mut states = vec![0.0; together.len() * width];
            for offset in 0..together[0].end - together[0].start {
                let going = together.iter().take_while(|own| own.start + offset < own.end);
                let count = going.clone().count();
                let rows = self.spool.read(going.map(|own| own.start + offset))?;
                sum += Self::follow(&mut self.acting, &rows, 0..count, &mut states[..count * width])?;
            }
        }
        Ok(-sum / steps_in(&self.held_out) as f64)
    }
}

impl Experience for Cloning<'_> {
    fn next_batch(&mut self, run: &mut Run, state: &State, algorithms: &Algorithms) -> Result<Option<Batch>> {
        // It gives the error of an actor that has failed.
        run.dispatch.news(Duration::ZERO)?;
        if run.is_to_stop() {
            return Ok(None);
        }
        if !self.states.is_empty() {
            self.load(algorithms)?;
        }
        let update = state.progress.updates;
        let mut trajectory = if self.wants_transitions { self.transitions(update) } else { self.trajectory(update) }?;
        self.acting.network.trajectory_shape(self.config.rollout.length).split(&mut trajectory, self.config.envs)?;
        let delivered = Delivered {
            group: GroupId(0),
            envs: 0..self.config.envs,
            version: WeightsVersion(state.progress.updates),
            actor: "demonstrations".into(),
            restarts: 0,
            crashes: 0,
            packed: Later::now(vec![algorithms.packers()[0].pack(&trajectory)?]),
            trajectory: Arc::new(trajectory),
        };
        Ok(Some(Batch {
            delivered: vec![delivered],
            actors: 0,
            dropped: 0,
            transfer: Duration::ZERO,
            wrappers: Vec::new(),
        }))
    }

    /// Seldom enough to take a tenth of the time at most.
    fn assess(&mut self, state: &mut State, algorithms: &Algorithms, metrics: &mut Metrics) -> Result<()> {
        let every = (self.config.steps / 50).max(3 * steps_in(&self.held_out));
        let is_due = state.has_passed(every) || state.progress.steps >= self.config.steps || state.steps_before == 0;
        if is_due && self.acting.network.head.decisions.log_prob.is_some() {
            self.load(algorithms)?;
            let loss = self.held_out_loss()?;
            metrics.add(HELD_OUT_LOSS, loss);
            state.progress.scores.held_out_loss = Some(loss).filter(|loss| loss.is_finite());
        }
        Ok(())
    }

    fn save(&self, parts: &mut Parts) {
        parts.put_floats(STATES, &self.states);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_is_either_trained_on_or_held_out_and_some_are_each() {
        for count in [1, 2, 9, 10, 25, 100_000] {
            let episodes: Vec<Range<u64>> = (0..count).map(|number| 7 * number..7 * (number + 1)).collect();
            let [trained, held] = split(&episodes, Rules::NEWEST).map(|own| steps_in(&own));
            assert!(trained + held == 7 * count && (1..=trained.min(MOST_HELD_OUT + 7)).contains(&held), "{count}");
        }
    }

    #[test]
    fn a_tenth_is_held_out_however_unequal_the_episodes_are() {
        let [trained, held] = split(&[0..5, 5..100], Rules::NEWEST);
        assert_eq!((trained, steps_in(&held), held[0].start), (vec![0..5, 5..90], 10, 90));
    }
}
