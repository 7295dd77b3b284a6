//! Finding the algorithm that `algo` names: a built-in, one that this program has registered, or a class in Python.

use std::path::Path;

use anyhow::Result;
use troupe_common::config::{Config, Family, Settings};
use troupe_common::error::Refusal;
use troupe_common::refuse;
use troupe_recipe::{Declare, Recipe, Traced};

use crate::Troupe;
use crate::python::tracer;

pub struct Registered {
    pub name: String,
    pub base: String,
    pub declare: Box<Declare>,
}

impl Troupe {
    fn registered_algorithm(&self, name: &str) -> Option<&Registered> {
        self.algorithms.iter().find(|known| known.name == name)
    }

    /// Adds what resolving needs to know of the user's own algorithm: its base, and its class's defaults.
    pub(crate) fn describe_algorithm(&self, mut settings: Settings, python: &Path) -> Result<Settings, Refusal> {
        let Some(name) = settings.text("algo").map(|name| name.trim().to_owned()) else { return Ok(settings) };
        if let Some(registered) = self.registered_algorithm(&name) {
            if Family::built_in(&name).is_some() {
                refuse!(
                    "this program registers `{name}`, which is a built-in algorithm's name\n  fix: register it under another"
                );
            }
            settings.set("algo_base", registered.base.as_str().into());
            return Ok(settings);
        }
        if name.ends_with(".py") {
            refuse!("{name} is a file, with no class named\n  fix: add one, as in --algo {name}:MyAlgorithm");
        }
        // A run's own config.toml has been through this.
        if !name.contains([':', '<']) || settings.text("algo_base").is_some_and(|base| base != "auto") {
            return Ok(settings);
        }
        settings.set("algo", name.as_str().into());
        let described = tracer::describe(python, &name, &settings, None).map_err(Refusal::of)?;
        settings.remove("algo_base");
        Ok(described.settings()?.overlay(&settings))
    }

    pub(crate) fn declare(
        &self,
        config: &Config,
        recipe: &mut Recipe,
        python: &Path,
        directory: Option<&Path>,
    ) -> Result<Option<Traced>> {
        match (troupe_algorithms::built_in(&config.algo), self.registered_algorithm(&config.algo)) {
            (Some(_), _) if !config.algo_args.is_empty() => refuse!(
                "`algo_args` is set, and only your own algorithm has those\n  \
                 fix: name its class with --algo file.py:Class; docs/reference.md lists the settings of {}",
                config.algorithm_name()
            ),
            (Some(declare), _) => declare(recipe).map(|()| None),
            (_, Some(registered)) => (registered.declare)(recipe).map(|()| None),
            _ => tracer::trace(python, config, recipe, directory).map(Some),
        }
    }
}
