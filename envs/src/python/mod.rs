//! Gymnasium's environments, in Python subprocesses: one for the actor, or one for each instance.

mod exchange;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use toml::{Table, Value};
use troupe_common::config::Config;

use self::exchange::Reply;
use self::worker::Worker;
use crate::arguments::{fill_table, to_json};
use crate::group::Contract;
use crate::{Fault, FaultKind, Group, Host, Picture};

/// The instances that one process is asked about, each as its group's position and its own index.
type Share = Vec<(usize, usize)>;

pub(crate) struct Python {
    config: Config,
    interpreter: PathBuf,
    interrupt: Arc<AtomicBool>,
    workers: BTreeMap<usize, Worker>,
    /// The indices that are alive in `workers`.
    open: std::collections::BTreeSet<usize>,
}

fn garbled(cause: anyhow::Error) -> Fault {
    Fault::new(FaultKind::Failed, format_args!("Python's reply cannot be read: {cause}"))
}

impl Python {
    pub fn load(config: &Config, interpreter: &Path, interrupt: Arc<AtomicBool>) -> Result<Self, Fault> {
        let (workers, open) = Default::default();
        let mut python = Self { config: config.clone(), interpreter: interpreter.into(), interrupt, workers, open };
        python.start([0])?;
        if config.rollout.isolate {
            python.workers.clear();
        }
        Ok(python)
    }

    fn key(&self, index: usize) -> usize {
        if self.config.rollout.isolate { index } else { 0 }
    }

    /// Starts those of the processes that are not running, all at once, and has them import the environment.
    fn start(&mut self, keys: impl IntoIterator<Item = usize>) -> Result<(), Fault> {
        let wrappers: Vec<_> = self.config.wrappers.iter().map(|wrapper| wrapper["name"].as_str()).collect();
        let request = serde_json::json!({ "env": self.config.env, "wrappers": wrappers }).to_string();
        let mut started = Vec::new();
        for key in keys.into_iter().filter(|key| !self.workers.contains_key(key)) {
            let mut worker =
                Worker::start(&self.interpreter, self.config.timeout, self.interrupt.clone()).map_err(|error| {
                    let python = self.interpreter.display();
                    let fix = "name a Python that has Gymnasium with --python PATH";
                    Fault::new(FaultKind::Unusable, format_args!("cannot run `{python}`: {error}\n  fix: {fix}"))
                })?;
            worker.send(&[b"L", request.as_bytes()]);
            started.push((key, worker));
        }
        for (key, mut worker) in started {
            Reply::parse(worker.receive()?).map_err(garbled)?.failure().map_or(Ok(()), Err)?;
            self.workers.insert(key, worker);
        }
        Ok(())
    }

    fn shares(&self, groups: &[&mut Group]) -> BTreeMap<usize, Share> {
        let mut shares = BTreeMap::<usize, Share>::new();
        for (position, group) in groups.iter().enumerate().filter(|(_, group)| group.fault.is_none()) {
            group.indices.clone().for_each(|index| shares.entry(self.key(index)).or_default().push((position, index)));
        }
        shares
    }

    /// Sends every process its request before it waits for any, so that they work side by side.
    fn exchange(
        &mut self,
        groups: &mut [&mut Group],
        request: impl Fn(&Config, &[&mut Group], &Share) -> Vec<u8>,
        read: impl Fn(&mut Reply, usize, &mut Group) -> anyhow::Result<()>,
    ) {
        let shares = self.shares(groups);
        for (key, share) in &shares {
            self.workers.get_mut(key).expect("open instances have a process").send(&[&request(
                &self.config,
                groups,
                share,
            )]);
        }
        for (key, share) in &shares {
            let outcome = self.workers.get_mut(key).expect("as above").receive().and_then(|frame| {
                let mut reply = Reply::parse(frame).map_err(garbled)?;
                share
                    .iter()
                    .try_for_each(|&(position, index)| read(&mut reply, index, groups[position]))
                    .map_err(garbled)
            });
            if let Err(fault) = outcome {
                self.lose(*key);
                let culprit = share.iter().find(|(_, index)| fault.instance == Some(*index)).unwrap_or(&share[0]);
                groups[culprit.0].fail(fault.of(culprit.1));
                share.iter().for_each(|&(position, _)| groups[position].fail(bystander()));
            }
        }
    }

    fn lose(&mut self, key: usize) {
        self.workers.remove(&key);
        let isolate = self.config.rollout.isolate;
        self.open.retain(|&index| isolate && index != key);
    }
}

fn bystander() -> Fault {
    Fault::new(FaultKind::Bystander, "its Python process was lost")
}

impl Host for Python {
    fn open(&mut self, groups: &mut [&mut Group]) {
        if let Err(fault) = self.start(self.shares(groups).into_keys()) {
            return groups.iter_mut().for_each(|group| group.fail(fault.clone().of(group.indices.start)));
        }
        self.open.extend(groups.iter().flat_map(|group| group.indices.clone()));
        let request = |config: &Config, groups: &[&mut Group], share: &Share| {
            let instance = |&(position, index): &(usize, usize)| -> Value {
                let wrapper = |wrapper: &Table| {
                    Value::Table(fill_table(wrapper, index).into_iter().filter(|(key, _)| key != "name").collect())
                };
                Value::Table(Table::from_iter([
                    ("index".into(), (index as i64).into()),
                    ("seed".into(), groups[position].seeds[index - groups[position].indices.start].into()),
                    ("arguments".into(), fill_table(&config.env_args, index).into()),
                    ("wrappers".into(), Value::Array(config.wrappers.iter().map(wrapper).collect())),
                ]))
            };
            format!("O{}", to_json(&Value::Array(share.iter().map(instance).collect()))).into_bytes()
        };
        self.exchange(groups, request, |reply, index, group| reply.opened(index, group));
    }

    fn step(&mut self, groups: &mut [&mut Group], contract: &Contract) {
        for group in groups.iter_mut().filter(|group| !self.open.contains(&group.indices.start)) {
            group.fail(bystander());
        }
        let width = contract.actions.width();
        let request = |_: &Config, groups: &[&mut Group], share: &Share| {
            let mut bytes = [&b"S"[..], &(share.len() as u32).to_le_bytes()].concat();
            bytes.extend(share.iter().flat_map(|&(_, index)| (index as u32).to_le_bytes()));
            for &(position, index) in share {
                let group = &groups[position];
                bytes.extend_from_slice(bytemuck::cast_slice(
                    &group.actions[(index - group.indices.start) * width..][..width],
                ));
            }
            bytes
        };
        self.exchange(groups, request, |reply, index, group| reply.stepped(index, group, contract));
    }

    fn render(&mut self, group: &Group) -> Result<Picture, Fault> {
        let worker = self.workers.get_mut(&self.key(group.indices.start)).ok_or_else(bystander)?;
        worker.send(&[format!("R{}", group.indices.start).as_bytes()]);
        Reply::parse(worker.receive()?).map_err(garbled)?.picture()
    }

    fn close(&mut self, group: &Group) {
        let indices: Vec<usize> = group.indices.clone().filter(|index| self.open.remove(index)).collect();
        if self.config.rollout.isolate {
            group.indices.clone().for_each(|index| self.lose(index));
        } else if let (Some(worker), false) = (self.workers.get_mut(&0), indices.is_empty()) {
            worker.send(&[format!("C{indices:?}").as_bytes()]);
            if let Err(fault) = worker.receive() {
                if fault.kind != FaultKind::Bystander {
                    troupe_common::say::warning(format_args!(
                        "environment {}, one of {indices:?}: {}",
                        self.config.env, fault.what
                    ));
                }
                self.lose(0);
            }
        }
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.workers.values().for_each(Worker::dismiss);
    }
}
