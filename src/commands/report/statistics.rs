//! Means over runs, with how far they can be trusted.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use troupe_common::metrics::mean_and_deviation;
use troupe_common::say;
use troupe_common::seed::{Purpose, Rng};

const RESAMPLES: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// The 95% confidence interval, unless there is only one run.
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    /// By Student's t. `None` if there are no values.
    pub fn of_mean(values: &[f64]) -> Option<Self> {
        let (mean, deviation) = mean_and_deviation(values);
        let freedom = values.len().checked_sub(1)? as f64;
        let half = StudentsT::new(0.0, 1.0, freedom).ok().map(|t| t.inverse_cdf(0.975) * deviation / freedom.sqrt());
        Some(Self { mean, interval: half.map(|half| [mean - half, mean + half]) })
    }

    /// The mean of the middle half of all tasks' scores, with a bootstrap that redraws each task's runs
    /// (Agarwal et al., 2021).
    pub fn of_interquartile_mean(tasks: &[Vec<f64>]) -> Self {
        let mut rng = Rng::at(0, Purpose::Bootstrap, &[]);
        let mut redrawn = |_| {
            let mut all = Vec::new();
            tasks.iter().for_each(|runs| all.extend(runs.iter().map(|_| runs[rng.below(runs.len())])));
            interquartile_mean(all)
        };
        let interval = tasks.iter().any(|runs| runs.len() > 1).then(|| {
            let mut all: Vec<f64> = (0..RESAMPLES).map(&mut redrawn).collect();
            all.sort_by(f64::total_cmp);
            [all[RESAMPLES / 40], all[RESAMPLES - 1 - RESAMPLES / 40]]
        });
        Self { mean: interquartile_mean(tasks.concat()), interval }
    }
}

fn interquartile_mean(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    mean_and_deviation(&values[values.len() / 4..values.len() - values.len() / 4]).0
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&say::number(self.mean))?;
        self.interval.map_or(Ok(()), |[low, high]| write!(f, " [{}, {}]", say::number(low), say::number(high)))
    }
}
