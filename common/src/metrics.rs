//! Numbers by name, as an update reports them.

use serde::{Serialize, Serializer};

/// In the order that they were added. One that is not finite is written as null.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(pub Vec<(&'static str, f64)>);

impl Metrics {
    pub fn add(&mut self, name: &'static str, value: f64) {
        self.0.push((name, value));
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| *own == name).map(|(_, value)| *value)
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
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
