//! What a run remembers of its environment beyond the config: where its code is, and how it was read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::space::Dtype;
use crate::{say, sha256};

/// How environments and settings are read. A run keeps the rules that it began with, and so does its policy.
///
/// `docs/reference.md` lists what differs.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Rules(pub u32);

impl Rules {
    /// Those of a file or a learner that names none.
    pub const FIRST: Self = Self(1);
    pub const NEWEST: Self = Self(2);
}

impl Default for Rules {
    fn default() -> Self {
        Self::FIRST
    }
}

/// What making an environment showed, besides its spaces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// The rules of the actor that first made it, which may be older than its learner.
    pub read_by: Rules,
    pub is_in_rust: bool,
    /// The SHA-256 of each of the user's own Python files: by its path from the working directory, or its module's name.
    pub code: BTreeMap<String, String>,
    /// Of each `Discrete` or `MultiDiscrete` that is no int64, by a name such as `observation.arm`.
    pub dtypes: BTreeMap<String, Dtype>,
}

impl Details {
    /// The files that both have, and that differ.
    pub fn changed_code(&self, other: &Self) -> Option<String> {
        let is_changed = |(file, sum): &(&String, &String)| other.code.get(*file).is_some_and(|theirs| theirs != *sum);
        let files: Vec<String> = self.code.iter().filter(is_changed).map(|(file, _)| file.clone()).collect();
        (!files.is_empty()).then(|| say::some_of(&files))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub rules: Rules,
    /// The working directory that the environment's code was found from.
    pub directory: Option<PathBuf>,
    /// The way to that from the run's folder, which still leads there once both have moved.
    pub from_run: Option<PathBuf>,
    #[serde(flatten)]
    pub details: Details,
}

impl Origin {
    /// Of a run that starts now.
    pub fn new() -> Self {
        Self::under(Rules::NEWEST, Rules::NEWEST)
    }

    pub fn under(rules: Rules, read_by: Rules) -> Self {
        Self { rules, details: Details { read_by, ..Details::default() }, ..Self::default() }
    }

    /// The files that are found from the working directory, with their checksums.
    fn files(&self) -> impl Iterator<Item = (&String, &String)> {
        self.details.code.iter().filter(|(file, _)| file.ends_with(".py") && Path::new(file).is_relative())
    }

    /// The directory to make the environment in, if it is not ours. With `prefers_here`, ours will do if it has such files.
    pub fn workplace(&self, prefers_here: bool) -> Option<PathBuf> {
        let has_all = |place: &Path| self.files().all(|(file, _)| place.join(file).exists());
        let has_some = |place: &PathBuf| self.files().any(|(file, _)| place.join(file).exists());
        let directory = self.directory.clone().filter(|_| !(prefers_here && has_all(Path::new("")))).filter(has_some);
        directory.filter(|directory| std::env::current_dir().ok().as_ref() != Some(directory))
    }

    /// Where the run's own files are now: a place that has them unchanged or, failing that, the most of them.
    fn locate(&self, run: &Path, here: &Path) -> Option<PathBuf> {
        let moved = self.from_run.as_ref().map(|way| run.join(way));
        let places: Vec<PathBuf> = [self.directory.clone(), moved, Some(here.into())].into_iter().flatten().collect();
        let is_unchanged = |place: &Path| {
            self.files().all(|(file, sum)| std::fs::read(place.join(file)).is_ok_and(|bytes| sha256(&bytes) == *sum))
        };
        let missing = |place: &&PathBuf| self.files().filter(|(file, _)| !place.join(file).exists()).count();
        if is_unchanged(here) {
            return Some(here.into());
        }
        let best = places.iter().find(|place| is_unchanged(place)).or(places.iter().min_by_key(missing))?;
        best.canonicalize().ok()
    }

    /// Points it at the place where the files of the run in this folder are now.
    pub fn settle(&mut self, run: &Path) {
        let here = std::env::current_dir().unwrap_or_default();
        let directory = self.locate(run, &here).filter(|directory| directory.to_str().is_some());
        self.from_run = directory.as_ref().zip(run.canonicalize().ok()).map(|(directory, run)| {
            let shared = run.components().zip(directory.components()).take_while(|(a, b)| a == b).count();
            let up = run.components().skip(shared).map(|_| std::path::Component::ParentDir);
            up.chain(directory.components().skip(shared)).collect()
        });
        self.directory = directory;
    }
}

pub fn announce_workplace(directory: &Path) {
    say::note(format_args!("the environment runs in {}, where this run's code is", directory.display()));
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_run_finds_its_own_file_before_another_of_that_name_and_after_a_move() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().canonicalize().unwrap().join(name);
        for (folder, text) in [("project", "ours"), ("other", "theirs")] {
            fs::create_dir_all(at(folder).join("run")).unwrap();
            fs::write(at(folder).join("envs.py"), text).unwrap();
        }
        let details = Details { code: [("envs.py".into(), sha256(b"ours"))].into(), ..Details::default() };
        let origin = Origin { directory: Some(at("project")), from_run: Some("..".into()), details, ..Origin::new() };
        assert_eq!(origin.locate(&at("other/run"), &at("other")), Some(at("project")));
        fs::write(at("project/envs.py"), "edited").unwrap();
        assert_eq!(origin.locate(&at("project/run"), &at("other")), Some(at("project")));
        fs::rename(at("project"), at("moved")).unwrap();
        assert_eq!(origin.locate(&at("moved/run"), &at("other")), Some(at("moved")));
    }
}
