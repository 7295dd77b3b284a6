//! Data on its way to a device or back, while the device works on something else.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use bytes::Bytes;

use crate::cuda::transit::{Staged, Transit};

type Making<T> = Box<dyn FnOnce() -> Result<T, String> + Send>;

/// A value that the first thread to want it waits for.
pub struct Later<T>(Arc<LazyLock<Result<T, String>, Making<T>>>);

impl<T> Clone for Later<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + 'static> Later<T> {
    pub fn new(make: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(|| make().map_err(|error| format!("{error:#}"))))))
    }

    pub fn now(value: T) -> Self {
        Self::new(|| Ok(value))
    }

    pub fn get(&self) -> Result<&T> {
        LazyLock::force(&self.0).as_ref().map_err(|error| anyhow!("{error}"))
    }
}

/// Starts parcels on their way to one device, from any thread. The default is for the host's own memory.
#[derive(Clone, Default)]
pub struct Courier(pub(crate) Option<Arc<Transit>>);

/// Runs of bytes that are on their device, or will be by the time that it unpacks them.
pub struct Parcel(pub(crate) Contents);

pub(crate) enum Contents {
    Host(Vec<Bytes>),
    Card(Staged),
}

impl Courier {
    /// Whether sending early saves time later.
    pub fn has_far_to_go(&self) -> bool {
        self.0.is_some()
    }

    pub fn send(&self, parts: Vec<Bytes>) -> Result<Parcel> {
        Ok(Parcel(match &self.0 {
            Some(transit) => Contents::Card(transit.send(&parts)?),
            None => Contents::Host(parts),
        }))
    }
}

/// One part of a parcel, and the byte of a buffer where it is to start.
pub struct Delivery<'a> {
    pub parcel: &'a Parcel,
    pub part: usize,
    pub buffer: usize,
    pub at: usize,
}

impl Delivery<'_> {
    /// The bytes, where the parcel is for the host.
    pub fn bytes(&self) -> &[u8] {
        match &self.parcel.0 {
            Contents::Host(parts) => &parts[self.part],
            Contents::Card(_) => panic!("a parcel for a GPU is unpacked there"),
        }
    }
}
