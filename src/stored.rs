//! A policy that the user has named, and how far the code that it asks for is trusted.

use std::path::{Path, PathBuf};

use troupe_common::config::{Code, Config, Eval};
use troupe_common::error::Refusal;
use troupe_common::refuse;
use troupe_policy::Policies;
use troupe_runs::{Folder, open_policy, run_folder_of};

use crate::{Troupe, cli};

pub struct Stored {
    pub policies: Policies,
    pub file: PathBuf,
    /// Its run's, if it is still there.
    folder: Option<Folder>,
    /// Whether the user has said so.
    is_vouched_for: bool,
}

impl Stored {
    pub fn open(program: &Troupe, options: &cli::PolicyFile) -> Result<Self, Refusal> {
        let saved = options.at.map(|step| Folder(options.run.clone()).saved_at(step)).transpose()?;
        let (policies, file) = open_policy(saved.as_ref().unwrap_or(&options.run), &program.networks)?;
        let trained = Config::from_toml(&policies.first().config, "the policy's config").ok();
        let folder = trained.and_then(|trained| run_folder_of(&file, &trained));
        Ok(Self { policies, file, folder, is_vouched_for: options.trust })
    }

    pub fn is_trusted(&self) -> bool {
        self.is_vouched_for || self.folder.is_some()
    }

    /// What it was trained with, less any pickle that is not trusted.
    pub fn config(&self) -> Result<Config, Refusal> {
        let trained = Config::from_toml(&self.policies.first().config, "the policy's config")?;
        let code = match (&self.folder, &self.policies.first().network.settings.encoder) {
            _ if self.is_vouched_for => trained.code.clone(),
            // A file may have been put into the folder, whose own config is the one to trust.
            (Some(folder), _) => {
                let Config { code, eval, curriculum, .. } = folder.config()?;
                let eval = Eval { env_args: eval.env_args, wrappers: eval.wrappers, ..trained.eval };
                return Ok(Config { code, eval, curriculum, ..trained });
            }
            (None, Some(name)) => refuse!(
                "the policy file is outside its run's folder, and asks to run the encoder {name:?}\n  \
                 fix: if you trust the file, add --trust, or trust=True in Python"
            ),
            (None, None) => Code::default(),
        };
        Ok(Config { code, ..trained })
    }

    /// Where its code is, if that is not here. A file from elsewhere must not pick whose code counts as the user's.
    pub fn directory(&self, prefers_here: bool) -> Option<PathBuf> {
        let mut origin = self.policies.first().origin.clone();
        origin.settle(self.folder.as_ref().map_or(Path::new("."), |folder| &folder.0));
        origin.workplace(prefers_here).filter(|_| self.is_trusted())
    }
}
