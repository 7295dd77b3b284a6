//! The MPI that the program was built with, through the `mpi` crate.

use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::Session;

pub(super) fn version() -> Option<String> {
    Some(mpi::environment::library_version().unwrap_or_default())
}

pub(super) fn start() -> Option<Box<dyn Session>> {
    Some(Box::new(mpi::initialize_with_threading(mpi::Threading::Funneled)?.0))
}

impl Session for Universe {
    fn rank_and_size(&self) -> [i32; 2] {
        [self.world().rank(), self.world().size()]
    }

    fn barrier(&self, pause: &dyn Fn()) {
        let mut request = self.world().immediate_barrier();
        while let Err(unfinished) = request.test() {
            request = unfinished;
            pause();
        }
    }

    fn gather_lengths(&self, own: i32, all: &mut [i32]) {
        self.world().all_gather_into(&own, all);
    }

    fn gather(&self, own: &[u8], all: &mut [u8], lengths: &[i32], starts: &[i32]) {
        self.world().all_gather_varcount_into(own, &mut PartitionMut::new(all, lengths, starts));
    }
}
