//! Which launcher started this process, if any, and whether our MPI can talk to it.

use std::io::IsTerminal;

use procfs::process::Process;
use troupe_process::look_up;

/// Variables that tie a process to its launcher. A role's process must have none.
pub(crate) const PREFIXES: [&str; 10] =
    ["OMPI_", "PMIX_", "PMI_", "HYDRA_", "HYDI_", "ORTE_", "PRTE_", "MPI_LOCAL", "PALS_RANKID", "ALPS_APP_PE"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    OpenMpi,
    /// MPICH's `mpiexec`, and those of its relatives.
    Hydra,
    /// With the step's process-management interface, if it has one.
    Srun(Option<Interface>),
    /// One that gives a rank and no size, such as HPE's PALS. With the interface that it can be reached by.
    Sizeless(Option<Interface>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Interface {
    Pmi,
    Pmix,
}

#[derive(Clone, Debug)]
pub struct Launcher {
    kind: Kind,
    pub size: Option<usize>,
    pub rank: usize,
    /// The ranks on this host, if it says.
    local_size: Option<usize>,
    /// The variable that gave `size` or, with none, `rank`.
    variable: &'static str,
    /// The parent of the process that stands for this rank: of ours, or of the script that runs us.
    pub(crate) parent: u32,
}

impl Launcher {
    pub fn detect() -> Option<Self> {
        Self::from(|name| std::env::var(name).ok()).filter(|launcher| !launcher.is_terminal_shell())
    }

    /// Whether we were typed into the shell of `srun --pty bash`, which has a step's variables and is no launch.
    ///
    /// A step started from that shell inherits its variables. Such a step's tasks have no terminal.
    fn is_terminal_shell(&self) -> bool {
        if !matches!(self.kind, Kind::Srun(_)) || self.rank > 0 || std::env::var_os("SLURM_PTY_PORT").is_none() {
            return false;
        }
        let is_slurms = |pid: &u32| look_up(*pid).is_none_or(|stat| stat.comm.starts_with("slurmstepd"));
        let Some(daemon) = self.process().filter(is_slurms) else { return true };
        daemon != std::os::unix::process::parent_id() && std::fs::File::open("/dev/tty").is_ok()
    }

    /// `SLURM_NTASKS` and `SLURM_PROCID` prove nothing: a plain batch script has them too.
    fn from(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let has = |name| variable(name).is_some();
        let parent = std::os::unix::process::parent_id();
        let srun =
            Kind::Srun(has("PMI_RANK").then_some(Interface::Pmi).or(has("PMIX_RANK").then_some(Interface::Pmix)));
        let pmi = if has("SLURM_STEP_NUM_TASKS") && !has("MPI_LOCALNRANKS") { srun } else { Kind::Hydra };
        let candidates = [
            ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", Kind::OpenMpi),
            ("PMI_SIZE", "PMI_RANK", pmi),
            ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", srun),
        ];
        let number = |name| variable(name)?.parse().ok();
        let local_size =
            ["MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"]
                .into_iter()
                .find_map(number);
        let sized = candidates.into_iter().find_map(|(size, rank, kind)| {
            Some(Self {
                kind,
                size: Some(number(size)?),
                rank: number(rank).unwrap_or(0),
                local_size,
                variable: size,
                parent,
            })
        });
        let pmi = (has("PMI_PORT") || has("PMI_FD")).then_some(Interface::Pmi);
        let has_pmix_server =
            ["PMIX_SERVER_URI2", "PMIX_SERVER_URI21", "PMIX_SERVER_URI3", "PMIX_SERVER_URI4"].into_iter().any(has);
        let kind = Kind::Sizeless(has_pmix_server.then_some(Interface::Pmix).or(pmi));
        let sizeless = |name| Some(Self { kind, size: None, rank: number(name)?, local_size, variable: name, parent });
        sized.or_else(|| {
            ["PMIX_RANK", "PMI_ID", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"].into_iter().find_map(sizeless)
        })
    }

    /// For a process whose parent is the rank's script.
    pub fn behind_script(self) -> Self {
        Self { parent: look_up(self.parent).map_or(self.parent, |script| script.ppid as u32), ..self }
    }

    #[cfg(feature = "mpi-runtime")]
    pub(crate) fn suits_open_mpi(&self) -> bool {
        !matches!(self.kind, Kind::Hydra | Kind::Srun(Some(Interface::Pmi)) | Kind::Sizeless(Some(Interface::Pmi)))
    }

    /// Whether it is sure to have started more than this process.
    pub fn has_others(&self) -> bool {
        self.rank > 0 || self.size.or(self.local_size).is_some_and(|size| size > 1)
    }

    /// Whether this process may take itself for the whole job, where MPI cannot be asked.
    pub(crate) fn seems_alone(&self) -> bool {
        self.rank == 0 && self.size.or(self.local_size) == Some(1)
    }

    /// Whether this rank is the one to say that the ranks cannot meet. Rank 0 may not know that there are others.
    pub fn reports_mismatch(&self) -> bool {
        let was_asked = crate::mpi_library().is_some_and(|library| !self.is_foreign_to(&library));
        self.rank == 0 || self.rank == 1 && self.size.is_none() && self.local_size.map_or(was_asked, |size| size == 1)
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::OpenMpi => "openmpi",
            Kind::Hydra => "mpich",
            Kind::Srun(_) => "srun",
            Kind::Sizeless(_) => "pmi",
        }
    }

    /// Whether starting `library` here is sure to give singletons, or an abort with a message of its own.
    pub(crate) fn is_foreign_to(&self, library: &str) -> bool {
        match self.kind {
            Kind::OpenMpi | Kind::Srun(Some(Interface::Pmix)) | Kind::Sizeless(Some(Interface::Pmix)) => {
                library.starts_with("MPICH") && !library.ends_with("PMIx")
            }
            Kind::Hydra | Kind::Sizeless(Some(Interface::Pmi)) => library.starts_with("Open MPI"),
            Kind::Srun(interface) | Kind::Sizeless(interface) => interface.is_none(),
        }
    }

    /// What is wrong when the ranks cannot meet, and the fix. `library` is `None` in a build without MPI.
    pub fn mismatch(&self, library: Option<&str>) -> (String, String) {
        let launcher = match self.kind {
            Kind::OpenMpi => "Open MPI's mpiexec",
            Kind::Hydra => "the mpiexec of MPICH or a relative",
            Kind::Srun(_) => "srun",
            Kind::Sizeless(_) => "a launcher",
        };
        let started = match self.size {
            Some(size) => format!("{launcher} started {size} ranks ({}={size})", self.variable),
            None => format!("{launcher} started this process as one of its ranks ({}={})", self.variable, self.rank),
        };
        if cfg!(feature = "mpi-runtime") {
            let what =
                library.map_or("no MPI library was found".into(), |own| format!("they cannot meet through {own}"));
            let plugin = if let Kind::Srun(_) = self.kind {
                "use srun --mpi=pmix for Open MPI, or pmi2 for MPICH; "
            } else {
                ""
            };
            return (
                format!("{started}, and {what}: each would train a copy of its own"),
                format!("{plugin}load this launcher's MPI module, or set TROUPE_MPI_LIBRARY to its libmpi.so"),
            );
        }
        let rebuild =
            "rebuild for this launcher: cargo clean --release -p mpi-sys && MPICC=/its/bin/mpicc cargo build --release";
        let Some(library) = library else {
            let fix = "run it with no launcher, which starts local actors, or rebuild with the default feature `mpi`";
            return (
                format!("{started}, and this troupe was built without MPI, so each would train a copy of its own"),
                fix.into(),
            );
        };
        let fix = match self.kind {
            Kind::Srun(_) => {
                let plugin = if library.starts_with("Open MPI") { "pmix" } else { "pmi2" };
                format!("use srun --mpi={plugin}, or mpiexec inside the allocation")
            }
            Kind::Sizeless(_) => {
                format!(
                    "launch with the mpiexec of {library}; or, for a single process, unset {}; or {rebuild}",
                    self.variable
                )
            }
            _ => format!("launch with the mpiexec of {library}, or {rebuild}"),
        };
        (
            format!(
                "{started}, and they cannot meet through {library}, which this troupe was built with: each would train a copy of its own"
            ),
            fix,
        )
    }

    /// The nearest ancestor that is no part of this rank: `mpiexec`, or its daemon on this host.
    pub(crate) fn process(&self) -> Option<u32> {
        let is_rank = |pid: u32| {
            Process::new(pid as i32)
                .and_then(|own| own.environ())
                .is_ok_and(|all| all.contains_key(std::ffi::OsStr::new(self.variable)))
        };
        let ancestors =
            std::iter::successors(Some(std::os::unix::process::parent_id()), |&pid| Some(look_up(pid)?.ppid as u32));
        ancestors.take_while(|&pid| pid > 0).find(|&pid| !is_rank(pid))
    }
}

/// Whether stderr ends on a terminal. Under a launcher it is a pipe, and the launcher's own decides.
pub fn is_on_terminal(launcher: Option<&Launcher>) -> bool {
    let target =
        |pid: &str| std::fs::read_link(format!("/proc/{pid}/fd/2")).unwrap_or_default().to_string_lossy().into_owned();
    let is_capable = std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb");
    let through_launcher = || {
        let theirs = launcher.and_then(Launcher::process).map(|pid| target(&pid.to_string())).unwrap_or_default();
        target("self").starts_with("pipe:") && (theirs.starts_with("/dev/pts/") || theirs.starts_with("/dev/tty"))
    };
    is_capable && (std::io::stderr().is_terminal() || through_launcher())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(environment: &str) -> Option<(Kind, usize, usize)> {
        let variable = |name: &str| {
            environment.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Launcher::from(variable).map(|launcher| (launcher.kind, launcher.size.unwrap_or(0), launcher.rank))
    }

    #[test]
    fn the_innermost_launcher_counts_and_a_batch_script_is_none() {
        assert_eq!(detect("SLURM_NTASKS=4 SLURM_PROCID=0"), None);
        assert_eq!(detect("PMI_ID=2 PMI_PORT=node:1"), Some((Kind::Sizeless(Some(Interface::Pmi)), 0, 2)));
        assert_eq!(detect("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2"), Some((Kind::Srun(None), 4, 2)));
        assert_eq!(
            detect("SLURM_STEP_NUM_TASKS=4 PMI_SIZE=4 PMI_RANK=1"),
            Some((Kind::Srun(Some(Interface::Pmi)), 4, 1))
        );
        assert_eq!(detect("SLURM_STEP_NUM_TASKS=1 PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=4"), Some((Kind::Hydra, 4, 3)));
        assert_eq!(
            detect("SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5"),
            Some((Kind::OpenMpi, 8, 5))
        );
    }
}
