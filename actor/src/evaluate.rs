//! Playing whole episodes to judge a policy, on an instance that training never sees.

use std::sync::atomic::{AtomicBool, Ordering};

use troupe_common::say;
use troupe_common::seed::{Purpose, Rng};
use troupe_envs::{Environments, Fault, FaultKind, Group};
use troupe_policy::{Acting, Manner};

pub struct Evaluation<'a> {
    /// The instance's.
    pub index: usize,
    pub seed: u64,
    pub episodes: usize,
    /// An episode is cut off here, since a greedy policy can go round in circles for ever.
    pub max_steps: u64,
    pub manner: Manner,
    pub abandon: &'a AtomicBool,
}

/// Called before each step, with the number of episodes done so far.
pub type Watcher<'a> = &'a mut dyn FnMut(&mut Environments, &Group, usize) -> Result<(), Fault>;

impl Evaluation<'_> {
    /// Each episode's raw return. They depend on the seed and the policy alone.
    pub fn play(
        &self,
        environments: &mut Environments,
        acting: &mut Acting,
        watch: Watcher,
    ) -> Result<Vec<f64>, Fault> {
        let mut scores = Vec::new();
        while scores.len() < self.episodes {
            let mut rng = Rng::at(self.seed, Purpose::Evaluation, &[scores.len() as u64]);
            let mut group = Group::new(self.index, vec![(rng.next_u64() >> 33) as u32], Vec::new());
            environments.open(&mut [&mut group]);
            let played = self.play_on(&mut group, environments, acting, (&mut rng, &mut scores), watch);
            environments.close(&group);
            played?;
        }
        Ok(scores)
    }

    /// Plays until there are enough scores, or until an episode is cut off: only a new instance ends that one.
    fn play_on(
        &self,
        group: &mut Group,
        environments: &mut Environments,
        acting: &mut Acting,
        (rng, scores): (&mut Rng, &mut Vec<f64>),
        watch: Watcher,
    ) -> Result<(), Fault> {
        group.fault.take().map_or(Ok(()), Err)?;
        let (network, unusable) = (acting.network.clone(), |what| Fault::new(FaultKind::Unusable, what));
        if let Some(spaces) = environments.spaces().filter(|spaces| **spaces != network.spaces) {
            let fix = "use the environment, arguments and wrappers that it was trained with";
            return Err(unusable(format!(
                "the environment has {spaces}, and the policy has {}\n  fix: {fix}",
                network.spaces.against(spaces)
            )));
        }
        let (mut state, mut score, mut steps) = (vec![0.0; network.state_width()], 0.0, 0);
        while scores.len() < self.episodes {
            if self.abandon.load(Ordering::Relaxed) {
                return Err(Fault::new(FaultKind::Bystander, "the actor is leaving"));
            }
            watch(environments, group, scores.len())?;
            acting.add(&group.observations, &group.masks, &state, |_| Rng(rng.next_u64()));
            for decision in acting.decide(self.manner).map_err(|error| unusable(format!("{error:#}")))? {
                if !decision.is_finite() {
                    return Err(unusable("the policy's output is not finite".into()));
                }
                group.samples.copy_from_slice(decision.action);
                state.copy_from_slice(decision.state);
            }
            environments.step(&mut [group]);
            group.fault.take().map_or(Ok(()), Err)?;
            (score, steps) = (score + group.rewards[0], steps + 1);
            if !group.episodes.is_empty() {
                scores.push(score);
                (score, steps) = (0.0, 0);
                state.fill(0.0);
            } else if steps == self.max_steps {
                say::warning(format_args!(
                    "an evaluation episode was cut off after {steps} steps (eval.max_steps), and counts with its return so far"
                ));
                scores.push(score);
                break;
            }
        }
        Ok(())
    }
}
