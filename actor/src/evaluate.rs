//! Playing whole episodes to judge a policy, on an instance that training never sees.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};

use troupe_common::actions::ActionLayout;
use troupe_common::calls::Call;
use troupe_common::lineup::Lineup;
use troupe_common::metrics::mean;
use troupe_common::say;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::trajectory::Episode;
use troupe_envs::{Ended, Environments, Fault, FaultKind, Group};
use troupe_policy::{Acting, Manner};

/// A run's policies, ready to act.
pub struct Player<'a> {
    pub lineup: &'a Lineup,
    pub acting: &'a mut [Acting],
    pub manner: Manner,
}

/// Who has every seat but the policy's.
pub enum Rival<'a> {
    Random,
    Player(Player<'a>),
}

/// Sees each step of an evaluation. `done` is the number of episodes so far.
pub trait Watcher {
    /// The samples have been filled in.
    fn before_step(&mut self, _environments: &mut Environments, _group: &Group, _done: usize) -> Result<(), Fault> {
        Ok(())
    }

    fn after_step(&mut self, _group: &Group) -> Result<(), Fault> {
        Ok(())
    }
}

impl Watcher for () {}

fn unusable(what: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Unusable, what)
}

/// The policy of `trained` for each agent of an environment: that of its name, or else the only one that fits it.
pub(crate) fn assign(trained: &Lineup, found: &Lineup, whose: &str) -> Result<Vec<usize>, Fault> {
    let assign = |agent: usize| {
        let spaces = found.spaces(found.policy_of(agent)).without_state();
        let name = found.agents.get(agent).map(|own| &own.name);
        let named = trained.agents.iter().find(|own| Some(&own.name) == name).map(|own| own.policy);
        let all = (0..trained.policies.len()).filter(|&policy| named.is_none_or(|named| named == policy));
        match all.filter(|&policy| trained.spaces(policy).without_state() == spaces).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            [] => Err(unusable(format_args!(
                "the environment has {spaces}{}, and {whose} has {}\n  \
                 fix: use the environment, arguments and wrappers that it was trained with",
                name.map_or(String::new(), |name| format!(" for `{name}`")),
                trained.spaces(named.unwrap_or(0)).without_state().against(&spaces)
            ))),
            _ => Err(unusable(format_args!(
                "{whose} was not trained with the agent `{}`, and several of its policies would fit that\n  \
                 fix: use the agents that it was trained with",
                name.map_or("", String::as_str)
            ))),
        }
    };
    (0..found.agent_count()).map(assign).collect()
}

/// Two greedy players in a game with no chance play one game over and over. So each game that repeats an earlier one adds
/// a random move to the opening of those after it, up to a quarter of the first game's length.
#[derive(Default)]
struct Openings {
    /// Hashes of the games so far, and of this one.
    played: HashSet<u64>,
    game: DefaultHasher,
    steps: u64,
    length: u64,
    longest: Option<u64>,
}

impl Openings {
    fn is_open(&self) -> bool {
        self.steps < self.length
    }

    fn note_step(&mut self, group: &Group) {
        self.steps += 1;
        for slots in &group.policies {
            (&slots.observations, bytemuck::cast_slice::<_, u32>(&slots.samples)).hash(&mut self.game);
        }
    }

    fn end_game(&mut self, seat: Option<usize>, score: f64) {
        (seat, score.to_bits()).hash(&mut self.game);
        let longest = *self.longest.get_or_insert(self.steps.div_ceil(4).min(self.steps / 2));
        let is_repeat = !self.played.insert(std::mem::take(&mut self.game).finish());
        (self.steps, self.length) = (0, (self.length + u64::from(is_repeat)).min(longest));
    }
}

pub struct Played {
    pub episodes: Vec<Episode>,
    /// Against another policy: how many of the games differ, and the random moves that the last began with.
    pub distinct: Option<(usize, u64)>,
}

/// The players in one instance of the environment.
struct Table<'t, 'a> {
    found: Lineup,
    /// The agents of each of its policies.
    members: Vec<Vec<usize>>,
    player: &'t mut Player<'a>,
    rival: Option<&'t mut Rival<'a>>,
    /// The environment's agents under the player's own policies, and the rival's policy for each.
    own: Lineup,
    rivals: Vec<usize>,
    /// Each agent's memory, once it has any.
    states: Vec<Vec<f32>>,
    /// Only against another policy.
    openings: Option<&'t mut Openings>,
}

impl<'t, 'a> Table<'t, 'a> {
    fn new(
        found: Lineup,
        player: &'t mut Player<'a>,
        rival: Option<&'t mut Rival<'a>>,
        openings: &'t mut Openings,
    ) -> Result<Self, Fault> {
        let mut own = Lineup { agents: found.agents.clone(), policies: player.lineup.policies.clone() };
        let policies = assign(player.lineup, &found, "the policy")?;
        own.agents.iter_mut().zip(policies).for_each(|(agent, policy)| agent.policy = policy);
        let rivals = match &rival {
            Some(_) if found.agents.len() < 2 => {
                return Err(unusable(
                    "an opponent needs a PettingZoo game of several agents\n  fix: leave out --opponent",
                ));
            }
            Some(Rival::Player(other)) => assign(other.lineup, &found, "the opponent")?,
            _ => Vec::new(),
        };
        let members = (0..found.policies.len()).map(|policy| found.members(policy)).collect();
        let openings = matches!(rival, Some(Rival::Player(_))).then_some(openings);
        Ok(Self { openings, states: vec![Vec::new(); found.agent_count()], found, members, player, rival, own, rivals })
    }

    /// The player's, in the episode with this number.
    fn seat(&self, episode: usize) -> Option<usize> {
        self.rival.as_ref().map(|_| episode % self.own.seats())
    }

    fn act(&mut self, group: &mut Group, episode: usize, rng: &mut Rng) -> Result<(), Fault> {
        let seat = self.seat(episode);
        for (kind, slots) in group.policies.iter_mut().enumerate() {
            let count = slots.acting.len().max(1);
            let [row, mask, width] =
                [slots.observations.len(), slots.masks.len(), slots.samples.len()].map(|all| all / count);
            for (i, agent) in slots.acting.iter().map(|&slot| self.members[kind][slot as usize]).enumerate() {
                let (mask, sample) = (&slots.masks[i * mask..][..mask], &mut slots.samples[i * width..][..width]);
                let (player, policy) = match self.rival.as_deref_mut().filter(|_| seat != Some(self.own.seat_of(agent)))
                {
                    None => (&mut *self.player, self.own.policy_of(agent)),
                    Some(Rival::Player(other)) => (other, self.rivals[agent]),
                    Some(Rival::Random) => {
                        ActionLayout::new(self.found.spaces(kind)).uniform(mask, rng, sample);
                        continue;
                    }
                };
                let (acting, state) = (&mut player.acting[policy], &mut self.states[agent]);
                state.resize(acting.network.state_width(), 0.0);
                let observation = &slots.observations[i * row..][..row.min(acting.network.inputs.row_bytes)];
                acting.add(observation, mask, state, |_| Rng(rng.next_u64()));
                for decision in acting.decide(player.manner).map_err(unusable)? {
                    if !decision.is_finite() {
                        return Err(unusable("the policy's output is not finite"));
                    }
                    sample.copy_from_slice(decision.action);
                    state.copy_from_slice(decision.state);
                }
                if self.openings.as_ref().is_some_and(|openings| openings.is_open()) {
                    ActionLayout::new(self.found.spaces(kind)).uniform(mask, rng, sample);
                }
            }
        }
        self.openings.iter_mut().for_each(|openings| openings.note_step(group));
        Ok(())
    }

    fn forget_the_dead(&mut self, group: &Group) {
        for (slots, members) in group.policies.iter().zip(&self.members) {
            for (i, &slot) in slots.answered.iter().enumerate() {
                if slots.terminated[i] | slots.truncated[i] != 0 {
                    self.states[members[slot as usize]].clear();
                }
            }
        }
    }

    /// Against a rival, its score is the player's own.
    fn judge(&mut self, ended: Ended, number: usize) -> Episode {
        let seat = self.seat(number);
        let episode = ended.judged(&self.own, seat);
        self.openings.iter_mut().for_each(|openings| openings.end_game(seat, episode.score));
        let own = || mean(episode.returns.iter().map(|(_, own)| *own)).unwrap_or(0.0);
        Episode { score: if self.rival.is_some() { own() } else { episode.score }, ..episode }
    }
}

pub struct Evaluation<'a> {
    /// The instance's.
    pub index: usize,
    pub seed: u64,
    pub episodes: usize,
    /// An episode is cut off here, since a greedy policy can go round in circles for ever.
    pub max_steps: u64,
    /// Made on the instance before it plays.
    pub call: Option<Call>,
    pub abandon: &'a AtomicBool,
}

impl Evaluation<'_> {
    /// The episodes depend on the seed and the players alone.
    pub fn play<'a>(
        &self,
        environments: &mut Environments,
        mut player: Player<'a>,
        mut rival: Option<Rival<'a>>,
        watcher: &mut dyn Watcher,
    ) -> Result<Played, Fault> {
        let (mut episodes, mut openings) = (Vec::new(), Openings::default());
        while episodes.len() < self.episodes {
            let mut rng = Rng::at(self.seed, Purpose::Evaluation, &[episodes.len() as u64]);
            let mut group = Group::new(self.index, vec![(rng.next_u64() >> 33) as u32], Vec::new());
            let played = self.open(&mut group, environments).and_then(|found| {
                let mut table = Table::new(found, &mut player, rival.as_mut(), &mut openings)?;
                self.play_on(&mut group, environments, &mut table, (&mut rng, &mut episodes), watcher)
            });
            environments.close(&group);
            played?;
        }
        let distinct = (!openings.played.is_empty()).then_some((openings.played.len(), openings.length));
        Ok(Played { episodes, distinct })
    }

    pub(crate) fn open(&self, group: &mut Group, environments: &mut Environments) -> Result<Lineup, Fault> {
        environments.open(&mut [group]);
        if group.fault.is_none() {
            environments.catch_up(group, self.call.as_slice());
        }
        // The call is none of the run's.
        group.fault.take().map_or(Ok(()), |fault| Err(fault.with_no_call()))?;
        Ok(environments.lineup().expect("an instance was made").clone())
    }

    /// Plays until there are enough episodes, or until one is cut off: only a new instance ends that one.
    fn play_on(
        &self,
        group: &mut Group,
        environments: &mut Environments,
        table: &mut Table,
        (rng, episodes): (&mut Rng, &mut Vec<Episode>),
        watcher: &mut dyn Watcher,
    ) -> Result<(), Fault> {
        let mut steps = 0;
        while episodes.len() < self.episodes {
            if self.abandon.load(Ordering::Relaxed) {
                return Err(Fault::new(FaultKind::Bystander, "the actor is leaving"));
            }
            table.act(group, episodes.len(), rng)?;
            watcher.before_step(environments, group, episodes.len())?;
            environments.step(&mut [group]);
            group.fault.take().map_or(Ok(()), Err)?;
            watcher.after_step(group)?;
            table.forget_the_dead(group);
            steps += group.steps;
            if let Some(ended) = group.ended.pop() {
                episodes.push(table.judge(ended, episodes.len()));
                steps = 0;
            } else if steps == self.max_steps {
                say::warning(format_args!(
                    "an evaluation episode was cut off after {steps} steps (eval.max_steps), and counts with its return so far"
                ));
                episodes.push(table.judge(group.so_far(0), episodes.len()));
                break;
            }
        }
        Ok(())
    }
}
