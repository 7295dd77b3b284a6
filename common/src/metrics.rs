//! Numbers by name, as an update reports them.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::error::Refusal;
use crate::refuse;

/// What a line of `metrics.jsonl` has whatever the algorithm, and so no user's metric may be called.
const TAKEN: &str = "step update seconds steps_per_s episodes return_mean length_mean returns pool_score level policies \
    learner_wait actors time info info_share lag_mean lr epsilon grad_norm held_out_loss";

/// For a metric that an algorithm or a callback logs.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    if name.is_empty() || name.len() > 100 || !name.chars().all(|c| c.is_alphanumeric() || "_/-".contains(c)) {
        refuse!("a metric cannot be called {name:?}\n  fix: use up to 100 letters, digits, _, - and /");
    }
    if TAKEN.split(' ').any(|taken| taken == name) || name.starts_with("eval_") {
        refuse!("troupe logs `{name}` or its like itself\n  fix: give your metric another name");
    }
    Ok(())
}

/// In the order that they were added. One that is not finite is written as null.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(pub Vec<(String, f64)>);

impl Metrics {
    pub fn add(&mut self, name: &str, value: f64) {
        self.0.push((name.into(), value));
    }

    /// Each name's mean over those that have a number for it.
    pub fn mean(all: &[Self]) -> Self {
        let mut means = Self::default();
        for (name, _) in all.iter().flat_map(|own| &own.0) {
            let values: Vec<f64> = all.iter().filter_map(|own| own.get(name)).filter(|x| !x.is_nan()).collect();
            if means.get(name).is_none() {
                means.add(name, values.iter().sum::<f64>() / values.len() as f64);
            }
        }
        means
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| *own == name).map(|(_, value)| *value)
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

/// `None` if there are none.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// Each name's mean and count.
pub fn means_by_name<'a>(numbers: impl Iterator<Item = &'a (String, f64)>) -> BTreeMap<String, (f64, usize)> {
    let mut sums = BTreeMap::<&String, (f64, usize)>::new();
    for (name, value) in numbers {
        let (sum, count) = sums.entry(name).or_default();
        *sum += value;
        *count += 1;
    }
    sums.into_iter().map(|(name, (sum, count))| (name.clone(), (sum / count as f64, count))).collect()
}

/// The standard deviation is that of the values themselves, not an estimate of a larger population's.
pub fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    // Equal values must show no spread, which rounding in their sum would give them.
    if let [first, rest @ ..] = values
        && rest.iter().all(|value| value == first)
    {
        return (*first, 0.0);
    }
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt())
}

/// Whether a count that went from `before` to `after` has passed a multiple of `every`, which is 0 for never.
pub fn passes_multiple(before: u64, after: u64, every: u64) -> bool {
    before.checked_div(every) != after.checked_div(every)
}
