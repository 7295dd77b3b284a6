//! Taking together the runs that differ only in seed, and naming each group by what sets it apart.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use troupe_common::config::Config;
use troupe_common::say;
use troupe_runs::Folder;

use super::runs::Run;
use super::statistics::Estimate;

/// Settings that do not set a run apart.
const INCIDENTAL: [&str; 5] = ["seed", "out", "device", "place", "stop_after"];
/// Settings that each seed of a group may have its own file for.
const SOURCES: [&str; 2] = ["init_from", "data"];
/// Those that other defaults follow from, beside the environment and the algorithm.
const SIZES: [&str; 4] = ["steps", "envs", "rollout.length", "self_play.pool"];
/// Of more keys than this, a name has only those that it takes to tell the groups apart.
const FEW: usize = 3;
const MOST_IN_A_NAME: usize = 5;

type Texts = BTreeMap<String, String>;

pub struct Group {
    pub name: String,
    /// Its name, less its environment. Groups on different tasks may share one.
    pub method: String,
    /// Its values of the keys in which groups differ.
    pub settings: Texts,
    pub runs: Vec<Run>,
}

impl Group {
    pub fn env(&self) -> &str {
        let config = &self.runs[0].config;
        if config.has_env() { &config.env } else { "demonstrations" }
    }

    /// Each run's last value, where it has one.
    pub fn values(&self, metric: &str) -> Vec<f64> {
        self.runs.iter().filter_map(|run| run.last(metric)).collect()
    }

    pub fn estimate(&self, metric: &str) -> Option<Estimate> {
        Estimate::of_mean(&self.values(metric))
    }

    pub fn unfinished(&self) -> usize {
        self.runs.iter().filter(|run| run.is_unfinished()).count()
    }

    pub fn best(&self, metric: &str) -> Option<&Run> {
        let scored = self.runs.iter().filter_map(|run| Some((run.last(metric)?, run)));
        scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, run)| run)
    }
}

/// The settings that set a run apart, as text.
fn telling(config: &Config) -> Texts {
    let all = config.settings();
    // A script's code is told by the fingerprint that it starts with.
    let fingerprint =
        |key: &str| all.text(key).filter(|_| key.starts_with("code."))?.split(':').next().map(String::from);
    let shown = |key: &str| fingerprint(key).unwrap_or_else(|| all.show(key));
    all.keys().filter(|key| !INCIDENTAL.contains(key)).map(|key| (key.into(), shown(key))).collect()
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

/// What tells apart the run that this one started from, if that had the same seed and can still be read.
fn own_predecessor(config: &Config) -> Option<String> {
    let source = config.init_from.as_deref()?;
    let folder = source.ancestors().take(3).find(|folder| Folder(folder.into()).is_a_runs())?;
    let earlier = Folder(folder.into()).config().ok().filter(|earlier| earlier.seed == config.seed)?;
    let mut texts = telling(&earlier);
    texts
        .iter_mut()
        .filter(|(key, _)| SOURCES.contains(&key.as_str()))
        .for_each(|(_, own)| *own = with_any_seed(own, config.seed));
    Some(format!("{texts:?} {}", source.strip_prefix(folder).unwrap_or(Path::new("")).display()))
}

fn gather(runs: Vec<Run>) -> Vec<Group> {
    let all: Vec<Texts> = runs.iter().map(|run| telling(&run.config)).collect();
    let mut seeds = HashMap::<&String, BTreeSet<u64>>::new();
    for (run, texts) in runs.iter().zip(&all) {
        for key in SOURCES {
            seeds.entry(&texts[key]).or_default().insert(run.config.seed);
        }
    }
    let mut positions = HashMap::new();
    let mut groups = Vec::<Group>::new();
    for (run, texts) in runs.into_iter().zip(&all) {
        let mut settings = texts.clone();
        // A file that other seeds start from too is no seed's own.
        let is_own = |key: &str| seeds[&texts[key]].len() == 1;
        for key in SOURCES.into_iter().filter(|key| is_own(key)) {
            settings.insert(key.into(), with_any_seed(&texts[key], run.config.seed));
        }
        let mut identity = settings.clone();
        identity.extend(
            is_own("init_from").then(|| own_predecessor(&run.config)).flatten().map(|own| ("init_from".into(), own)),
        );
        let position = *positions.entry(identity).or_insert_with(|| {
            groups.push(Group { name: String::new(), method: String::new(), settings, runs: Vec::new() });
            groups.len() - 1
        });
        groups[position].runs.push(run);
    }
    groups
}

/// The keys that do not have one value in all of these.
fn differing<'a>(groups: impl Iterator<Item = &'a Group> + Clone) -> BTreeSet<String> {
    let mut counts = HashMap::<_, usize>::new();
    groups.clone().flat_map(|group| &group.settings).for_each(|setting| *counts.entry(setting).or_default() += 1);
    let all = groups.count();
    counts.into_iter().filter(|(_, count)| *count < all).map(|((key, _), _)| key.clone()).collect()
}

/// The keys that differ within a task, less those that only follow from another, as a preset's do from `algo`.
fn chosen(groups: &[Group]) -> Vec<String> {
    let envs: BTreeSet<&str> = groups.iter().map(Group::env).collect();
    let within = envs.iter().flat_map(|env| differing(groups.iter().filter(move |group| group.env() == *env)));
    let mut left: BTreeSet<String> = within.collect();
    let mut keys: Vec<String> = ["algo", "preset", "data"].iter().filter_map(|&key| left.take(key)).collect();
    for config in groups.iter().map(|group| &group.runs[0].config) {
        let (own, usual) = (config.settings(), config.usual());
        let sized = config.settings_from(&[&["env", "preset", "algo", "data"][..], &SIZES].concat());
        let is_set =
            |key: &String| own.get(key) != if SIZES.contains(&key.as_str()) { &usual } else { &sized }.get(key);
        keys.extend(left.extract_if(.., is_set));
    }
    keys.sort_by_key(|key| (key != "algo", key.clone()));
    if keys.len() <= FEW {
        return keys;
    }
    let told_apart = |keys: &[String]| {
        let values = |group: &Group| keys.iter().map(|key| group.settings.get(key).cloned()).collect::<Vec<_>>();
        groups.iter().map(|group| (group.env(), values(group))).collect::<BTreeSet<_>>().len()
    };
    let mut telling = Vec::new();
    for key in keys {
        let before = told_apart(&telling);
        telling.push(key);
        if told_apart(&telling) == before {
            telling.pop();
        }
    }
    telling
}

/// Numbers in the order of their size, and before any text.
fn natural(first: &str, second: &str) -> Ordering {
    let numbers =
        |text: &str| text.trim_matches(['[', ']']).split(", ").map(str::parse).collect::<Result<Vec<f64>, _>>();
    match (numbers(first), numbers(second)) {
        (Ok(first), Ok(second)) => first
            .iter()
            .zip(&second)
            .fold(Ordering::Equal, |so_far, (a, b)| so_far.then(a.total_cmp(b)))
            .then(first.len().cmp(&second.len())),
        (a, b) => a.is_err().cmp(&b.is_err()).then(first.cmp(second)),
    }
}

/// Environments keep the order that they were named in, and each one's groups are sorted by their settings.
pub fn group(runs: Vec<Run>) -> Vec<Group> {
    let mut groups = gather(runs);
    let (keys, chosen) = (differing(groups.iter()), chosen(&groups));
    for group in &mut groups {
        group.runs.sort_by_key(|run| run.config.seed);
        if let Some([first, second]) = group.runs.windows(2).find(|pair| pair[0].config.seed == pair[1].config.seed) {
            say::warning(format_args!(
                "{} and {} have the same settings and seed, so their group's interval is too narrow\n  \
                 fix: leave one out",
                first.name, second.name
            ));
        }
        group.settings =
            keys.iter().map(|key| (key.clone(), group.settings.remove(key).unwrap_or("unset".into()))).collect();
    }
    let envs: Vec<String> = groups.iter().map(|group| group.env().into()).collect();
    let named = |group: &Group| envs.iter().position(|env| env == group.env());
    groups.sort_by(|a, b| {
        chosen.iter().fold(named(a).cmp(&named(b)), |so_far, key| {
            so_far.then_with(|| natural(&a.settings[key], &b.settings[key]))
        })
    });
    let mut taken = BTreeSet::new();
    for (number, group) in (1..).zip(&mut groups) {
        let shown = |key: &String| format!("{key} = {}", group.settings[key].trim_matches('"'));
        let mut parts: Vec<String> = chosen.iter().take(MOST_IN_A_NAME).map(shown).collect();
        if chosen.len() > MOST_IN_A_NAME || !taken.insert((group.env().to_owned(), parts.clone())) {
            parts.push(format!("… (group {number})"));
        }
        group.method = parts.join(", ");
        group.name = [&[group.env().to_owned()], &parts[..]].concat().join(", ");
    }
    groups
}

/// Each method that every one of several tasks has, with its interquartile mean. On each task, the lowest score of any
/// run counts as 0 and the highest as 1.
pub fn across_tasks<'a>(groups: &'a [Group], metric: &str) -> Vec<(&'a str, Estimate)> {
    let mut ranges = BTreeMap::<&str, [f64; 2]>::new();
    for (env, value) in groups.iter().flat_map(|group| group.values(metric).into_iter().map(|own| (group.env(), own))) {
        let [low, high] = ranges.entry(env).or_insert([value; 2]);
        (*low, *high) = (low.min(value), high.max(value));
    }
    let scores = |group: &Group| {
        let &[low, high] = ranges.get(group.env())?;
        let scaled = |value: f64| if high > low { (value - low) / (high - low) } else { 1.0 };
        Some(group.values(metric).into_iter().map(scaled).collect::<Vec<_>>()).filter(|all| !all.is_empty())
    };
    let method = |first: &'a Group| {
        let tasks: Vec<Vec<f64>> =
            groups.iter().filter(|group| group.method == first.method).filter_map(scores).collect();
        let name = if first.method.is_empty() { "all runs" } else { &first.method };
        (tasks.len() == ranges.len() && tasks.len() > 1).then(|| (name, Estimate::of_interquartile_mean(&tasks)))
    };
    groups.iter().filter(|group| Some(&group.env()) == ranges.keys().next()).filter_map(method).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_number_is_taken_for_the_seed() {
        assert_eq!(with_any_seed("v1/seed-1/step-0010", 1), "v1/seed-{seed}/step-0010");
        assert_eq!(with_any_seed("runs/a10", 1), "runs/a10");
    }

    #[test]
    fn values_are_sorted_by_size() {
        let mut values = ["\"none\"", "0.01", "[64, 64]", "10", "[128]", "2", "[64]"];
        values.sort_by(|a, b| natural(a, b));
        assert_eq!(values, ["0.01", "2", "10", "[64]", "[64, 64]", "[128]", "\"none\""]);
    }
}
