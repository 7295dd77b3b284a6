//! What troupe knows of a user's PyTorch module, with none of its code run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use troupe_common::error::Refusal;
use troupe_common::origin::Details;
use troupe_common::{refuse, say};

use crate::Policy;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Encoder {
    /// Numbers in a row of its result.
    pub width: usize,
    /// The name and shape of each parameter, and then of each buffer. They start the flat vector.
    pub tensors: Vec<(String, Vec<usize>)>,
    /// As [`Details::code`]. A policy file has them in its origin.
    #[serde(default, skip_serializing)]
    pub code: BTreeMap<String, String>,
    /// What a new run's tensors start as, where the module has just been made for one.
    #[serde(skip)]
    pub initial: Vec<f32>,
}

impl Encoder {
    /// For a module that has just been made, to take a stored policy's weights.
    pub fn check_against(&self, policy: &Policy) -> Result<(), Refusal> {
        let lines = |encoder: &Self| -> Vec<String> {
            let tensors = encoder.tensors.iter().map(|(name, shape)| format!("`{name}` of shape {shape:?}"));
            tensors.chain([format!("a result of width {}", encoder.width)]).collect()
        };
        let stored = policy.network.encoder.as_ref().map(lines).unwrap_or_default();
        if let Some((now, then)) = lines(self).iter().zip(&stored).find(|(now, then)| now != then) {
            refuse!(
                "the encoder now has {now}, where the stored policy has {then}\n  \
                 fix: use the code and arguments that it was trained with, or start a new run"
            );
        }
        if let Some(files) =
            (Details { code: self.code.clone(), ..Details::default() }).changed_code(&policy.origin.details)
        {
            say::warning(format_args!("the encoder's code has changed since this policy was saved: {files}"));
        }
        Ok(())
    }
}
