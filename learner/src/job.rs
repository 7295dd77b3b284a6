//! What a learner is started with.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tonic::transport::{Server, ServerTlsConfig};
use troupe_common::config::{self, Config};
use troupe_common::origin::Details;
use troupe_common::roles::{Role, StopSignal};
use troupe_common::space::Spaces;
use troupe_policy::{Blueprint, MakeEngine, MakeNetwork};
use troupe_runs::{Folder, GpuMode, Placement};

use crate::Spool;

/// What the supervisor settles once, and gives to each learner that it starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub run_id: String,
    #[serde(with = "config::as_toml")]
    pub config: Config,
    /// Whether the user set `rollout.group`.
    pub has_own_groups: bool,
    pub folder: Folder,
    pub placement: Placement,
    /// Actors that the first leases wait for.
    pub actors: usize,
    /// Of each host that has launched actors.
    pub cores: BTreeMap<String, usize>,
    pub token: Option<String>,
    pub identity: Option<Identity>,
    /// When the command started, which `stop_after` counts from.
    pub started: SystemTime,
}

impl Job {
    /// For an environment that has turned out to be a vector one.
    pub(crate) fn vectorised(&self) -> Self {
        let mut job = self.clone();
        job.config.rollout.vector = true;
        job.config.rollout.group.take_if(|_| !self.has_own_groups);
        job.config.rollout.group = Some(job.config.groups().size);
        job
    }

    /// Whether some host has more launched actors at work than cores.
    pub(crate) fn is_crowded(&self) -> bool {
        let actors = |host: &String| {
            self.placement.ranks.iter().filter(|own| own.role == Role::Actor && own.host == *host).count()
        };
        self.config.oversubscribes() && self.cores.iter().any(|(host, &cores)| actors(host) > cores)
    }

    /// Whether it was started alone, by `troupe learner`.
    pub(crate) fn is_service(&self) -> bool {
        self.placement.ranks.len() == 1
    }
}

/// Reads and checks all of the config's `data`, against these spaces or else its own. `None` if a signal stops that.
pub type ReadDemonstrations<'a> = &'a dyn Fn(Option<&Spaces>) -> Result<Option<(Spool, Details)>>;

/// What the process gives its learner.
pub struct Resources<'a> {
    pub blueprints: &'a [Blueprint],
    pub network: MakeNetwork<'a>,
    pub engine: MakeEngine<'a>,
    /// For a plan that only acts.
    pub acting_engine: MakeEngine<'a>,
    pub demonstrations: ReadDemonstrations<'a>,
    pub callback: Option<&'a dyn Callback>,
    /// Tries the device out, while the actors make their environments.
    pub check_device: &'a dyn Fn() -> Result<Option<GpuMode>>,
    pub stop: StopSignal,
    /// Called after each checkpoint.
    pub progress: &'a dyn Fn(),
}

/// The user's code that sees the metrics, and that the learner waits for.
pub trait Callback {
    fn start(&self, metrics: &serde_json::Value, is_python: bool);

    /// `None` if it has not returned within `patience`.
    fn decisions(&self, patience: Duration) -> Option<Decisions>;
}

#[derive(Deserialize)]
pub struct Decisions {
    /// Each one's method and arguments.
    pub calls: Vec<(String, String)>,
    pub stops: bool,
}

/// Sockets that the supervisor has bound, and holds across restarts.
pub struct Listeners {
    pub grpc: TcpListener,
    pub metrics: Option<TcpListener>,
}

impl Listeners {
    pub(crate) fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self {
            grpc: self.grpc.try_clone()?,
            metrics: self.metrics.as_ref().map(TcpListener::try_clone).transpose()?,
        })
    }
}

/// A certificate chain and its key, as PEM. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Identity {
    /// A certificate for one run, which its actors are given and trust alone.
    pub fn make(name: &str) -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([name.to_owned()])?;
        Ok(Self { certificate: made.cert.pem(), key: made.signing_key.serialize_pem() })
    }

    /// Fails if they are not a certificate and its key.
    pub fn check(&self) -> Result<()> {
        self.secure(Server::builder()).map(drop)
    }

    pub(crate) fn secure(&self, server: Server) -> Result<Server> {
        let identity = tonic::transport::Identity::from_pem(&self.certificate, &self.key);
        Ok(server.tls_config(ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(20)))?)
    }
}
