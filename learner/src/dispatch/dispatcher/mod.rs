//! The loop that admits and dismisses actors, and sends them what the leases decide.

mod agreement;
mod messages;
mod waits;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tonic::Code;
use troupe_common::config::Config;
use troupe_common::trajectory::TrajectoryShape;
use troupe_common::{limits, say};
use troupe_proto::v1;
use troupe_proto::v1::to_actor::Message as Sent;

use self::agreement::Agreement;
use super::evaluation::Evaluation;
use super::leases::{ActorId, Leases, Order};
use super::roster::{Peer, Roster};
use super::{Event, Expected, Handover, News};
use crate::Job;
use crate::report::Status;
use crate::state::Version;

const TICK: Duration = Duration::from_millis(50);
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
    agreement: Agreement,
    most_actors: usize,
    shown_life: Instant,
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
        expected: Expected,
        status: Arc<Mutex<Status>>,
        news: mpsc::Sender<Result<News>>,
    ) -> Self {
        let (heartbeat_seconds, now) = (config.timeout.actor.0.as_secs_f64() / 4.0, Instant::now());
        let placement = status.lock().expect("no holder panics").placement.clone();
        let origin = serde_json::to_string(&expected.origin).expect("its paths are text");
        Self {
            welcome: v1::Welcome { run_id: job.run_id.clone(), config: job.config.clone(), heartbeat_seconds, origin },
            folder: job.folder.clone(),
            quorum: job.actors,
            roster: Roster::new(placement),
            agreement: Agreement::new(&config, expected),
            config,
            leases,
            versions: Vec::new(),
            evaluation: None,
            most_actors: super::gate::places().1,
            shown_life: now,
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

    /// Whether this text is to be shown, which it is once, and only among the first hundred.
    fn is_new(&mut self, text: &str) -> bool {
        self.shown_details.len() < 100 && self.shown_details.insert(text.into())
    }

    fn fail(&mut self, error: anyhow::Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let _ = self.news.send(Err(error));
        }
    }

    fn admit(&mut self, id: ActorId, peer: Peer) {
        let is_full = self.roster.peers.len() >= self.most_actors;
        let full = is_full.then(|| {
            let fix = if self.most_actors < limits::ACTORS { "\n  fix: raise the learner's `ulimit -Hn`" } else { "" };
            tonic::Status::resource_exhausted(format!(
                "the learner has {} actors, which is its limit{fix}",
                self.most_actors
            ))
        });
        let unable =
            self.agreement.check_abilities(&peer).err().map(|why| tonic::Status::failed_precondition(why.to_string()));
        if let Some(why) = full.or(unable) {
            say::warning(format_args!("{} is turned away: {}", peer.name, why.message()));
            return drop(peer.outbox.send(Err(why)));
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

    fn start_if(&mut self, is_time: bool) {
        let (actors, groups) = (self.leases.actors(), self.config.groups());
        if is_time && actors > 0 && !std::mem::replace(&mut self.has_started, true) && actors > groups.count() {
            let fix = if groups.envs < actors {
                format!("--envs {actors} --set rollout.group=1")
            } else {
                format!("--set rollout.group={}", groups.envs / actors)
            };
            say::note(format_args!(
                "{} of {actors} actors are idle, because the environments form only {}; {fix} would use them all",
                actors - groups.count(),
                say::count(groups.count(), "group")
            ));
        }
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
}
