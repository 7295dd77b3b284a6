//! What an algorithm keeps in a checkpoint, by name.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use bytes::Bytes;

/// Bytes that never change, so that checkpoints can share them with each other and with the run.
pub struct Block {
    pub bytes: Vec<u8>,
    sum: OnceLock<String>,
}

impl Block {
    pub fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { bytes, sum: OnceLock::new() })
    }

    /// It is worked out once, by the first thread that wants it.
    pub fn sum(&self) -> &str {
        self.sum.get_or_init(|| crate::sha256(&self.bytes))
    }
}

#[derive(Clone, Default)]
pub struct Parts {
    pub named: BTreeMap<String, Bytes>,
    pub blocks: BTreeMap<String, Vec<Arc<Block>>>,
}

impl Parts {
    pub fn put(&mut self, name: impl Into<String>, bytes: impl Into<Bytes>) {
        self.named.insert(name.into(), bytes.into());
    }

    pub fn put_floats(&mut self, name: impl Into<String>, floats: &[f32]) {
        self.put(name, Bytes::copy_from_slice(bytemuck::cast_slice(floats)));
    }

    /// Takes in another's, with this before each name.
    pub fn nest(&mut self, prefix: &str, inner: Self) {
        self.named.extend(inner.named.into_iter().map(|(name, bytes)| (format!("{prefix}{name}"), bytes)));
        self.blocks.extend(inner.blocks.into_iter().map(|(name, blocks)| (format!("{prefix}{name}"), blocks)));
    }

    /// What [`Parts::nest`] took in.
    pub fn nested(&self, prefix: &str) -> Self {
        fn own<T: Clone>(all: &BTreeMap<String, T>, prefix: &str) -> BTreeMap<String, T> {
            all.iter().filter_map(|(name, part)| Some((name.strip_prefix(prefix)?.into(), part.clone()))).collect()
        }
        Self { named: own(&self.named, prefix), blocks: own(&self.blocks, prefix) }
    }

    pub fn take(&mut self, name: &str) -> Result<Bytes> {
        self.named.remove(name).with_context(|| format!("it has no `{name}`"))
    }

    pub fn floats(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let bytes = self.named.get(name).filter(|bytes| bytes.len() == 4 * len);
        Ok(bytemuck::pod_collect_to_vec(
            bytes.with_context(|| format!("the checkpoint has no `{name}` of {len} numbers"))?,
        ))
    }
}
