//! From a sweep's seeds and grid to its runs, each with a folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use troupe_common::config::Settings;
use troupe_common::error::Refusal;
use troupe_common::refuse;

pub const MOST_RUNS: usize = 10_000;
/// Characters that a folder's name takes from one value.
const LONGEST_VALUE: usize = 40;

pub struct Planned {
    /// Its folder, under the sweep's.
    pub name: PathBuf,
    pub settings: Settings,
}

/// `0-2,7` is 0, 1, 2 and 7.
pub fn seeds(text: &str) -> Result<Vec<u64>, Refusal> {
    let mut seeds = Vec::new();
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match [first, last].map(|end| end.trim().parse::<u64>()) {
            [Ok(first), Ok(last)] if first <= last => seeds.extend((first..=last).take(MOST_RUNS + 1)),
            _ => refuse!("--seeds {text} cannot be read\n  fix: write a range or a list, as in 0-4 or 1,5,9"),
        }
    }
    if seeds.is_empty() {
        refuse!("--seeds is empty\n  fix: write a range or a list, as in 0-4 or 1,5,9");
    }
    Ok(seeds)
}

/// Split at the commas that are outside brackets and quotes.
fn values(text: &str) -> Vec<&str> {
    let (mut depth, mut quote) = (0, None);
    let is_between = |c: char| {
        match (c, quote) {
            (_, Some(open)) => quote = (c != open).then_some(open),
            ('"' | '\'', _) => quote = Some(c),
            ('[' | '(' | '{', _) => depth += 1,
            (']' | ')' | '}', _) => depth -= 1,
            _ => return c == ',' && depth == 0,
        }
        false
    };
    text.split(is_between).map(str::trim).filter(|value| !value.is_empty()).collect()
}

/// `train.lr=0.001`, with nothing that a shell or a file system minds.
fn label(key: &str, value: &toml::Value) -> String {
    let plain = |text: &str| {
        let words = text.split(|c: char| !c.is_alphanumeric() && !"._-".contains(c)).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("_")
    };
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let shown = plain(&text);
    // Values that differ only in what is dropped must not share a folder.
    let is_lossy =
        shown.len() > LONGEST_VALUE || text.contains(|c: char| !c.is_alphanumeric() && !"._-,[] ".contains(c));
    let mark = if is_lossy { format!("-{:.6}", troupe_common::sha256(text.as_bytes())) } else { String::new() };
    format!("{}={shown:.LONGEST_VALUE$}{mark}", plain(key))
}

/// A folder for each key's value, and one in the last of those for each seed.
pub fn runs(base: &Settings, grid: &[(String, String)], seeds: &[u64]) -> Result<Vec<Planned>, Refusal> {
    let count = grid.iter().fold(seeds.len(), |count, (_, text)| count.saturating_mul(values(text).len()));
    if count > MOST_RUNS {
        refuse!("the sweep has {count} runs or more, and the limit is {MOST_RUNS}\n  fix: sweep fewer values or seeds");
    }
    let mut runs = vec![Planned { name: PathBuf::new(), settings: base.clone() }];
    let mut keys = BTreeSet::new();
    for (key, text) in grid {
        if matches!(key.as_str(), "seed" | "out") || !keys.insert(key) || values(text).is_empty() {
            refuse!(
                "--grid {key}={text} cannot be used\n  fix: name each key once, with its values as in train.lr=1e-3,3e-4; \
                 seeds go in --seeds"
            );
        }
        let with = |run: &Planned, value: &str| {
            let mut own = Settings::default();
            own.set_typed(key, value)?;
            let typed = own.get(key).cloned().unwrap_or(value.into());
            let mut settings = run.settings.clone();
            settings.set_typed(key, value)?;
            Ok(Planned { name: run.name.join(label(key, &typed)), settings })
        };
        runs = runs
            .iter()
            .flat_map(|run| values(text).into_iter().map(|value| with(run, value)))
            .collect::<Result<_, Refusal>>()?;
    }
    let seeded = |run: &Planned, seed: u64| {
        let mut settings = run.settings.clone();
        settings.set("seed", i64::try_from(seed).map_or(seed.to_string().into(), toml::Value::from));
        Planned { name: run.name.join(format!("seed-{seed}")), settings }
    };
    let runs: Vec<Planned> = runs.iter().flat_map(|run| seeds.iter().map(|&seed| seeded(run, seed))).collect();
    let mut names = BTreeSet::<&Path>::new();
    if let Some(twin) = runs.iter().find(|run| !names.insert(&run.name)) {
        refuse!("the sweep has the run {} twice\n  fix: list each value and seed once", twin.name.display());
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(grid: &[(&str, &str)], seeds: &str) -> Result<Vec<String>, Refusal> {
        let grid: Vec<_> = grid.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect();
        let runs = runs(&Settings::default(), &grid, &super::seeds(seeds)?)?;
        Ok(runs.iter().map(|run| run.name.display().to_string()).collect())
    }

    #[test]
    fn a_value_has_one_folder_however_it_is_typed_and_never_leaves_the_sweeps() {
        let found = names(&[("train.lr", "1e-3, 0.01,"), ("network.hidden", "[64, 64],[8]")], "3, 0-1").unwrap();
        assert_eq!((found.len(), &*found[1]), (12, "train.lr=0.001/network.hidden=64_64/seed-0"));
        let odd = names(&[("env_args.name", "../a,../b,'x,y',a/b,a:b")], "0").unwrap();
        assert!(
            odd.len() == 5 && odd.iter().all(|name| name.starts_with("env_args.name=") && name.split('/').count() == 2)
        );
        assert!(names(&[("train.lr", "1e-3,0.001")], "0").unwrap_err().0.contains("twice"));
        assert!(names(&[], "0-99999999999").unwrap_err().0.contains("limit") && names(&[], "2-1").is_err());
    }
}
