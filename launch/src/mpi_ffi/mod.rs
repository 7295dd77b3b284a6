//! The calls into the MPI library, which is either linked in or loaded to suit the launcher.
#![allow(unsafe_code)]

#[cfg_attr(feature = "mpi-runtime", path = "loaded.rs")]
#[cfg_attr(not(feature = "mpi-runtime"), path = "linked.rs")]
mod calls;

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

/// MPI, from its start until this is dropped.
trait Session {
    fn rank_and_size(&self) -> [i32; 2];

    /// Waits for all ranks, and calls `pause` meanwhile. A plain barrier would burn a core.
    fn barrier(&self, pause: &dyn Fn());

    fn gather_lengths(&self, own: i32, all: &mut [i32]);

    fn gather(&self, own: &[u8], all: &mut [u8], lengths: &[i32], starts: &[i32]);
}

/// Such as `Open MPI v4.1.4` or `MPICH Version: 4.0.2`.
pub fn library() -> Option<String> {
    let version = calls::version()?;
    let name =
        version.split([',', '\n', '\0']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    // MPICH's text goes on with its configure options.
    Some(if version.contains("--with-pmix") || version.contains("--with-pmi=pmix") {
        name + " with PMIx"
    } else {
        name
    })
}

/// Keeps a GPU-aware MPI from starting CUDA, and leaves its transports to the site. Call it while the process has one thread.
pub fn prepare() {
    let settings = [
        ("MPIR_CVAR_ENABLE_GPU", "0"),
        ("OMPI_MCA_opal_cuda_support", "0"),
        ("OMPI_MCA_accelerator", "null"),
        ("I_MPI_OFFLOAD", "0"),
    ];
    for (name, value) in settings.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        // SAFETY: no other thread exists yet to read the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Answers each request with every rank's, until there are no more. The first answer is the rank and the size.
pub fn serve(requests: Receiver<Vec<u8>>, answers: Sender<Vec<Vec<u8>>>) {
    let Some(session) = calls::start() else { return };
    let pause = || std::thread::sleep(Duration::from_millis(1));
    let _ = answers.send(session.rank_and_size().map(|number| number.to_string().into_bytes()).into());
    for own in requests {
        session.barrier(&pause);
        let mut lengths = vec![0i32; session.rank_and_size()[1] as usize];
        session.gather_lengths(own.len() as i32, &mut lengths);
        let starts: Vec<i32> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let mut all = vec![0u8; lengths.iter().sum::<i32>() as usize];
        session.gather(&own, &mut all, &lengths, &starts);
        let piece = |(&start, &length): (&i32, &i32)| all[start as usize..][..length as usize].to_vec();
        let _ = answers.send(starts.iter().zip(&lengths).map(piece).collect());
    }
    if !library().is_some_and(|library| library.starts_with("Open MPI")) {
        // MPICH over TCP can hang in MPI_Finalize unless all ranks are at rest.
        session.barrier(&pause);
        std::thread::sleep(Duration::from_millis(200));
    }
}
