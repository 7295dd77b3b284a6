//! Checking actors' messages, and turning their faults into warnings or the end of the run.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use troupe_common::origin::Details;
use troupe_common::{limits, refusal, say};
use troupe_proto::v1::from_actor::Message as Received;
use troupe_proto::v1::{self, fault::Kind};

use super::Dispatcher;
use crate::dispatch::News;
use crate::dispatch::leases::{ActorId, Phase};

/// Faults of one group, with no finished episode between them, that end the run.
const MOST_FAILURES: u32 = 5;

impl Dispatcher {
    /// An error turns the sender away.
    pub(super) fn hear(&mut self, id: ActorId, message: Received) -> Result<()> {
        match message {
            Received::Hello(_) => bail!("it said hello twice"),
            Received::Heartbeat(_) => {}
            Received::Ready(v1::Ready { evaluates }) => {
                self.roster.peers.entry(id).and_modify(|peer| (peer.is_ready, peer.evaluates) = (true, evaluates));
                self.leases.join(id);
                if self.has_started {
                    say::note(format_args!(
                        "{} has joined; the run now has {}",
                        self.roster.peers[&id].name,
                        say::count(self.leases.actors(), "actor")
                    ));
                }
                self.start_if(self.leases.actors() + self.roster.resigned.len() >= self.quorum);
            }
            Received::Opened(opened) => {
                let Some((group, Phase::Opening)) = self.leases.find(id, opened.lease) else {
                    bail!("it opened a lease that it was not granted")
                };
                self.agree(id, opened)?;
                self.leases.opened(id, group);
            }
            Received::Trajectory(chunk) => self.take(id, chunk)?,
            Received::Released(v1::Released { lease }) => {
                ensure!(
                    matches!(self.leases.find(id, lease), Some((_, Phase::Releasing))),
                    "it released a lease that was not revoked"
                );
                self.leases.released(lease);
            }
            Received::Evaluated(v1::Evaluated { lease, scores }) => {
                let is_whole =
                    scores.len() == self.config.eval.episodes && scores.iter().all(|score| score.is_finite());
                ensure!(is_whole, "its evaluation does not have {} finite scores", self.config.eval.episodes);
                self.evaluation
                    .take_if(|own| own.holder == Some((id, lease)))
                    .context("it sent an evaluation that was not asked for")?;
                let _ = self.news.send(Ok(News::Evaluated(scores)));
            }
            Received::Notice(notice) => self.warn(&notice.text),
            Received::Fault(fault) => self.fault(id, fault)?,
        }
        Ok(())
    }

    fn agree(&mut self, id: ActorId, opened: v1::Opened) -> Result<()> {
        let peer = &self.roster.peers[&id];
        let details: Details = match opened.details.as_str() {
            "" => Details::default(),
            text => serde_json::from_str(text).context("its details cannot be read")?,
        };
        let is_fatal = peer.member.rank.is_some() && !self.agreement.is_reached();
        let first = match self.agreement.check_spaces(peer, opened.spaces) {
            Err(why) if is_fatal => {
                self.refuse(&peer.name.clone(), &format!("{why:#}"));
                return Ok(());
            }
            checked => checked?,
        };
        if let Some(warning) = self.agreement.check_code(peer, &details) {
            self.warn(&warning);
        }
        if let Some(spaces) = first {
            let _ = self.news.send(Ok(News::Spaces(spaces, details)));
        }
        Ok(())
    }

    /// With no launcher, all actors are alike, and it does not matter which one found out.
    fn refuse(&mut self, name: &str, why: &str) {
        self.fail(if self.roster.has_launcher() { refusal!("{name}: {why}") } else { refusal!("{why}") });
    }

    fn warn(&mut self, text: &str) {
        let text: String = text.chars().filter(|&c| c == '\n' || !c.is_control()).take(2000).collect();
        if self.is_new(&text) {
            say::warning(text);
        }
    }

    fn take(&mut self, id: ActorId, chunk: v1::Chunk) -> Result<()> {
        let Some((group, phase)) = self.leases.find(id, chunk.lease) else {
            self.strays += 1;
            self.status.lock().expect("no holder panics").summary.dropped_chunks += 1;
            if self.strays.is_power_of_two() {
                say::warning(format_args!(
                    "{} sent a chunk for a lease that it does not hold; {} dropped so far",
                    self.roster.peers[&id].name, self.strays
                ));
            }
            return Ok(());
        };
        let (Phase::Collecting(asked), Some(shape), Some(peer)) = (phase, &self.shape, self.roster.peers.get_mut(&id))
        else {
            bail!("it sent a trajectory that was not asked for");
        };
        let (envs, began) = (self.config.groups().members(group).len(), Instant::now());
        if let Some(whole) = peer.assembly.add(chunk, shape.most_bytes(envs).min(limits::TRAJECTORY_BYTES))? {
            let (trajectory, version) =
                troupe_proto::decode_trajectory(whole, shape, envs).context("its trajectory is malformed")?;
            ensure!(version == asked, "its trajectory names weights {version}, and {asked} were sent");
            self.leases.deliver(group, version, peer.name.clone(), trajectory);
        }
        self.transfer += began.elapsed();
        Ok(())
    }

    fn fault(&mut self, id: ActorId, fault: v1::Fault) -> Result<()> {
        let (peer, kind) = (&self.roster.peers[&id], fault.kind());
        let (name, rank, what) = (peer.name.clone(), peer.member.rank, fault.what);
        let is_new = !fault.detail.is_empty() && self.is_new(&fault.detail);
        let detail = if is_new { format!("\n{}", fault.detail) } else { String::new() };
        match (kind, rank) {
            (Kind::Unusable, Some(_)) if self.versions.is_empty() => self.refuse(&name, &format!("{what}{detail}")),
            (Kind::Unusable, Some(_)) | (Kind::Breach, _) => self.fail(anyhow!("{name}: {what}{detail}")),
            (Kind::Unusable | Kind::Resigned, _) => {
                self.leases.leave(id);
                self.roster.resigned.extend(rank);
                if rank.is_some() && self.roster.resigned.len() == self.roster.launched().count() {
                    self.fail(anyhow!("no actor is left. The last was {name}: {what}"));
                } else {
                    say::warning(format_args!("{name} cannot be used: {what}{detail}"));
                    self.start_if(self.leases.actors() + self.roster.resigned.len() >= self.quorum);
                }
            }
            (Kind::Bystander | Kind::Failed, _) => {
                let failures = match self.evaluation.as_mut().filter(|own| own.holder == Some((id, fault.lease))) {
                    Some(evaluation) => {
                        (evaluation.holder, evaluation.failures) = (None, evaluation.failures + 1);
                        evaluation.failures
                    }
                    None if self.leases.find(id, fault.lease).is_none() => {
                        bail!("it reported a fault of a lease that it does not hold")
                    }
                    None if kind == Kind::Bystander => {
                        self.leases.released(fault.lease);
                        return Ok(());
                    }
                    None => self.leases.failed(fault.lease),
                };
                if failures < MOST_FAILURES {
                    let (cause, fix) = what.split_at(what.find('\n').unwrap_or(what.len()));
                    say::warning(format_args!("{name}: {cause}; its group of environments is restarted{fix}{detail}"));
                } else {
                    let fix = "debug it with `troupe check --env`, which runs the environment by itself";
                    self.fail(anyhow!(
                        "{name}: {what}{detail}\n  its group has failed {failures} times in a row\n  fix: {fix}"
                    ));
                }
            }
        }
        Ok(())
    }
}
