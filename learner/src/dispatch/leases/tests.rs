use std::collections::VecDeque;

use troupe_common::seed::Rng;

use super::*;

/// Actors that obey in order but at random times, and come, go and fail at random.
struct World {
    leases: Leases,
    inboxes: BTreeMap<ActorId, (VecDeque<Order>, Option<WeightsVersion>)>,
    ids: u64,
}

impl World {
    fn plan(&mut self) {
        let mut orders = self.leases.share_out(|| {
            self.ids += 1;
            LeaseId(self.ids)
        });
        orders.extend(self.leases.set_to_work());
        orders.into_iter().for_each(|(actor, order)| self.inboxes.get_mut(&actor).unwrap().0.push_back(order));
    }

    fn obey(&mut self, actor: ActorId, fails: bool) {
        let (inbox, held) = self.inboxes.get_mut(&actor).unwrap();
        let group = |leases: &Leases, lease| leases.find(actor, lease).unwrap().0;
        match inbox.pop_front() {
            Some(Order::Grant(grants)) => {
                grants.iter().for_each(|grant| self.leases.opened(actor, group(&self.leases, grant.lease)))
            }
            Some(Order::Weights(version)) => *held = Some(version),
            Some(Order::Revoke(lease)) => self.leases.released(lease),
            Some(Order::Collect { leases, .. }) if fails => {
                leases.into_iter().for_each(|lease| assert!(self.leases.failed(lease) > 0))
            }
            Some(Order::Collect { rollout, leases }) => {
                for lease in leases {
                    let trajectory = Trajectory { rewards: vec![rollout as f32], ..Trajectory::default() };
                    self.leases.deliver(
                        group(&self.leases, lease),
                        held.unwrap(),
                        "".into(),
                        trajectory.into(),
                        Later::new(|| anyhow::bail!("nothing is packed here")),
                    );
                }
            }
            None => {}
        }
    }
}

#[test]
fn whatever_actors_do_each_batch_has_each_group_once_with_the_weights_of_its_lag() {
    for seed in 0..200 {
        let (mut rng, lag) = (Rng(seed), [Lag::Fixed(0), Lag::Fixed(1), Lag::Fixed(3), Lag::Free][seed as usize % 4]);
        let mut config = Config { envs: 1 + rng.below(9), lag, max_lag: 2, steps: 1 << 40, ..Config::default() };
        config.rollout.group = Some(1);
        let mut world = World { leases: Leases::new(&config, 0, &[]), inboxes: BTreeMap::new(), ids: 0 };
        for turn in 0..3000 {
            let (is_calm, count) = (turn >= 2000, world.inboxes.len());
            let anyone = world.inboxes.keys().nth(rng.below(count.max(1))).copied();
            match (rng.below(40), anyone) {
                (0, Some(actor)) if !is_calm => drop((world.leases.leave(actor), world.inboxes.remove(&actor))),
                (1, _) | (_, None) if count == 0 || !is_calm && count < 5 => {
                    world.leases.join(ActorId(turn), (seed % 3 == 0).then(|| Host { name: "small".into(), cores: 2 }));
                    world.inboxes.insert(ActorId(turn), Default::default());
                }
                (2..12, _) => world.leases.publish(WeightsVersion(world.leases.next_update)),
                (dice, Some(actor)) => world.obey(actor, dice == 12 && !is_calm),
                _ => {}
            }
            let update = world.leases.next_update;
            for (position, part) in world.leases.take_batch().iter().flatten().enumerate() {
                match lag {
                    Lag::Fixed(lag) => {
                        assert_eq!(
                            (part.group.0, part.version.0, part.trajectory.rewards[0]),
                            (position, update.saturating_sub(lag), update as f32)
                        );
                    }
                    Lag::Free => assert!(update - part.version.0 <= 2),
                }
            }
            world.plan();
            assert!(world.leases.waiting.values().map(Vec::len).sum::<usize>() <= 4 * config.envs, "seed {seed}");
        }
        let mut loads: Vec<usize> = world.leases.actors.values().map(|actor| actor.groups.len()).collect();
        loads.sort();
        let (spare, working) = loads.split_at(if seed % 3 == 0 { loads.len().saturating_sub(2) } else { 0 });
        assert!(spare.iter().all(|&load| load == 0) && working[working.len() - 1] <= working[0] + 1, "seed {seed}");
        assert!(world.leases.next_update > 30, "seed {seed}");
    }
}
