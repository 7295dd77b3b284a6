//! The Python process that runs a user's algorithm once. `python/troupe/_host/tracer.py` has the other end.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_common::config::{Config, Settings, Span, literal};
use troupe_common::error::Refusal;
use troupe_common::origin::Sources;
use troupe_common::{refuse, say};
use troupe_envs::Fault;
use troupe_process::python::{Launch, Lost, Phase, Worker, split_reply};
use troupe_recipe::{Call, Recipe, Traced, Tracer};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Notes {
    failure: Option<Fault>,
    notices: Vec<String>,
    /// While it traces, each reply is a call on the recipe.
    call: Option<Call>,
    pub sources: Sources,
    /// TOML: the class's base, its own settings and its defaults for troupe's.
    settings: String,
}

impl Notes {
    pub fn settings(&self) -> Result<Settings, Refusal> {
        Settings::parse(&self.settings, "the class's `defaults`")
    }
}

fn start(python: &Path, directory: Option<&Path>, limit: Span) -> Result<Worker, Refusal> {
    let phases =
        ["importing the algorithm", "tracing the algorithm"].map(|name| Phase { name, key: "start", limit }).into();
    let defaults = &[("OMP_NUM_THREADS", "1")];
    Worker::start(Launch {
        python,
        directory,
        module: "tracer",
        needs: "troupe",
        phases,
        defaults,
        interrupt: Default::default(),
    })
    .map_err(Refusal)
}

fn ask(worker: &mut Worker, request: &Value) -> Result<Notes> {
    worker.send(&[request.to_string().as_bytes()]);
    let (notes, _): (Notes, _) = match worker.receive() {
        Ok(frame) => split_reply(frame).context("Python's reply cannot be read")?,
        Err(Lost::Failed { what, detail, .. }) => refuse!("{}", format!("{what}\n{detail}").trim_end()),
        Err(Lost::Interrupted) => unreachable!("nothing sets its interrupt"),
    };
    notes.notices.iter().for_each(say::warning);
    if let Some(Fault { what, detail, .. }) = &notes.failure {
        refuse!("{}", format!("{what}\n{detail}").trim_end());
    }
    Ok(notes)
}

/// Imports the class, and traces nothing.
pub fn describe(python: &Path, name: &str, settings: &Settings, directory: Option<&Path>) -> Result<Notes> {
    // A sweep asks once for each of its runs.
    static KNOWN: LazyLock<Mutex<HashMap<String, Notes>>> = LazyLock::new(Mutex::default);
    let given: Vec<&str> = settings.keys().filter_map(|key| key.strip_prefix("algo_args.")).collect();
    let request = json!({ "name": name, "code": settings.text("code.algo").unwrap_or_default(), "given": given });
    let limit = settings.get("timeout.start").and_then(|limit| Span::try_from(limit.clone()).ok());
    let (key, known) = (format!("{request}{directory:?}"), &mut *KNOWN.lock().expect("no holder panics"));
    if !known.contains_key(&key) {
        let mut worker = start(python, directory, limit.unwrap_or_else(|| Config::default().timeout.start))?;
        known.insert(key.clone(), ask(&mut worker, &request)?);
    }
    Ok(known[&key].clone())
}

/// Each operation of the class is a call on the recipe, so a refusal is raised at the user's own line.
pub fn trace(python: &Path, config: &Config, recipe: &mut Recipe, directory: Option<&Path>) -> Result<Traced> {
    let (mut worker, mut tracer) = (start(python, directory, config.timeout.start)?, Tracer::for_class(recipe));
    let arguments = literal::to_json(&config.algo_args.clone().into());
    let given = Vec::from_iter(config.algo_args.keys());
    let mut request = json!({ "name": config.algo, "code": config.code.algo, "given": given, "arguments": arguments });
    loop {
        let Notes { call, sources, .. } = ask(&mut worker, &request)?;
        let Some(call) = call else { return Ok(tracer.finish(sources)) };
        request = match tracer.call(call) {
            Ok(answer) => json!({ "answer": answer }),
            Err(why) => json!({ "refusal": format!("{why:#}") }),
        };
    }
}
