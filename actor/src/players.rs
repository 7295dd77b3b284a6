//! The weights that an actor plays with: each policy's newest, and the earlier versions that self-play keeps.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use troupe_common::lineup::Lineup;
use troupe_common::trajectory::WeightsVersion;
use troupe_policy::{Acting, MakeEngine, Network, Scaling};
use troupe_proto::{PolicyWeights, Weights};

fn load(acting: &mut Acting, PolicyWeights { parameters, mean, scale }: &PolicyWeights) -> Result<()> {
    acting.load(parameters, Scaling { mean: mean.clone(), scale: scale.clone() })
}

/// An earlier version. Each of its policies gets an engine when it first plays.
pub struct Opponent {
    weights: Vec<PolicyWeights>,
    acting: Vec<Option<Acting>>,
}

impl From<Weights> for Opponent {
    fn from(Weights { policies, .. }: Weights) -> Self {
        Self { acting: policies.iter().map(|_| None).collect(), weights: policies }
    }
}

pub struct Players<'a> {
    pub lineup: Lineup,
    /// One for each policy.
    pub newest: Vec<Acting>,
    pub version: WeightsVersion,
    /// The versions that new games may be against.
    pub pool: Vec<u64>,
    pub opponents: BTreeMap<u64, Opponent>,
    engine: MakeEngine<'a>,
}

impl<'a> Players<'a> {
    pub fn new(lineup: Lineup, networks: &[Arc<Network>], engine: MakeEngine<'a>) -> Result<Self> {
        let newest = networks.iter().map(|network| Acting::new(network.clone(), engine)).collect::<Result<_>>()?;
        Ok(Self { lineup, newest, version: WeightsVersion(0), pool: Vec::new(), opponents: BTreeMap::new(), engine })
    }

    pub fn load(&mut self, Weights { version, policies, pool }: Weights) -> Result<()> {
        ensure!(policies.len() == self.newest.len(), "weights came for {} policies", policies.len());
        self.version = version;
        self.pool = pool;
        self.newest.iter_mut().zip(&policies).try_for_each(|(acting, weights)| load(acting, weights))
    }

    /// Of an opponent or, with `None`, of the newest weights.
    pub(crate) fn acting(&mut self, opponent: Option<u64>, policy: usize) -> Result<&mut Acting> {
        let newest = &mut self.newest[policy];
        let Some(version) = opponent else { return Ok(newest) };
        let kept = self.opponents.get_mut(&version);
        let Opponent { weights, acting } = kept.with_context(|| {
            format!("a game is against the weights of update {version}, which are gone\n  fix: raise max_lag")
        })?;
        ensure!(policy < weights.len(), "an opponent's weights lack a policy");
        if acting[policy].is_none() {
            load(acting[policy].insert(Acting::new(newest.network.clone(), self.engine)?), &weights[policy])?;
        }
        Ok(acting[policy].as_mut().expect("it was just made"))
    }
}
