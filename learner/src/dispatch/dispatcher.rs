//! Turning actors' messages into batches, and their faults into warnings or the end of the run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tonic::Code;
use troupe_common::config::Config;
use troupe_common::space::Spaces;
use troupe_common::trajectory::TrajectoryShape;
use troupe_common::{limits, refusal, say};
use troupe_proto::v1::from_actor::Message as Received;
use troupe_proto::v1::to_actor::Message as Sent;
use troupe_proto::v1::{self, fault::Kind};

use super::evaluation::Evaluation;
use super::leases::{ActorId, Leases, Order, Phase};
use super::roster::{Peer, Roster, some_of};
use super::{Event, Expected, Handover, News};
use crate::Job;
use crate::report::Status;
use crate::state::Version;
use crate::store::write_json;

const TICK: Duration = Duration::from_millis(50);
/// Faults of one group, with no trajectory between them, that end the run.
const MOST_FAILURES: u32 = 5;
/// Time for a lost actor's supervisor to end its environments, before their indices are made again.
const MOURNING: Duration = Duration::from_millis(200);
const FIRST_NOTICE: Duration = Duration::from_secs(5);

pub struct Dispatcher {
    config: Config,
    folder: PathBuf,
    welcome: v1::Welcome,
    /// Actors that the first leases wait for.
    quorum: usize,
    leases: Leases,
    roster: Roster,
    versions: Vec<Arc<Version>>,
    evaluation: Option<Evaluation>,
    spaces: Expected,
    /// The last description of spaces that was found to agree.
    agreed: Option<String>,
    shape: Option<TrajectoryShape>,
    status: Arc<Mutex<Status>>,
    news: mpsc::Sender<Result<News>>,
    has_started: bool,
    has_failed: bool,
    no_grants_before: Instant,
    last_company: Instant,
    /// When the run last moved, and how long after that to say so next.
    stall: (Instant, Duration),
    shown_details: BTreeSet<String>,
    strays: u64,
    transfer: Duration,
}

impl Dispatcher {
    pub fn new(
        job: &Job,
        config: Config,
        leases: Leases,
        spaces: Expected,
        status: Arc<Mutex<Status>>,
        news: mpsc::Sender<Result<News>>,
    ) -> Self {
        let (heartbeat_seconds, now) = (config.timeout.actor.0.as_secs_f64() / 4.0, Instant::now());
        let placement = status.lock().expect("no holder panics").placement.clone();
        Self {
            welcome: v1::Welcome { run_id: job.run_id.clone(), config: job.config.clone(), heartbeat_seconds },
            folder: job.folder.clone(),
            quorum: job.actors,
            roster: Roster::new(placement),
            config,
            leases,
            versions: Vec::new(),
            evaluation: None,
            spaces,
            agreed: None,
            shape: None,
            status,
            news,
            has_started: false,
            has_failed: false,
            no_grants_before: now,
            last_company: now,
            stall: (now, FIRST_NOTICE),
            shown_details: BTreeSet::new(),
            strays: 0,
            transfer: Duration::ZERO,
        }
    }

    pub async fn run(mut self, mut queue: tokio::sync::mpsc::Receiver<Event>) {
        let (mut ticks, mut beats) =
            (tokio::time::interval(TICK), tokio::time::interval(self.config.timeout.learner.0 / 4));
        let mut events = Vec::new();
        loop {
            tokio::select! {
                _ = queue.recv_many(&mut events, 64) => {}
                _ = ticks.tick() => self.watch(),
                _ = beats.tick() => self.roster.peers.values().for_each(|peer| peer.send(Sent::Heartbeat(v1::Heartbeat {}))),
            }
            let mut finish = None;
            for event in events.drain(..) {
                match event {
                    Event::Joined(id, peer) => self.admit(id, peer),
                    Event::Message(id, message) if self.roster.peers.contains_key(&id) && !self.has_failed => {
                        if let Err(error) = self.hear(id, message) {
                            self.dismiss(id, Some(tonic::Status::invalid_argument(format!("{error:#}"))));
                        }
                    }
                    Event::Message(..) => {}
                    Event::Left(id, why) => self.dismiss(id, why),
                    Event::Begin(shape) => self.shape = Some(shape),
                    Event::Publish(versions) => {
                        versions.last().inspect(|newest| self.leases.publish(newest.number));
                        self.versions = versions;
                        self.stall = (Instant::now(), FIRST_NOTICE);
                    }
                    Event::Evaluate(version) => self.evaluation = Some(Evaluation::new(version)),
                    Event::Finish(message) => finish = Some(message),
                }
            }
            match finish {
                Some(finish) => return self.see_off(finish, queue).await,
                None if self.has_started && !self.has_failed => self.plan(),
                None => {}
            }
        }
    }

    fn fail(&mut self, error: anyhow::Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let _ = self.news.send(Err(error));
        }
    }

    fn admit(&mut self, id: ActorId, peer: Peer) {
        if self.roster.peers.len() >= limits::ACTORS {
            let why = format!("the learner has {} actors, which is its limit", limits::ACTORS);
            say::warning(format_args!("{} is turned away: {why}", peer.name));
            return drop(peer.outbox.send(Err(tonic::Status::resource_exhausted(why))));
        }
        peer.send(Sent::Welcome(self.welcome.clone()));
        self.roster.add(id, peer);
        let rank = self.roster.peers[&id].member.rank;
        if let Some((&earlier, _)) =
            self.roster.peers.iter().find(|(other, peer)| **other != id && rank.is_some() && peer.member.rank == rank)
        {
            self.dismiss(earlier, Some(tonic::Status::aborted("it has connected again")));
        }
    }

    fn dismiss(&mut self, id: ActorId, why: Option<tonic::Status>) {
        let Some(peer) = self.roster.peers.remove(&id) else { return };
        let (name, held) = (&peer.name, self.leases.leave(id));
        self.roster.is_new = true;
        let mut moved = String::new();
        if held > 0 {
            self.no_grants_before = Instant::now() + MOURNING;
            moved = format!("; its {} will go to others", say::count(held, "group"));
        }
        match &why {
            _ if self.has_failed => {}
            None => say::note(format_args!("{name} has left{moved}")),
            Some(why) if why.code() == Code::Aborted => {
                say::warning(format_args!("{name} is lost: {}{moved}", why.message()))
            }
            // A launched actor would only say the same again.
            Some(why) if peer.member.rank.is_some() => self.fail(anyhow!("{name}: {}", why.message())),
            Some(why) => say::warning(format_args!("{name} is turned away: {}{moved}", why.message())),
        }
        why.map(|why| peer.outbox.send(Err(why)));
    }

    /// An error turns the sender away.
    fn hear(&mut self, id: ActorId, message: Received) -> Result<()> {
        match message {
            Received::Hello(_) => bail!("it said hello twice"),
            Received::Heartbeat(_) => {}
            Received::Ready(v1::Ready { evaluates }) => {
                self.roster.peers.entry(id).and_modify(|peer| (peer.is_ready, peer.evaluates) = (true, evaluates));
                self.leases.join(id);
                if self.has_started {
                    say::note(format_args!(
                        "{} has joined, which makes {}",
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
                if self.agreed.as_ref() != Some(&opened.spaces) {
                    self.agree(id, opened.spaces)?;
                }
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
            Received::Fault(fault) => self.fault(id, fault)?,
        }
        Ok(())
    }

    fn start_if(&mut self, is_time: bool) {
        let (actors, groups) = (self.leases.actors(), self.config.groups());
        if is_time && actors > 0 && !std::mem::replace(&mut self.has_started, true) && actors > groups.count() {
            let fix = if groups.envs < actors {
                format!("--envs {actors} --set rollout.group=1")
            } else {
                format!("--set rollout.group={}", groups.envs / actors)
            };
            say::note(format_args!(
                "{} of {actors} actors stand by, as there are only {}; {fix} would use them all",
                actors - groups.count(),
                say::count(groups.count(), "group")
            ));
        }
    }

    fn agree(&mut self, id: ActorId, text: String) -> Result<()> {
        let spaces: Spaces = serde_json::from_str(&text).context("its spaces cannot be read")?;
        spaces.check()?;
        let peer = &self.roster.peers[&id];
        let (expected, origin) = self.spaces.get_or_insert_with(|| (spaces.clone(), peer.name.to_string()));
        if spaces != *expected {
            let theirs = expected.against(&spaces);
            let why = format!(
                "its {} has {spaces}, and {origin} has {theirs}\n  fix: use the same version of the environment",
                self.config.env
            );
            if peer.member.rank.is_some() && self.agreed.is_none() {
                self.fail(refusal!("{}: {why}", peer.name));
                return Ok(());
            }
            bail!(why);
        }
        if self.agreed.replace(text).is_none() {
            let _ = self.news.send(Ok(News::Spaces(spaces)));
        }
        Ok(())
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
        let is_new = !fault.detail.is_empty()
            && self.shown_details.len() < 100
            && self.shown_details.insert(fault.detail.clone());
        let detail = if is_new { format!("\n{}", fault.detail) } else { String::new() };
        match (kind, rank) {
            (Kind::Unusable, Some(_)) if self.versions.is_empty() => self.fail(refusal!("{name}: {what}{detail}")),
            (Kind::Unusable, Some(_)) | (Kind::Breach, _) => self.fail(anyhow!("{name}: {what}{detail}")),
            (Kind::Unusable | Kind::Resigned, _) => {
                self.leases.leave(id);
                self.roster.resigned.extend(rank);
                if rank.is_some() && self.roster.resigned.len() == self.roster.launched().count() {
                    self.fail(anyhow!("no actor is left. The last was {name}: {what}"));
                } else {
                    say::warning(format_args!("{name} takes no part: {what}{detail}"));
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
                    say::warning(format_args!("{name}: {what}; its group starts again{detail}"));
                } else {
                    let fix = "`troupe check` steps the environment alone";
                    self.fail(anyhow!(
                        "{name}: {what}{detail}\n  its group has failed {failures} times in a row\n  fix: {fix}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn plan(&mut self) {
        if let Some(delivered) = self.leases.take_batch() {
            let (dropped, transfer) = (std::mem::take(&mut self.leases.dropped), std::mem::take(&mut self.transfer));
            let _ = self.news.send(Ok(News::Batch(Handover {
                delivered,
                actors: self.leases.actors(),
                dropped,
                transfer,
            })));
        }
        let mut orders = Vec::new();
        if Instant::now() >= self.no_grants_before {
            orders = self.leases.share_out(super::new_lease);
            if self.evaluation.take_if(|evaluation| !evaluation.place(&self.roster, &mut self.leases)).is_some() {
                let _ = self.news.send(Ok(News::Evaluated(Vec::new())));
            }
        }
        orders.extend(self.leases.set_to_work());
        for (id, order) in orders {
            let peer = &self.roster.peers[&id];
            match order {
                Order::Grant(grants) => peer.grant(grants),
                Order::Weights(number) => {
                    let version = self.versions.iter().find(|version| version.number == number);
                    peer.send_weights(version.expect("versions are kept for their lag"));
                }
                Order::Collect { rollout, leases } => peer.send(Sent::Collect(v1::Collect { rollout, leases })),
                Order::Revoke(lease) => peer.send(Sent::Revoke(v1::Revoke { lease })),
            }
        }
    }

    fn awaited(&self) -> String {
        let missing = self.roster.missing();
        if !self.has_started || self.leases.actors() == 0 {
            let wanted = if self.has_started { 1 } else { self.quorum };
            let address = self.roster.placement().address;
            let services = format!(
                "{} to join at {address}",
                say::count(wanted.saturating_sub(self.leases.actors()), "more actor")
            );
            return if missing.is_empty() { services } else { some_of(&missing) };
        }
        if let Some(peer) = self.evaluation.as_ref().and_then(|own| self.roster.peers.get(&own.holder?.0)) {
            return format!("{} to finish an evaluation", peer.name);
        }
        if self.agreed.is_some() && self.leases.is_learning() {
            return if self.versions.is_empty() {
                "the learner to make its network".into()
            } else {
                format!("the learner to finish update {}", self.leases.next_update)
            };
        }
        let task = |(id, phase)| match phase {
            Phase::Opening => format!("{} to make and reset its environments", self.roster.peers[&id].name),
            Phase::Releasing => format!("{} to close environments", self.roster.peers[&id].name),
            _ => format!("{} to finish a rollout", self.roster.peers[&id].name),
        };
        some_of(&self.leases.busy().collect::<BTreeMap<_, _>>().into_iter().map(task).collect::<Vec<_>>())
    }

    /// Keeps the deadlines, and says what a run that does not advance is waiting for.
    fn watch(&mut self) {
        self.write_placement();
        if self.has_started && self.leases.actors() > 0 {
            self.last_company = Instant::now();
        }
        let (timeout, is_deserted) = (
            self.config.timeout,
            self.has_started && self.roster.peers.is_empty() && self.roster.launched().count() > 0,
        );
        let (key, limit) = if is_deserted { ("learner", timeout.learner) } else { ("start", timeout.start) };
        if self.last_company.elapsed() > limit.0 && !self.has_failed {
            let late = format!("waited {limit} (timeout.{key}) for {}", self.awaited());
            match self.leases.actors() {
                0 => self.fail(anyhow!(
                    "there is no actor: {late}\n  fix: see the actors' output, and check that they can reach this host"
                )),
                actors => say::warning(format_args!("{late}; starting with {}", say::count(actors, "actor"))),
            }
            self.start_if(true);
        }
        let (since, next) = self.stall;
        let awaited = (since.elapsed() > FIRST_NOTICE && !self.has_failed).then(|| self.awaited());
        if let Some(awaited) = awaited.as_ref().filter(|_| since.elapsed() > next) {
            say::note(format_args!("waiting for {awaited} ({} s so far)", since.elapsed().as_secs()));
            self.stall.1 = since.elapsed() + next.min(Duration::from_secs(60));
        }
        self.status.lock().expect("no holder panics").summary.waiting_for = awaited;
    }

    fn write_placement(&mut self) {
        if std::mem::take(&mut self.roster.is_new) {
            let placement = self.roster.placement();
            write_json(&self.folder.join("placement.json"), &placement)
                .unwrap_or_else(|error| say::warning(format_args!("{error:#}")));
            self.status.lock().expect("no holder panics").placement = placement;
        }
    }

    async fn see_off(mut self, finish: v1::Finish, mut queue: tokio::sync::mpsc::Receiver<Event>) {
        self.write_placement();
        let (began, mut untold) =
            (Instant::now(), self.roster.launched().map(|member| member.rank).collect::<BTreeSet<_>>());
        let mut tell = |peer: &Peer| {
            untold.remove(&peer.member.rank);
            peer.send(Sent::Finish(finish.clone()));
            untold.is_empty()
        };
        let mut all_told =
            self.roster.peers.values().map(&mut tell).last().unwrap_or(self.roster.launched().count() == 0);
        loop {
            let patience = if !self.roster.peers.is_empty() {
                6
            } else if all_told {
                0
            } else {
                2
            };
            match tokio::time::timeout_at((began + Duration::from_secs(patience)).into(), queue.recv()).await {
                Ok(Some(Event::Joined(id, peer))) => {
                    all_told = tell(&peer);
                    self.roster.peers.insert(id, peer);
                }
                Ok(Some(Event::Left(id, _))) => drop(self.roster.peers.remove(&id)),
                Ok(Some(_)) if began.elapsed().as_secs() < patience => {}
                _ => return,
            }
        }
    }
}
