//! Who holds which group, and what each actor is to do next. Values in, values out: no socket and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use troupe_algorithms::Packed;
use troupe_common::config::{Config, Lag};
use troupe_common::seed;
use troupe_common::trajectory::{GroupId, Groups, Trajectory, WeightsVersion};
use troupe_graph::Later;

/// One stream's. An actor that connects again gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ActorId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LeaseId(pub u64);

impl LeaseId {
    /// Never 0, which stands for no lease.
    pub fn random() -> Self {
        Self(rand::random::<u64>().max(1))
    }
}

/// A snapshot may be what kills its holders, so it is given up after this many.
const LOSSES_PER_SNAPSHOT: u32 = 3;
/// Rollouts that show a group to be well again, where no episode of it ends.
const RECOVERY: u64 = 100;

/// A whole trajectory, on its way to a batch.
pub struct Delivered {
    pub group: GroupId,
    pub envs: Range<usize>,
    pub version: WeightsVersion,
    pub actor: Arc<str>,
    /// How often the group's episodes were started again since its last trajectory.
    pub restarts: u64,
    /// How many of those were for a fault of its own.
    pub crashes: u64,
    pub trajectory: Arc<Trajectory>,
    /// One for each policy.
    pub packed: Later<Vec<Packed>>,
}

#[derive(Debug)]
pub struct Granted {
    pub lease: LeaseId,
    pub first_env: usize,
    pub seeds: Vec<u32>,
    pub snapshot: Bytes,
}

#[derive(Debug)]
pub enum Order {
    Grant(Vec<Granted>),
    Weights(WeightsVersion),
    Collect { rollout: u64, leases: Vec<LeaseId> },
    Revoke(LeaseId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Opening,
    Idle,
    Collecting(WeightsVersion),
    Releasing,
}

#[derive(Clone, Copy)]
struct Lease {
    id: LeaseId,
    actor: ActorId,
    phase: Phase,
}

#[derive(Default)]
struct Group {
    lease: Option<Lease>,
    /// The next to collect. `snapshot` is from its start.
    rollout: u64,
    snapshot: Bytes,
    /// These three count from its last trajectory: its own faults, holders lost, and fresh starts.
    failures: u32,
    losses: u32,
    restarts: u64,
    /// Whether it has failed once on the way from `snapshot`.
    is_retried: bool,
    /// Its faults since it was last shown to be well, and the rollout of the latest.
    streak: (u32, u64),
}

/// A host on which no more actors work than it has cores.
#[derive(Clone)]
pub struct Host {
    pub name: Arc<str>,
    pub cores: usize,
}

#[derive(Default)]
struct Actor {
    host: Option<Host>,
    /// Not those that it is releasing.
    groups: BTreeSet<usize>,
    has_opened: bool,
    /// The last that it was sent.
    version: Option<WeightsVersion>,
}

pub struct Leases {
    cut: Groups,
    seed: u64,
    lag: Lag,
    max_lag: u64,
    updates: u64,
    groups: Vec<Group>,
    actors: BTreeMap<ActorId, Actor>,
    by_id: HashMap<LeaseId, usize>,
    newest: Option<WeightsVersion>,
    /// The update whose batch is handed over next.
    pub next_update: u64,
    /// By rollout or, with a free lag, all under 0 in the order that they came.
    waiting: BTreeMap<u64, Vec<Delivered>>,
    /// Trajectories that were too old.
    pub dropped: u64,
}

impl Leases {
    /// For a run that has done `update` updates. `snapshots` has one for each group, or is empty.
    pub fn new(config: &Config, update: u64, snapshots: &[Bytes]) -> Self {
        let group =
            |i| Group { rollout: update, snapshot: snapshots.get(i).cloned().unwrap_or_default(), ..Group::default() };
        Self {
            cut: config.groups(),
            seed: config.seed,
            lag: config.lag,
            max_lag: config.max_lag,
            // A step that only resets is not counted, so there is no telling how many rollouts those need.
            updates: if config.rollout.vector { u64::MAX } else { config.updates() },
            groups: (0..config.groups().count()).map(group).collect(),
            actors: BTreeMap::new(),
            by_id: HashMap::new(),
            newest: None,
            next_update: update,
            waiting: BTreeMap::new(),
            dropped: 0,
        }
    }

    pub fn actors(&self) -> usize {
        self.actors.len()
    }

    /// Whether it has made an environment, and so knows the spaces.
    pub fn is_at_work(&self, actor: ActorId) -> bool {
        self.actors.get(&actor).is_some_and(|actor| actor.has_opened)
    }

    pub fn note_weights(&mut self, actor: ActorId, version: WeightsVersion) {
        self.actors.entry(actor).or_default().version = Some(version);
    }

    pub fn join(&mut self, actor: ActorId, host: Option<Host>) {
        self.actors.entry(actor).or_default().host = host;
    }

    /// Those that have a core, with their numbers of groups. The rest stand by, until one of their host's is lost.
    pub fn loads(&self) -> BTreeSet<(usize, ActorId)> {
        let mut working = HashMap::<&str, usize>::new();
        let holding = |holds: bool| self.actors.iter().filter(move |(_, actor)| actor.groups.is_empty() != holds);
        let with_core = holding(true).chain(holding(false)).filter(|(_, actor)| {
            let Some(Host { name, cores }) = &actor.host else { return true };
            let count = working.entry(name).or_default();
            *count += 1;
            *count <= *cores
        });
        with_core.map(|(&id, actor)| (actor.groups.len(), id)).collect()
    }

    /// Frees all that it held, and says how many groups that was.
    pub fn leave(&mut self, actor: ActorId) -> usize {
        let held: Vec<Lease> =
            self.groups.iter().filter_map(|group| group.lease).filter(|lease| lease.actor == actor).collect();
        for lease in &held {
            let group = self.end(lease.id);
            group.losses += u32::from(matches!(lease.phase, Phase::Collecting(_)));
            if group.losses >= LOSSES_PER_SNAPSHOT {
                group.snapshot.clear();
            }
        }
        self.actors.remove(&actor);
        held.len()
    }

    /// The group and phase of a lease, if `actor` holds it.
    pub fn find(&self, actor: ActorId, lease: LeaseId) -> Option<(GroupId, Phase)> {
        let group = *self.by_id.get(&lease)?;
        self.groups[group].lease.filter(|lease| lease.actor == actor).map(|lease| (GroupId(group), lease.phase))
    }

    /// Each lease that is not idle.
    pub fn busy(&self) -> impl Iterator<Item = (ActorId, Phase)> {
        self.groups
            .iter()
            .filter_map(|group| group.lease)
            .filter(|lease| lease.phase != Phase::Idle)
            .map(|lease| (lease.actor, lease.phase))
    }

    fn set_phase(&mut self, group: usize, phase: Phase) -> LeaseId {
        let lease = self.groups[group].lease.as_mut().expect("the group is leased");
        lease.phase = phase;
        lease.id
    }

    fn end(&mut self, lease: LeaseId) -> &mut Group {
        let group = self.by_id.remove(&lease).expect("the caller found the lease");
        if let Some(actor) = self.groups[group].lease.take().and_then(|lease| self.actors.get_mut(&lease.actor)) {
            actor.groups.remove(&group);
        }
        &mut self.groups[group]
    }

    pub fn opened(&mut self, actor: ActorId, group: GroupId) {
        self.actors.entry(actor).or_default().has_opened = true;
        self.set_phase(group.0, Phase::Idle);
    }

    /// Ends a lease through no fault of its group.
    pub fn released(&mut self, lease: LeaseId) {
        self.end(lease);
    }

    /// Ends a lease whose environment failed, if its group has a snapshot to try again from. The fault may
    /// follow from that state, so each gets one such try.
    pub fn retry(&mut self, lease: LeaseId) -> bool {
        let group = &mut self.groups[self.by_id[&lease]];
        let may_retry = !group.snapshot.is_empty() && !std::mem::replace(&mut group.is_retried, true);
        if may_retry {
            self.end(lease);
        }
        may_retry
    }

    /// Ends a lease whose environment failed, and says how often in a row that group has.
    pub fn failed(&mut self, lease: LeaseId) -> u32 {
        let group = self.end(lease);
        group.snapshot.clear();
        group.failures += 1;
        group.streak = (group.streak.0 + 1, group.rollout);
        group.streak.0
    }

    /// Takes the trajectory that a collecting group was asked for.
    pub fn deliver(
        &mut self,
        id: GroupId,
        version: WeightsVersion,
        actor: Arc<str>,
        trajectory: Arc<Trajectory>,
        packed: Later<Vec<Packed>>,
    ) {
        self.set_phase(id.0, Phase::Idle);
        let group = &mut self.groups[id.0];
        let (key, restarts) = (if self.lag == Lag::Free { 0 } else { group.rollout }, group.restarts);
        let crashes = group.failures.into();
        // One rollout proves little: an environment may fail only at the end of each episode.
        let is_well = !trajectory.episodes.is_empty() || group.rollout >= group.streak.1 + RECOVERY;
        *group = Group {
            lease: group.lease,
            streak: if is_well { (0, 0) } else { group.streak },
            rollout: group.rollout + 1,
            snapshot: trajectory.snapshot.clone(),
            ..Group::default()
        };
        self.waiting.entry(key).or_default().push(Delivered {
            group: id,
            envs: self.cut.members(id),
            version,
            actor,
            restarts,
            crashes,
            trajectory,
            packed,
        });
    }

    pub fn publish(&mut self, version: WeightsVersion) {
        self.newest = Some(version);
    }

    /// Whether the learner is at work on a batch, or not yet ready for its first.
    pub fn is_learning(&self) -> bool {
        self.newest != Some(WeightsVersion(self.next_update))
    }

    /// The next batch, once it is whole and the learner has finished the last.
    pub fn take_batch(&mut self) -> Option<Vec<Delivered>> {
        if self.is_learning() {
            return None;
        }
        let key = if self.lag == Lag::Free { 0 } else { self.next_update };
        let waiting = self.waiting.get_mut(&key)?;
        if self.lag == Lag::Free {
            self.dropped +=
                waiting.extract_if(.., |part| part.version.0 + self.max_lag < self.next_update).count() as u64;
        }
        let rest = (waiting.len() >= self.groups.len()).then(|| waiting.split_off(self.groups.len()))?;
        let mut batch = self.waiting.remove(&key)?;
        self.waiting.extend((!rest.is_empty()).then_some((key, rest)));
        self.next_update += 1;
        batch.sort_by_key(|part| part.group);
        Some(batch)
    }

    /// Gives free groups to the actors with fewest, and takes idle ones from any with two more than another.
    pub fn share_out(&mut self, mut new_id: impl FnMut() -> LeaseId) -> Vec<(ActorId, Order)> {
        let mut loads = self.loads();
        let add_to_least = |loads: &mut BTreeSet<(usize, ActorId)>| {
            let (load, actor) = loads.pop_first()?;
            loads.insert((load + 1, actor)).then_some(actor)
        };
        let mut grants = BTreeMap::<ActorId, Vec<Granted>>::new();
        for group in 0..self.groups.len() {
            if self.groups[group].lease.is_none()
                && let Some(actor) = add_to_least(&mut loads)
            {
                grants.entry(actor).or_default().push(self.grant(group, actor, new_id()));
            }
        }
        for _ in self.busy().filter(|(_, phase)| *phase == Phase::Releasing) {
            add_to_least(&mut loads);
        }
        let mut orders: Vec<_> = grants.into_iter().map(|(actor, grants)| (actor, Order::Grant(grants))).collect();
        while let Some((most, id)) =
            loads.pop_last().filter(|(most, _)| loads.first().is_some_and(|(least, _)| least + 2 <= *most))
        {
            let actor = self.actors.get_mut(&id).expect("loads are of actors");
            let is_idle = |&&group: &&usize| self.groups[group].lease.is_some_and(|lease| lease.phase == Phase::Idle);
            if let Some(&group) = actor.groups.iter().rfind(is_idle) {
                actor.groups.remove(&group);
                orders.push((id, Order::Revoke(self.set_phase(group, Phase::Releasing))));
                add_to_least(&mut loads);
                loads.insert((most - 1, id));
            }
        }
        orders
    }

    fn grant(&mut self, index: usize, actor: ActorId, id: LeaseId) -> Granted {
        let (group, members) = (&mut self.groups[index], self.cut.members(GroupId(index)));
        group.lease = Some(Lease { id, actor, phase: Phase::Opening });
        let attempt = u64::from(group.failures + group.losses);
        group.restarts += u64::from(group.snapshot.is_empty() && group.rollout + attempt > 0);
        self.by_id.insert(id, index);
        self.actors.entry(actor).or_default().groups.insert(index);
        // A lost holder is no reason for other seeds, until it is one of several.
        let attempt = if group.failures == 0 && group.losses < LOSSES_PER_SNAPSHOT { 0 } else { attempt };
        let seeds = members.clone().map(|env| seed::environment(self.seed, env, group.rollout, attempt)).collect();
        Granted { lease: id, first_env: members.start, seeds, snapshot: group.snapshot.clone() }
    }

    /// Asks each actor that has nothing to do for its next rollout, if the weights for that exist.
    pub fn set_to_work(&mut self) -> Vec<(ActorId, Order)> {
        let (Some(newest), mut orders) = (self.newest, Vec::new()) else { return Vec::new() };
        let has_room = self.waiting.get(&0).map_or(0, Vec::len) < self.groups.len();
        for (&id, actor) in &mut self.actors {
            let own = || actor.groups.iter().map(|&group| &self.groups[group]);
            if !own().all(|group| group.lease.is_some_and(|lease| lease.phase == Phase::Idle)) {
                continue;
            }
            let rollouts = own().map(|group| group.rollout);
            let next = match self.lag {
                Lag::Fixed(lag) => rollouts
                    .min()
                    .filter(|&next| next < self.updates)
                    .map(|next| (next, WeightsVersion(next.saturating_sub(lag)))),
                Lag::Free => rollouts.max().filter(|_| has_room).map(|next| (next, newest)),
            };
            let Some((rollout, version)) = next.filter(|(_, version)| *version <= newest) else { continue };
            let mut leases = Vec::new();
            for &group in &actor.groups {
                let group = &mut self.groups[group];
                if let Some(lease) = group.lease.as_mut().filter(|_| group.rollout <= rollout) {
                    (lease.phase, group.rollout) = (Phase::Collecting(version), rollout);
                    leases.push(lease.id);
                }
            }
            if actor.version.replace(version) != Some(version) {
                orders.push((id, Order::Weights(version)));
            }
            orders.push((id, Order::Collect { rollout, leases }));
        }
        orders
    }
}

#[cfg(test)]
mod tests;
