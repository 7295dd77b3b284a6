//! Random recipes, made by the calls that Python would make.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use troupe_algorithms::trial::Trial;
use troupe_common::config::Config;
use troupe_common::seed::Rng;
use troupe_common::space::{Space, Spaces};
use troupe_recipe::{Recipe, Tracer};

use super::{config, on_cpu, vector};

const FUNCTIONS: &str = "neg tanh abs relu sigmoid softplus elu silu gelu sin cos detach add sub mul minimum maximum lt \
    where join columns repeat transpose sum max log_softmax huber quantile_loss mean_over_rows variance_over_rows normal \
    uniform counting";

struct Author<'a> {
    tracer: Tracer<'a>,
    rng: Rng,
    /// Those that the recipe took.
    calls: Vec<Value>,
    values: Vec<u64>,
}

impl Author<'_> {
    fn call(&mut self, call: Value) -> Result<Value> {
        let answer = self.tracer.call(serde_json::from_value(call.clone())?)?;
        self.calls.push(call);
        Ok(answer)
    }

    /// The position of the first value that it gives.
    fn value(&mut self, call: Value) -> Result<u64> {
        self.call(call).map(|answer| answer[0][0].as_u64().expect("it gives a value"))
    }

    fn function(&mut self, name: &str, values: &[u64], numbers: &[u64]) -> Result<u64> {
        self.value(json!({ "function": { "name": name, "values": values, "numbers": numbers } }))
    }

    /// Mostly one of the last few.
    fn any(&mut self) -> u64 {
        let among = [self.values.len().min(4), self.values.len()][self.rng.below(2)];
        self.values[self.values.len() - 1 - self.rng.below(among)]
    }

    /// Most tries do not fit, and are refused.
    fn add_values(&mut self, count: usize) {
        let (names, wanted): (Vec<&str>, _) = (FUNCTIONS.split_whitespace().collect(), self.values.len() + count);
        while self.values.len() < wanted {
            let name = names[self.rng.below(names.len())];
            let values: Vec<u64> = (0..self.rng.below(4)).map(|_| self.any()).collect();
            let numbers: Vec<u64> = (0..self.rng.below(3)).map(|_| 1 + self.rng.below(3) as u64).collect();
            let found = self.function(name, &values, &numbers);
            self.values.extend(found);
        }
    }

    /// One bounded column that depends on all of a value.
    fn squeezed(&mut self, value: u64) -> Result<u64> {
        let bounded = self.call(json!({ "function": { "name": "tanh", "values": [value], "numbers": [] } }))?;
        self.function("sum", &[bounded[0][0].as_u64().unwrap()], &[bounded[0][1].as_u64().unwrap()])
    }

    fn write(&mut self, replays: bool) -> Result<()> {
        let outline = json!({ "outputs": 4, "has_value": !replays, "has_log_std": false });
        self.call(json!({ "policy_network": { "outline": outline } }))?;
        let outputs = self.value(json!({ "apply": { "net": 0, "inputs": ["this"] } }))?;
        let acting = self
            .call(json!({ "function": { "name": "squashed_gaussian", "values": [outputs, null], "numbers": [] } }))?;
        self.call(json!({ "act": { "decisions": { "greedy": acting[0][0], "sampled": acting[1][0] } } }))?;
        let step = self.call(json!({ "step": {} }))?;
        let info = self.value(json!({ "info": { "key": "cost", "default": null } }))?;
        let numbers = self.value(json!({ "numbers": { "observation": "next" } }))?;
        let variable = self.value(json!({ "variable": { "name": "level", "initial": 0.5 } }))?;
        self.values =
            (0..4).map(|field| step[field][0].as_u64().unwrap()).chain([info, numbers, variable, outputs]).collect();
        let layers = json!({ "hidden": [5], "outputs": 6, "members": 2 });
        self.call(json!({ "network": { "name": "other", "layers": layers } }))?;
        self.call(json!({ "target_of": { "net": 1 } }))?;
        self.add_values(4);
        let input = self.any();
        let other = self.value(json!({ "apply": { "net": 1, "inputs": ["this", input, "next"] } }))?;
        let lagging = self.value(json!({ "apply": { "net": 2, "inputs": ["next", input, "this"] } }))?;
        self.values.extend([lagging, other, other + 1]);
        if !replays {
            let any = self.any();
            let terms = self.squeezed(any)?;
            let sums = self.function("discounted_sum", &[terms, step[4][0].as_u64().unwrap()], &[])?;
            let following = self.function("following", &[sums], &[])?;
            let kept = self.value(json!({ "keep": { "values": [["sums", following]] } }))?;
            self.values.push(kept);
        }
        for stage in 0..3 {
            self.call(json!({ "when": { "when": { "minibatch": 1 + stage / 2 } } }))?;
            self.add_values(8);
            for number in 0..[1, 13][self.rng.below(2)] {
                let any = self.any();
                let value = self.squeezed(any)?;
                self.call(json!({ "log": { "name": format!("metric_{stage}_{number}"), "value": value } }))?;
            }
            let mut taken = Err(anyhow::anyhow!("none was tried"));
            while taken.is_err() {
                let factors =
                    [self.any(), if stage == 1 { other } else { outputs }].map(|value| self.squeezed(value).unwrap());
                let loss = self.function("mul", &factors, &[])?;
                taken = self.call(json!({ "descend": { "trained": [], "terms": [["loss", loss]] } }));
            }
            let mean = self.squeezed(outputs).and_then(|value| self.function("mean_over_rows", &[value], &[]))?;
            self.call(json!({ "assign": { "values": [[variable, mean]] } }))?;
            self.call(json!({ "follow": { "target": 2, "share": 0.5 } }))?;
        }
        Ok(())
    }
}

pub fn setting(seed: u64) -> (Spaces, Config) {
    let base = [
        "'rollouts'\ntrain.epochs = 1\ntrain.minibatches = 2",
        "'replay'\nreplay = { start = 0, batch = 9, ratio = 0.1 }",
    ];
    let text = format!(
        "algo = 'random'\nalgo_base = {}\nseed = {seed}\nenvs = 4\nrollout.length = 5\nnetwork.hidden = [7]",
        base[seed as usize % 2]
    );
    (Spaces::new(vector(3), Space::vector(&[-1.0; 2], &[1.0; 2])), config(&text))
}

/// Gives the calls that it made.
pub fn declare(recipe: &mut Recipe, seed: u64) -> Result<Vec<Value>> {
    let mut author = Author { tracer: Tracer::new(recipe), rng: Rng(seed), calls: Vec::new(), values: Vec::new() };
    author.write(seed % 2 == 1).map(|()| author.calls)
}

pub fn trial(seed: u64) -> Trial {
    let (spaces, config) = setting(seed);
    let mut trial =
        Trial::of(Arc::new(move |recipe: &mut Recipe| declare(recipe, seed).map(drop)), &spaces, config, &on_cpu)
            .unwrap();
    if seed % 4 == 2 {
        trial.open_gaps();
    }
    trial
}
