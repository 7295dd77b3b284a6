//! The calls into the MPI library.
#![allow(unsafe_code)]

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use mpi::datatype::PartitionMut;
use mpi::traits::{Communicator, CommunicatorCollectives};

/// Such as `Open MPI v4.1.4` or `MPICH Version: 4.0.2`.
pub fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let name =
        version.split([',', '\n', '\0']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    // MPICH's text goes on with its configure options.
    if version.contains("--with-pmix") || version.contains("--with-pmi=pmix") { name + " with PMIx" } else { name }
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
    let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else { return };
    let world = universe.world();
    let _ = answers.send([world.rank(), world.size()].map(|number| number.to_string().into_bytes()).into());
    for own in requests {
        let mut lengths = vec![0i32; world.size() as usize];
        world.all_gather_into(&(own.len() as i32), &mut lengths[..]);
        let starts: Vec<i32> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let mut all = vec![0u8; lengths.iter().sum::<i32>() as usize];
        world.all_gather_varcount_into(&own[..], &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
        let _ = answers.send(
            starts
                .iter()
                .zip(&lengths)
                .map(|(&start, &length)| all[start as usize..][..length as usize].to_vec())
                .collect(),
        );
    }
    if !library().starts_with("Open MPI") {
        // MPICH over TCP can hang in MPI_Finalize unless all ranks are at rest.
        world.barrier();
        std::thread::sleep(Duration::from_millis(200));
    }
}
