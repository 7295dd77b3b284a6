//! What an actor does with each of the learner's messages, for as long as one stream lasts.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use troupe_common::calls::Call;
use troupe_common::config::Config;
use troupe_common::origin::{self, Details, Origin, Rules};
use troupe_common::trajectory::WeightsVersion;
use troupe_common::{limits, refuse, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Setup};
use troupe_policy::{Acting, Manner, Network, Scaling};
use troupe_proto::v1::from_actor::Message as Sent;
use troupe_proto::v1::to_actor::Message as Received;
use troupe_proto::v1::{self, fault::Kind};
use troupe_proto::{Assembly, Weights};

use crate::link::{Ending, Link, Welcome};
use crate::rollout::{self, Held};
use crate::{Evaluation, Job, Resources};

pub(crate) struct Actor<'a> {
    link: &'a Link,
    config: &'a Config,
    /// `None` under a learner of the first release.
    origin: Option<&'a Origin>,
    resources: &'a Resources<'a>,
    takes_frames: bool,
    /// Where the run's code is, if not here.
    directory: Option<PathBuf>,
    /// Known once an environment has been made.
    network: Option<Arc<Network>>,
    calls: Vec<Call>,
    environments: Environments,
    held: Vec<Held>,
    /// The start of a lease that came in parts.
    partial: Option<(Vec<u32>, Vec<u8>)>,
    assembly: Assembly,
    policy: Option<(Acting, WeightsVersion)>,
    /// Why this process cannot go on taking leases.
    unusable: Option<Fault>,
}

impl<'a> Actor<'a> {
    pub fn work(link: &'a Link, welcome: &'a Welcome, job: &Job, resources: &'a Resources) -> Result<Ending> {
        let (kind, what, detail) = match &job.resignation {
            Some(why) => (Kind::Resigned, why.clone(), String::new()),
            None => match Self::serve(link, welcome, job, resources) {
                Ok(ending) => return Ok(ending),
                Err(fault) => (Kind::Unusable, fault.what, fault.detail),
            },
        };
        if let Err(ending) = link.check() {
            return Ok(ending);
        }
        link.send(Sent::Fault(v1::Fault {
            lease: 0,
            kind: kind.into(),
            what: what.clone(),
            detail: detail.clone(),
            call: None,
        }));
        if job.member.rank.is_none() {
            refuse!("{}", format!("{}: {what}\n{detail}", job.member.name()).trim_end());
        }
        loop {
            if let Err(ending) = link.receive() {
                return Ok(ending);
            }
        }
    }

    fn serve(link: &'a Link, welcome: &'a Welcome, job: &Job, resources: &'a Resources) -> Result<Ending, Fault> {
        let config = &welcome.config;
        let origin = welcome.origin.as_ref();
        let is_service = job.member.rank.is_none();
        let setup = Setup {
            rules: origin.map_or(Rules::FIRST, |origin| origin.details.read_by),
            // Whoever starts a service picks its directory.
            directory: origin.and_then(|origin| origin.workplace(is_service)),
            most_row_bytes: Some(limits::TRAJECTORY_BYTES / ((config.rollout.length + 1) * config.groups().size)),
            ..Setup::default()
        };
        if let Some(directory) = setup.directory.as_deref().filter(|_| is_service) {
            origin::announce_workplace(directory);
        }
        let directory = setup.directory.clone();
        let environments = Environments::load(config, &resources.supplies, setup, link.is_over.clone())?;
        let mut actor = Self {
            link,
            config,
            origin,
            resources,
            environments,
            takes_frames: welcome.takes_frames,
            directory,
            network: None,
            calls: Vec::new(),
            held: Vec::new(),
            partial: None,
            assembly: Assembly::default(),
            policy: None,
            unusable: None,
        };
        link.send(Sent::Ready(v1::Ready { evaluates: true }));
        loop {
            match link.receive() {
                Ok(message) => actor.obey(message).map_err(|error| Fault::new(FaultKind::Unusable, error))?,
                Err(ending) => return Ok(ending),
            }
            actor.unusable.take().map_or(Ok(()), Err)?;
        }
    }

    fn obey(&mut self, message: Received) -> Result<()> {
        match message {
            Received::Grant(grant) => self.open(grant.leases)?,
            Received::Weights(chunk) => {
                if let Some(whole) = self.assembly.add(chunk, 4 * limits::PARAMETERS + 8 * limits::SPACE_SIZE + 64)? {
                    self.load(Weights::decode(whole)?)?;
                }
            }
            Received::Call(v1::Call { version, method, arguments }) => {
                self.calls.push(Call { version, method, arguments })
            }
            Received::Collect(collect) => self.collect(&collect)?,
            Received::Evaluate(v1::Evaluate { lease }) => self.evaluate(lease)?,
            Received::Revoke(v1::Revoke { lease }) => {
                self.held
                    .extract_if(.., |held| held.lease == lease)
                    .for_each(|held| self.environments.close(&held.group));
                self.link.send(Sent::Released(v1::Released { lease }));
            }
            Received::Welcome(_) | Received::Heartbeat(_) | Received::Finish(_) => {}
        }
        Ok(())
    }

    fn open(&mut self, leases: Vec<v1::Lease>) -> Result<()> {
        let known = self.held.len();
        for lease in leases {
            let (mut seeds, mut snapshot) = self.partial.take().unwrap_or_default();
            seeds.extend(lease.seeds);
            snapshot.extend_from_slice(&lease.snapshot);
            if lease.continued {
                self.partial = Some((seeds, snapshot));
            } else {
                let states = rollout::take_states(&mut snapshot)?;
                self.held.push(Held::new(lease.id, Group::new(lease.first_env as usize, seeds, snapshot), states));
            }
        }
        self.make(known)?;
        let spaces = serde_json::to_string(&self.environments.spaces())?;
        if spaces.len() > 3 * troupe_proto::CHUNK_BYTES {
            bail!(
                "the spaces take {} bytes to describe, and the limit is 3 MiB\n  fix: use a Box for a large array",
                spaces.len()
            );
        }
        let read_by = self.origin.map_or(Rules::FIRST, |origin| origin.details.read_by);
        let found = self.environments.details().cloned().unwrap_or(Details { is_in_rust: true, ..Details::default() });
        let mut details = serde_json::to_string(&Details { read_by, ..found })?;
        self.pass_on_notices();
        for held in self.held[known..].iter().filter(|held| held.group.fault.is_none()) {
            let details = std::mem::take(&mut details);
            self.link.send(Sent::Opened(v1::Opened { lease: held.lease, spaces: spaces.clone(), details }));
        }
        self.report_faults();
        // PyTorch starts while the learner's does.
        self.environments.spaces().is_some().then(|| self.network()).transpose().map(drop)
    }

    fn rules(&self) -> Rules {
        self.origin.map_or(Rules::FIRST, |origin| origin.rules)
    }

    fn network(&mut self) -> Result<Arc<Network>> {
        if let Some(network) = &self.network {
            return Ok(network.clone());
        }
        let spaces = self.environments.spaces().context("weights came before any lease")?;
        let network = (self.resources.network)(self.config, spaces, self.rules(), self.directory.as_deref())?;
        Ok(self.network.insert(Arc::new(network)).clone())
    }

    /// Makes the environments of the groups from position `first` on. The very first group goes alone, unless
    /// that would cost time, so that spaces which no network can take are refused before the others are made.
    fn make(&mut self, first: usize) -> Result<()> {
        let rules = self.rules();
        let mut groups: Vec<&mut Group> = self.held[first..].iter_mut().map(|held| &mut held.group).collect();
        let goes_alone = self.environments.spaces().is_none() && !self.config.rollout.isolate && groups.len() > 1;
        let (alone, rest) = groups.split_at_mut(goes_alone.into());
        if goes_alone {
            self.environments.open(alone);
            match (self.environments.spaces(), &alone[0].fault) {
                (Some(_), _) if self.config.network.encoder.is_some() => {}
                (Some(spaces), _) => drop((self.resources.network)(self.config, spaces, rules, None)?),
                (None, fault) => {
                    let lost = Fault::new(FaultKind::Bystander, "an earlier group could not be made");
                    let shared = fault.clone().filter(|fault| fault.kind == FaultKind::Unusable).unwrap_or(lost);
                    rest.iter_mut().for_each(|group| group.fault = Some(shared.clone()));
                    return Ok(());
                }
            }
        }
        self.environments.open(rest);
        Ok(())
    }

    fn pass_on_notices(&mut self) {
        for text in self.environments.take_notices() {
            match self.origin {
                Some(_) => self.link.send(Sent::Notice(v1::Notice { text })),
                None => say::warning(text),
            }
        }
    }

    fn load(&mut self, weights: Weights) -> Result<()> {
        let network = self.network()?;
        let (acting, version) = match &mut self.policy {
            Some(policy) => policy,
            None => {
                let acting = Acting::new(network, self.resources.engine)?;
                self.policy.insert((acting, weights.version))
            }
        };
        *version = weights.version;
        acting.load(&weights.parameters, Scaling { mean: weights.mean, scale: weights.scale })
    }

    fn collect(&mut self, collect: &v1::Collect) -> Result<()> {
        let (acting, version) = self.policy.as_mut().context("a rollout was asked for before any weights came")?;
        let version = *version;
        let shape = acting.network.trajectory_shape(self.config.rollout.length);
        let wanted: std::collections::HashSet<&u64> = collect.leases.iter().collect();
        let mut held: Vec<&mut Held> = self.held.iter_mut().filter(|held| wanted.contains(&held.lease)).collect();
        let due = &self.calls[..self.calls.partition_point(|call| call.version <= version.0)];
        held.iter_mut().for_each(|held| self.environments.catch_up(&mut held.group, due));
        let first_step = collect.rollout * self.config.rollout.length as u64;
        let steps = first_step..first_step + self.config.rollout.length as u64;
        rollout::collect(&mut held, &mut self.environments, acting, self.config, steps, &self.link.is_over)?;
        self.pass_on_notices();
        for held in self.held.iter_mut().filter(|held| wanted.contains(&held.lease)) {
            if let (Some(mut trajectory), Ok(())) = (held.finish(&self.environments), self.link.check()) {
                if self.takes_frames {
                    shape.split(&mut trajectory, held.group.indices.len())?;
                }
                let encoded = troupe_proto::encode_trajectory(trajectory, version);
                troupe_proto::chunks(held.lease, &encoded).for_each(|chunk| self.link.send(Sent::Trajectory(chunk)));
                (self.resources.progress)();
            }
        }
        self.report_faults();
        Ok(())
    }

    fn evaluate(&mut self, lease: u64) -> Result<()> {
        let ((acting, _), config) =
            (self.policy.as_mut().context("an evaluation was asked for before any weights came")?, self.config);
        let (episodes, max_steps, abandon) = (config.eval.episodes, config.eval.max_steps, &*self.link.is_over);
        let evaluation =
            Evaluation { index: config.envs, seed: config.seed, episodes, max_steps, manner: Manner::Greedy, abandon };
        match evaluation.play(&mut self.environments, acting, &mut |_, _, _| Ok(())) {
            Ok(scores) => self.link.send(Sent::Evaluated(v1::Evaluated { lease, scores })),
            Err(fault) => self.report(lease, fault),
        }
        Ok(())
    }

    fn report_faults(&mut self) {
        for mut held in self.held.extract_if(.., |held| held.group.fault.is_some()).collect::<Vec<_>>() {
            // On the way out, the host closes all at once.
            if let (Some(fault), Ok(())) = (held.group.fault.take(), self.link.check()) {
                self.environments.close(&held.group);
                self.report(held.lease, fault);
            }
        }
    }

    fn report(&mut self, lease: u64, fault: Fault) {
        let kind = match fault.kind {
            FaultKind::Failed => Kind::Failed,
            FaultKind::Bystander => Kind::Bystander,
            FaultKind::Breach => Kind::Breach,
            FaultKind::Unusable => {
                self.unusable.get_or_insert(fault);
                return;
            }
        };
        let call = fault.call.map(|position| position as u64);
        self.link.send(Sent::Fault(v1::Fault {
            lease,
            kind: kind.into(),
            what: fault.what,
            detail: fault.detail,
            call,
        }));
    }
}
