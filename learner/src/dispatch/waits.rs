//! The learner's waits for its actors: their deadlines, and saying what they are for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use troupe_common::config::{Config, Timeout};
use troupe_common::say::{self, some_of};
use troupe_common::trajectory::Groups;

use super::evaluation::Evaluation;
use super::leases::{Leases, Phase};
use super::messenger::Messenger;
use super::roster::Roster;

/// Time for a lost actor's supervisor to end its environments, before their indices are made again.
const MOURNING: Duration = Duration::from_millis(200);
const FIRST_NOTICE: Duration = Duration::from_secs(5);

/// What a run could be waiting on.
pub struct Situation<'a> {
    pub roster: &'a Roster,
    pub leases: &'a Leases,
    pub evaluation: Option<&'a Evaluation>,
    pub has_spaces: bool,
    pub has_weights: bool,
}

pub struct Waits {
    timeout: Timeout,
    groups: Groups,
    /// Whether actors only show the spaces, and evaluate.
    clones: bool,
    /// Actors that the first leases wait for.
    quorum: usize,
    has_started: bool,
    no_grants_before: Instant,
    last_company: Instant,
    /// When the run last moved, and how long after that to say so next.
    last_move: Instant,
    next_notice: Duration,
}

impl Waits {
    pub fn new(config: &Config, quorum: usize) -> Self {
        let now = Instant::now();
        Self {
            timeout: config.timeout,
            groups: config.groups(),
            clones: config.learns_from_data(),
            quorum,
            has_started: false,
            no_grants_before: now,
            last_company: now,
            last_move: now,
            next_notice: FIRST_NOTICE,
        }
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn may_grant(&self) -> bool {
        Instant::now() >= self.no_grants_before
    }

    pub fn mourn(&mut self) {
        self.no_grants_before = Instant::now() + MOURNING;
    }

    pub fn note_move(&mut self) {
        self.last_move = Instant::now();
        self.next_notice = FIRST_NOTICE;
    }

    pub fn start_if_all_are_there(&mut self, roster: &Roster, leases: &Leases) {
        if leases.actors() + roster.resigned.len() >= self.quorum {
            self.start(leases);
        }
    }

    fn start(&mut self, leases: &Leases) {
        let (groups, actors, with_core) = (self.groups, leases.actors(), leases.loads().len());
        if actors == 0 || std::mem::replace(&mut self.has_started, true) || self.clones {
            return;
        }
        if with_core < actors.min(groups.count()) {
            say::note(format_args!(
                "{with_core} of {actors} actors work and the rest stand by, because more than one on a core would be slower; \
                 --set rollout.oversubscribe=true would use them all"
            ));
        } else if actors > groups.count() {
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

    fn awaited(&self, &Situation { roster, leases, evaluation, has_spaces, has_weights }: &Situation) -> String {
        if !self.has_started || leases.actors() == 0 {
            let missing = roster.missing();
            let wanted = if self.has_started { 1 } else { self.quorum }.saturating_sub(leases.actors());
            let services = format!("{} to join at {}", say::count(wanted, "more actor"), roster.placement().address);
            return if missing.is_empty() { services } else { some_of(&missing) };
        }
        if let Some(peer) = evaluation.and_then(|own| roster.peers.get(&own.holder?.0)) {
            return format!("{} to finish an evaluation", peer.name);
        }
        if has_spaces && !has_weights {
            return "the learner to make its network".into();
        }
        if has_spaces && leases.is_learning() {
            return format!("the learner to finish update {}", leases.next_update);
        }
        let task = |(id, phase)| match phase {
            Phase::Opening => format!("{} to make and reset its environments", roster.peers[&id].name),
            Phase::Releasing => format!("{} to close environments", roster.peers[&id].name),
            _ => format!("{} to finish a rollout", roster.peers[&id].name),
        };
        some_of(&leases.busy().collect::<BTreeMap<_, _>>().into_iter().map(task).collect::<Vec<_>>())
    }

    /// Keeps the deadlines, and says what a run that does not advance is waiting for.
    pub fn watch(&mut self, now: &Situation, messenger: &mut Messenger) {
        let actors = now.leases.actors();
        if self.has_started && actors > 0 {
            self.last_company = Instant::now();
        }
        if self.clones && (now.has_spaces || self.groups.envs == 0) && now.evaluation.is_none() {
            self.last_company = Instant::now();
            self.note_move();
        }
        let is_deserted = self.has_started && now.roster.peers.is_empty() && now.roster.launched().count() > 0;
        let (key, limit) = if is_deserted { ("learner", self.timeout.learner) } else { ("start", self.timeout.start) };
        if self.last_company.elapsed() > limit.0 && !messenger.has_failed() {
            let late = format!("waited {limit} (timeout.{key}) for {}", self.awaited(now));
            match actors {
                0 => messenger.fail(anyhow!(
                    "there is no actor: {late}\n  fix: see the actors' output, and check that they can reach this host"
                )),
                _ => say::warning(format_args!("{late}; starting with {}", say::count(actors, "actor"))),
            }
            self.start(now.leases);
        }
        let stalled = self.last_move.elapsed();
        let awaited = (stalled > FIRST_NOTICE && !messenger.has_failed()).then(|| self.awaited(now));
        if let Some(awaited) = awaited.as_ref().filter(|_| stalled > self.next_notice) {
            say::note(format_args!("waiting for {awaited} ({} s so far)", stalled.as_secs()));
            self.next_notice = stalled + self.next_notice.min(Duration::from_secs(60));
        }
        messenger.status().summary.waiting_for = awaited;
    }
}
