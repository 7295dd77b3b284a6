//! The learner's waits for its actors: their deadlines, and saying what they are for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use troupe_common::say::{self, some_of};
use troupe_proto::v1;
use troupe_proto::v1::to_actor::Message as Sent;

use super::{Dispatcher, FIRST_NOTICE};
use crate::dispatch::Event;
use crate::dispatch::leases::Phase;
use crate::dispatch::roster::Peer;
use crate::store::{show_life, write_json};

impl Dispatcher {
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
        if self.agreement.is_reached() && self.leases.is_learning() {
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
    pub(super) fn watch(&mut self) {
        self.write_placement();
        if self.shown_life.elapsed() > Duration::from_secs(2) {
            self.shown_life = Instant::now();
            show_life(&self.folder);
        }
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
            if let Err(error) = write_json(&self.folder.join("placement.json"), &placement) {
                self.roster.is_new = true;
                if self.is_new("placement.json") {
                    say::warning(format_args!("{error:#}; it is written once that passes"));
                }
            }
            self.status.lock().expect("no holder panics").placement = placement;
        }
    }

    pub(super) async fn see_off(mut self, finish: v1::Finish, mut queue: tokio::sync::mpsc::Receiver<Event>) {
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
