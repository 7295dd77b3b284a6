//! The task that evaluation plays: training's, with the changes that the `eval` keys make.

use toml::{Table, Value};

use super::{Config, EvalLevel, Settings};
use crate::calls::Call;

/// Training's wrappers, with those of the same name replaced and new ones added outside. A list that would change nothing
/// in that way can only mean to leave some out, so it is the whole list.
fn merged_wrappers(trained: &[Table], own: &[Table]) -> Vec<Table> {
    let mut merged = trained.to_vec();
    let mut replaced = Vec::new();
    for wrapper in own {
        let is_namesake = |at: &usize| !replaced.contains(at) && trained[*at].get("name") == wrapper.get("name");
        match (0..trained.len()).find(is_namesake) {
            Some(at) => {
                merged[at] = wrapper.clone();
                replaced.push(at);
            }
            None => merged.push(wrapper.clone()),
        }
    }
    if merged == trained || replaced.len() == trained.len() { own.into() } else { merged }
}

impl Config {
    /// Writes out the whole of evaluation's arguments and wrappers, where the user has `typed` only what differs.
    pub fn complete_evaluation(&mut self, typed: &Settings) {
        let own_names: Vec<String> = self.eval.env_args.iter().flat_map(Table::keys).cloned().collect();
        let is_changed =
            |name: &&String| self.eval.env_args.as_ref().map(|own| own.get(*name)) != Some(self.env_args.get(*name));
        let sets_level = own_names.iter().filter(is_changed).any(|name| self.is_the_levels(name));
        if let Some(own) = self.eval.env_args.take_if(|_| typed.has("eval.env_args")) {
            self.eval.env_args = Some(self.env_args.clone().into_iter().chain(own).collect());
        }
        if let Some(own) = self.eval.wrappers.as_mut().filter(|_| typed.has("eval.wrappers")) {
            *own = merged_wrappers(&self.wrappers, own);
        }
        let is_open = self.eval.level == EvalLevel::Auto || typed.has("eval.env_args") && !typed.has("eval.level");
        if is_open && self.curriculum.call.is_some() && self.for_evaluation().is_some() {
            self.eval.level = if sets_level { EvalLevel::None } else { EvalLevel::Last };
        }
    }

    /// Whether an argument is what the curriculum sets, as `length` is for `set_length`.
    pub fn is_the_levels(&self, argument: &str) -> bool {
        let is_in_level = |level: &Value| level.get(argument).is_some();
        let words = |call: &String| format!("_{call}_").contains(&format!("_{argument}_"));
        self.curriculum.call.as_ref().is_some_and(words) || self.curriculum.levels.iter().any(is_in_level)
    }

    /// With evaluation's own arguments and wrappers in place of training's, if it has any.
    pub fn for_evaluation(&self) -> Option<Self> {
        let (env_args, wrappers) = (self.eval.env_args.clone(), self.eval.wrappers.clone());
        (env_args.is_some() || wrappers.is_some()).then(|| Self {
            env_args: env_args.unwrap_or(self.env_args.clone()),
            wrappers: wrappers.unwrap_or(self.wrappers.clone()),
            ..self.clone()
        })
    }

    /// The call that sets the level which evaluation plays.
    pub fn evaluation_call(&self) -> Option<Call> {
        let is_last = match self.eval.level {
            EvalLevel::Auto => self.eval.env_args.is_none() && self.eval.wrappers.is_none(),
            level => level == EvalLevel::Last,
        };
        self.curriculum.call(self.curriculum.levels.len().checked_sub(1).filter(|_| is_last)?, 0)
    }

    /// Evaluation's task in words, where that is not simply training's.
    pub fn describe_evaluation(&self) -> Option<String> {
        let own = self.without_secrets().for_evaluation()?;
        let level = match (self.evaluation_call(), &self.curriculum.call) {
            (Some(_), _) => ", on the curriculum's last level (eval.level)",
            (None, Some(_)) => ", with no level set (eval.level)",
            _ => "",
        };
        let (arguments, wrappers) = (Value::from(own.env_args), Value::from(own.wrappers));
        Some(format!("evaluation has the arguments {arguments} and the wrappers {wrappers}{level}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evaluations_wrappers_change_add_to_or_leave_out_trainings() {
        let list = |text: &str| -> Vec<Table> {
            let wrapper = |own: &str| format!("name = '{}'\nn = {}", &own[..1], &own[1..]).parse().unwrap();
            text.split_whitespace().map(wrapper).collect()
        };
        for (own, whole) in [("a2", "a2 b1"), ("c1", "a1 b1 c1"), ("b1", "b1"), ("", ""), ("c1 a1 b2", "c1 a1 b2")] {
            assert_eq!(merged_wrappers(&list("a1 b1"), &list(own)), list(whole), "{own}");
            assert_eq!(merged_wrappers(&list("a1 b1"), &list(whole)), list(whole), "{whole}");
        }
    }
}
