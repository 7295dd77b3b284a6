//! What experiment a run is: its settings, its code, and what its resumes have changed.
//!
//! A resume, a finished run's answer, the actors' agreement, sweeps and reports all compare this one value.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Code, Config, Difference, Key, Kind, Resume};
use crate::origin::{Origin, Sources};

/// The key of a [`Difference`] in code starts with this.
const CODE: &str = "code of ";

pub fn is_incidental(key: &str) -> bool {
    Key::find(key).is_some_and(|key| key.resume == Resume::Incidental)
}

pub fn may_change_on_resume(key: &str) -> bool {
    Key::find(key).is_some_and(|key| key.resume != Resume::Fixed)
}

impl Difference {
    /// The file, or the part of a script, that it is a difference in.
    pub fn code(&self) -> Option<&str> {
        self.key.strip_prefix(CODE)
    }
}

/// What one resume changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub step: u64,
    #[serde(flatten)]
    pub difference: Difference,
}

impl Change {
    /// Whether scores from before it no longer compare with those after it.
    pub fn is_of_the_task(&self) -> bool {
        self.difference.code().is_some() || Key::is(&self.difference.key, Kind::Scored)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at step {}", self.difference, self.step)
    }
}

/// A setting's value.
#[derive(Clone, Debug)]
struct Setting {
    meaning: String,
    shown: String,
}

/// The seed is no part of it: runs that differ only in their seeds repeat one experiment.
#[derive(Clone, Debug)]
pub struct Experiment {
    settings: BTreeMap<String, Setting>,
    /// The fingerprints of a script's environment, encoder and algorithm.
    script: [(&'static str, String); 3],
    sources: Sources,
    pub changes: Vec<Change>,
}

/// With `{seed}` in place of the last number that is the seed.
fn with_any_seed(text: &str, seed: u64) -> String {
    let seed = seed.to_string();
    let is_digit = |c: char| c.is_ascii_digit();
    let is_whole =
        |&(at, _): &(usize, _)| !text[..at].ends_with(is_digit) && !text[at + seed.len()..].starts_with(is_digit);
    let found = text.rmatch_indices(&seed).find(is_whole);
    found.map_or(text.into(), |(at, _)| format!("{}{{seed}}{}", &text[..at], &text[at + seed.len()..]))
}

/// See [`Code::fingerprints`]. One that is all there is can only be compared with its like, which comes last.
fn is_same_script(first: &str, second: &str) -> bool {
    let [own, theirs] = [first, second].map(|text| text.split('/').collect::<Vec<_>>());
    if own.len() == theirs.len() { own[0] == theirs[0] } else { own.last() == theirs.last() }
}

impl Experiment {
    pub fn of(config: &Config, origin: &Origin) -> Self {
        let all = config.without_secrets().settings();
        // Each seed finds its own offsets.
        let keys = all.keys().filter(|key| !is_incidental(key) && !matches!(*key, "seed" | "network.offsets"));
        let setting = |key: &str| Setting { meaning: all.meaning(key).unwrap_or_default(), shown: all.show(key) };
        let Code { env, encoder, algo } = &config.code;
        let script =
            [("the script's environment", env), ("the script's encoder", encoder), ("the script's algorithm", algo)];
        Self {
            settings: keys.map(|key| (key.into(), setting(key))).collect(),
            script: script.map(|(part, text)| (part, Code::fingerprints(text).into())),
            sources: origin.details.sources.clone(),
            changes: origin.changes.clone(),
        }
    }

    /// Each setting as a config would have it.
    pub fn settings(&self) -> BTreeMap<String, String> {
        self.settings.iter().map(|(key, own)| (key.clone(), own.shown.clone())).collect()
    }

    pub fn code_differences(&self, later: &Self) -> Vec<Difference> {
        let difference = |name: &str, old, new| Difference { key: format!("{CODE}{name}"), old, new };
        let scripts = self.script.iter().zip(&later.script).filter(|(old, new)| !is_same_script(&old.1, &new.1));
        let scripts = scripts.map(|((part, old), (_, new))| difference(part, format!("{old:.6}"), format!("{new:.6}")));
        let files = self.sources.changed(&later.sources);
        scripts.chain(files.map(|file| difference(file, self.sources.mark(file), later.sources.mark(file)))).collect()
    }

    /// In settings, and then in code.
    pub fn differences(&self, later: &Self) -> Vec<Difference> {
        let keys = self.settings.keys().chain(later.settings.keys().filter(|key| !self.settings.contains_key(*key)));
        let difference = |key: &String| {
            let [old, new] = [self, later].map(|own| own.settings.get(key));
            let [old_text, new_text] = [old, new].map(|own| own.map_or("unset".into(), |own| own.shown.clone()));
            (old.map(|own| &own.meaning) != new.map(|own| &own.meaning)).then(|| Difference {
                key: key.clone(),
                old: old_text,
                new: new_text,
            })
        };
        keys.filter_map(difference).chain(self.code_differences(later)).collect()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.changes == other.changes
            && self.settings.len() == other.settings.len()
            && self.settings.iter().zip(&other.settings).all(|(a, b)| a.0 == b.0 && a.1.meaning == b.1.meaning)
            && self.code_differences(other).is_empty()
    }

    /// A few characters for each part of its code that differs from any of the others'.
    pub fn code_marks<'a>(&self, others: impl Iterator<Item = &'a Self>) -> BTreeMap<String, String> {
        others.flat_map(|other| self.code_differences(other)).map(|own| (own.key, own.old)).collect()
    }

    /// The values that each seed of one experiment may have its own of: files to start from, arguments that are named
    /// as seeds, and a script's code.
    pub fn seed_dependents(&self) -> Vec<(String, String)> {
        let is_own = |key: &str| matches!(key, "init_from" | "data") || key.contains("_args") && key.contains("seed");
        let settings = self.settings.iter().filter(|(key, _)| is_own(key));
        let settings = settings.map(|(key, own)| (key.clone(), own.meaning.clone()));
        let exact =
            |(part, text): &(&str, String)| (part.to_string(), text.split('/').next().unwrap_or_default().into());
        settings.chain(self.script.iter().map(exact)).collect()
    }

    /// Makes one of those stand for any seed's.
    pub fn for_any_seed(&mut self, key: &str, seed: u64) {
        if let Some(Setting { meaning, shown }) = self.settings.get_mut(key) {
            (*meaning, *shown) = (with_any_seed(meaning, seed), with_any_seed(shown, seed));
        }
        for (_, text) in self.script.iter_mut().filter(|(part, _)| *part == key) {
            if let [_, for_any, stored] = text.split('/').collect::<Vec<_>>()[..] {
                *text = format!("{for_any}/{for_any}/{stored}");
            }
        }
    }

    /// Tells `init_from` by the experiment of the run that it names, and not by that run's folder.
    pub fn set_predecessor(&mut self, earlier: &Self, file: &str) {
        let meanings: Vec<_> = earlier.settings.iter().map(|(key, own)| (key, &own.meaning)).collect();
        let script = earlier.script.iter().map(|(_, text)| text.split('/').next());
        let meaning = format!(
            "{meanings:?} {:?} {:?} {:?} {file}",
            Vec::from_iter(script),
            earlier.sources.used,
            earlier.changes
        );
        self.settings.entry("init_from".into()).and_modify(|own| own.meaning = meaning);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(text: &str) -> Experiment {
        Experiment::of(&Config::from_toml(text, "test").unwrap(), &Origin::new())
    }

    #[test]
    fn only_a_whole_number_is_taken_for_the_seed() {
        assert_eq!(with_any_seed("v1/seed-1/step-0010", 1), "v1/seed-{seed}/step-0010");
        assert_eq!(with_any_seed("runs/a10", 1), "runs/a10");
    }

    #[test]
    fn spelling_secrets_and_where_a_run_is_carried_out_make_no_other_experiment() {
        let first = of("env = 'e.py:E'\nenv_args = { api_key = 'one', d = { a = { b = 1 }, c = 2 } }");
        let same = "env = './e.py:E'\nseed = 3\ndevice = 'cpu'\ntimeout.actor = '9s'\nallow = 'crashes'\n\
                    env_args = { api_key = '{env:OTHER}', d = { c = 2, a = { b = 1 } } }";
        assert!(first.is_same(&of(same)));
        let other = first.differences(&of(&same.replace("c = 2", "c = 3")));
        assert_eq!(other.iter().map(|own| &own.key).collect::<Vec<_>>(), ["env_args.d"]);
    }

    #[test]
    fn a_file_has_changed_only_if_the_code_that_is_used_has() {
        let sources = |sum: &str, used: Option<&str>| Sources {
            code: [("e.py".into(), sum.into())].into(),
            used: used.map(|digest| ("env:e.py".into(), digest.into())).into_iter().collect(),
        };
        let is_changed = |sum, used| sources("a", Some("x")).changed_files(&sources(sum, used)).is_some();
        assert!(!is_changed("a", None) && !is_changed("a", Some("y")) && !is_changed("b", Some("x")));
        assert!(is_changed("b", Some("y")) && is_changed("b", None));
    }
}
