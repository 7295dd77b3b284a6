//! What an algorithm keeps in a checkpoint, by name.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Bytes;

#[derive(Clone, Default)]
pub struct Parts(pub BTreeMap<String, Bytes>);

impl Parts {
    pub fn put(&mut self, name: impl Into<String>, bytes: impl Into<Bytes>) {
        self.0.insert(name.into(), bytes.into());
    }

    pub fn put_floats(&mut self, name: impl Into<String>, floats: &[f32]) {
        self.put(name, Bytes::copy_from_slice(bytemuck::cast_slice(floats)));
    }

    pub fn take(&mut self, name: &str) -> Result<Bytes> {
        self.0.remove(name).with_context(|| format!("it has no `{name}`"))
    }

    pub fn floats(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let bytes = self.0.get(name).filter(|bytes| bytes.len() == 4 * len);
        Ok(bytemuck::pod_collect_to_vec(
            bytes.with_context(|| format!("the checkpoint has no `{name}` of {len} numbers"))?,
        ))
    }
}
