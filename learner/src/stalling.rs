//! Whether a run is learning and, if it is not, the likely cause.

use troupe_common::config::{Config, Memory};
use troupe_common::metrics::{Metrics, mean_and_deviation};
use troupe_common::say;
use troupe_common::trajectory::Trajectory;
use troupe_runs::Progress;

/// A shorter run is a try-out.
const FEWEST_UPDATES: u64 = 20;
const FEWEST_STEPS: u64 = 10_000;
/// The first episodes that later ones are held to.
const FIRST_EPISODES: usize = 30;
/// How much of a metric's running mean each update replaces.
const SMOOTHING: f64 = 0.1;

/// What a run has shown since its start.
#[derive(Default)]
pub struct Signs {
    first_scores: Vec<f64>,
    /// The first step's reward, and whether any other has differed.
    reward: Option<(f32, bool)>,
    first: Metrics,
    /// Running means.
    lately: Metrics,
}

impl Signs {
    pub fn note<'a>(&mut self, batch: impl Iterator<Item = &'a Trajectory>, metrics: &Metrics) {
        for trajectory in batch {
            let room = FIRST_EPISODES - self.first_scores.len();
            self.first_scores.extend(trajectory.episodes.iter().take(room).map(|episode| episode.score));
            if self.reward.is_none_or(|(_, varies)| !varies) {
                for (_, &reward) in trajectory.rewards.iter().enumerate().filter(|(at, _)| trajectory.has_step(*at)) {
                    let (first, varies) = self.reward.get_or_insert((reward, false));
                    *varies |= reward != *first;
                }
            }
        }
        for (name, value) in metrics.0.iter().filter(|(_, value)| value.is_finite()) {
            match self.lately.0.iter_mut().find(|(known, _)| known == name) {
                Some((_, mean)) => *mean += SMOOTHING * (value - *mean),
                None => [&mut self.first, &mut self.lately].into_iter().for_each(|all| all.add(name, *value)),
            }
        }
    }

    /// One sentence, once half of the run has passed and its return is no better than at first.
    pub fn diagnosis(&self, config: &Config, progress: &Progress) -> Option<String> {
        if progress.updates < FEWEST_UPDATES || progress.steps < FEWEST_STEPS.max(config.steps / 2) {
            return None;
        }
        if progress.episodes == 0 {
            return Some(
                "no episode has ended, so there is no return to judge by: the TimeLimit wrapper ends them".into(),
            );
        }
        let later = (progress.episodes as usize).saturating_sub(self.first_scores.len());
        let last: Vec<f64> = progress.window.iter().rev().take(later).map(|episode| episode.score).collect();
        if last.len() < 5 {
            return None;
        }
        let [(before, spread), (now, last_spread)] =
            [&self.first_scores, &last].map(|scores| mean_and_deviation(scores));
        let error = (spread.powi(2) / self.first_scores.len() as f64 + last_spread.powi(2) / last.len() as f64).sqrt();
        let [shown_before, shown_now] = [before, now].map(say::number);
        (now - before <= error).then(|| {
            let cause = self.cause(config, progress, spread == 0.0 && last_spread == 0.0);
            format!("the mean return was {shown_before} at first and is {shown_now} now: {cause}")
        })
    }

    fn cause(&self, config: &Config, progress: &Progress, is_return_constant: bool) -> String {
        let lately = |name| self.lately.get(name).unwrap_or(f64::NAN);
        let first_entropy = self.first.get("entropy").filter(|entropy| *entropy > 0.0).unwrap_or(f64::NAN);
        let memory = if config.network.memory == Memory::None {
            ", and network.memory = lstm may help if it hides the state"
        } else {
            ""
        };
        match self.reward {
            Some((reward, false)) if is_return_constant => format!(
                "every reward so far was {reward}, so no action looks better than another. Shape the reward, explore with a \
                 bonus, or start from demonstrations"
            ),
            _ if progress.gradient_steps == 0 => {
                "no gradient step has been taken. Lower replay.start, or raise replay.ratio".into()
            }
            _ if lately("approx_kl") > 0.1 => format!(
                "each update moves the policy too far (approx_kl is {}). Lower train.lr, or set train.target_kl",
                say::number(lately("approx_kl"))
            ),
            _ if lately("entropy").abs() < 0.05 * first_entropy && !config.replays() => {
                "the policy has stopped exploring. Raise train.entropy, or lower train.lr".into()
            }
            _ if lately("approx_kl") < 1e-6 && lately("entropy") > 0.99 * first_entropy => {
                "the policy has hardly moved. Raise train.lr".into()
            }
            _ if lately("explained_variance") < 0.05 => format!(
                "the observation does not predict the return (explained_variance is {}). `troupe check` tests the environment{memory}",
                say::number(lately("explained_variance"))
            ),
            _ => "no metric looks wrong, so it may need more steps. `troupe check` tests whether the action matters"
                .into(),
        }
    }
}
