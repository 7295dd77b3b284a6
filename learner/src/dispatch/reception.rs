//! From an actor's chunks to checked trajectories, which start for the learner's device at once.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use troupe_algorithms::{Packed, Packer};
use troupe_common::trajectory::{Groups, TrajectoryShape};
use troupe_common::{limits, say};
use troupe_graph::Later;
use troupe_proto::v1;

use super::leases::{ActorId, LeaseId, Leases, Phase};
use super::messenger::Messenger;
use super::roster::Peer;

struct Expecting {
    /// These two have one for each policy.
    shapes: Vec<TrajectoryShape>,
    packers: Arc<[Packer]>,
    /// The queue of the thread that packs for a GPU, while the last update still runs. A CPU's are packed when needed.
    ahead: Option<mpsc::Sender<Later<Vec<Packed>>>>,
}

pub struct Reception {
    groups: Groups,
    expecting: Option<Expecting>,
    /// Spent on decoding and checking since it was last taken.
    pub time: Duration,
}

impl Reception {
    pub fn new(groups: Groups) -> Self {
        Self { groups, expecting: None, time: Duration::ZERO }
    }

    pub fn begin(&mut self, shapes: Vec<TrajectoryShape>, packers: Vec<Packer>) -> Result<()> {
        let (ahead, queue) = mpsc::channel::<Later<Vec<Packed>>>();
        let has_far_to_go = packers.iter().any(Packer::has_far_to_go);
        if has_far_to_go {
            // An error is kept in the value, and shows in the update.
            let pack_all = move || queue.iter().for_each(|packed| drop(packed.get()));
            std::thread::Builder::new().name("pack".into()).spawn(pack_all)?;
        }
        self.expecting = Some(Expecting { shapes, ahead: has_far_to_go.then_some(ahead), packers: packers.into() });
        Ok(())
    }

    /// An error turns the sender away.
    pub fn take(
        &mut self,
        (id, peer): (ActorId, &mut Peer),
        chunk: v1::Chunk,
        leases: &mut Leases,
        messenger: &Messenger,
    ) -> Result<()> {
        let Some((group, phase)) = leases.find(id, LeaseId(chunk.lease)) else {
            let strays = &mut messenger.status().summary.dropped_chunks;
            *strays += 1;
            if strays.is_power_of_two() {
                say::warning(format_args!(
                    "{} sent a chunk for a lease that it does not hold; {strays} dropped so far",
                    peer.name
                ));
            }
            return Ok(());
        };
        let (Phase::Collecting(asked), Some(Expecting { shapes, packers, ahead })) = (phase, &self.expecting) else {
            bail!("it sent a trajectory that was not asked for");
        };
        let began = Instant::now();
        let envs = self.groups.members(group).len();
        let most_bytes: usize = shapes.iter().map(|shape| shape.most_bytes(envs)).sum();
        if let Some(whole) = peer.assembly.add(chunk, most_bytes.min(limits::TRAJECTORY_BYTES))? {
            let (trajectory, version) =
                troupe_proto::decode_trajectory(whole, shapes, envs).context("its trajectory is malformed")?;
            ensure!(version == asked, "its trajectory names weights {}, and {} were sent", version.0, asked.0);
            let trajectory = Arc::new(trajectory);
            let packed = Later::new({
                let (packers, trajectory) = (packers.clone(), trajectory.clone());
                move || packers.iter().enumerate().map(|(policy, own)| own.pack(trajectory.of_policy(policy))).collect()
            });
            ahead.as_ref().map(|ahead| ahead.send(packed.clone()));
            leases.deliver(group, version, peer.name.clone(), trajectory, packed);
        }
        self.time += began.elapsed();
        Ok(())
    }
}
