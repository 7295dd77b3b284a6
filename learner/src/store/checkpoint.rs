//! The checkpoint's format: the line `troupe-checkpoint FORMAT SHA256`, then a safetensors file with that hash.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use troupe_common::error::Refusal;
use troupe_common::{refuse, say, sha256};
use troupe_policy::autograd::Blueprint;
use troupe_policy::{Policy, Scaling};

use crate::state::{Progress, State, Version};

const MAGIC: &str = "troupe-checkpoint";
const FORMAT: u32 = 1;

/// A file, and what is wrong with it.
type Damaged = (PathBuf, String);

pub struct Checkpoint {
    pub state: State,
    /// Adam's.
    pub moments: [Vec<f32>; 2],
}

impl Checkpoint {
    /// The first line and the rest. `policy` is the file of `state.policy`.
    fn encode(&self, policy: &[u8]) -> Result<(String, Vec<u8>)> {
        let (state, floats) = (&self.state, bytemuck::cast_slice::<f32, u8>);
        let mut parts = vec![("policy".into(), policy), ("running_returns".into(), floats(&state.running_returns))];
        parts.extend(self.moments.iter().enumerate().map(|(i, moment)| (format!("adam.{i}"), floats(moment))));
        parts.extend(state.snapshots.iter().enumerate().map(|(i, snapshot)| (format!("snapshot.{i}"), &snapshot[..])));
        for (age, Version { scaling, encoded, .. }) in state.versions.iter().rev().map(Arc::as_ref).enumerate() {
            let fields =
                [("weights", &encoded[..]), ("mean", floats(&scaling.mean)), ("scale", floats(&scaling.scale))];
            parts.extend(fields.map(|(field, bytes)| (format!("version.{age}.{field}"), bytes)));
        }
        let progress = serde_json::to_vec(&state.progress)?;
        parts.push(("progress".into(), &progress));
        let tensors =
            parts.into_iter().map(|(name, bytes)| Ok((name, TensorView::new(Dtype::U8, vec![bytes.len()], bytes)?)));
        let body = safetensors::serialize(tensors.collect::<Result<Vec<(String, _)>>>()?, None::<HashMap<_, _>>)?;
        Ok((format!("{MAGIC} {FORMAT} {}\n", sha256(&body)), body))
    }

    /// A [`Refusal`] for one that is whole but not for this program, and another error for a damaged one.
    fn decode(bytes: &[u8], blueprints: &[Blueprint]) -> Result<Self> {
        let (line, body) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let line = String::from_utf8_lossy(line);
        let [MAGIC, format, sum] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            anyhow::bail!("it does not start with a checkpoint's header")
        };
        ensure!(sum == sha256(body), "it does not match its checksum");
        if format.parse::<u32>()? != FORMAT {
            refuse!("it has format {format}, and this troupe reads format {FORMAT}\n  fix: upgrade troupe");
        }
        let tensors = SafeTensors::deserialize(body)?;
        let bytes = |name: &str| anyhow::Ok(tensors.tensor(name)?.data());
        let floats = |name: &str| bytes(name).map(bytemuck::pod_collect_to_vec::<u8, f32>);
        let progress: Progress = serde_json::from_slice(bytes("progress")?)?;
        // The checksum holds, so a policy that cannot be opened is whole, and must not be set aside.
        let policy = Policy::from_bytes(bytes("policy")?, blueprints).map_err(Refusal::of)?;
        let policy = Policy { step: Some(progress.steps), ..policy };
        let mut versions = std::collections::VecDeque::new();
        for age in 0..=progress.updates {
            let Ok(encoded) = bytes(&format!("version.{age}.weights")) else { break };
            let scaling = Scaling {
                mean: floats(&format!("version.{age}.mean"))?,
                scale: floats(&format!("version.{age}.scale"))?,
            };
            versions.push_front(Arc::new(Version {
                number: progress.updates - age,
                scaling,
                encoded: Bytes::copy_from_slice(encoded),
            }));
        }
        let snapshots = (0..).map_while(|i| bytes(&format!("snapshot.{i}")).ok()).map(Bytes::copy_from_slice).collect();
        let moments = [floats("adam.0")?, floats("adam.1")?];
        ensure!(
            !versions.is_empty() && moments.iter().all(|moment| moment.len() == policy.parameters.len()),
            "its parts do not fit each other"
        );
        Ok(Self {
            state: State { policy, progress, versions, running_returns: floats("running_returns")?, snapshots },
            moments,
        })
    }

    /// Writes it and `policy.safetensors`, and only then removes all but the newest `keep`.
    pub fn save(&self, folder: &Path, keep: usize) -> Result<()> {
        let (policy, directory) = (self.state.policy.to_bytes()?, folder.join("checkpoints"));
        let (line, body) = self.encode(&policy)?;
        fs::create_dir_all(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
        let updates = self.state.progress.updates;
        super::replace(&directory.join(name(updates)), &[line.as_bytes(), &body], true)?;
        super::replace(&folder.join("policy.safetensors"), &[&policy], true)?;
        let old = files(folder, "").into_iter().filter(|(number, _)| *number <= updates).skip(keep);
        old.chain(files(folder, ".partial"))
            .try_for_each(|(_, path)| fs::remove_file(path))
            .context("cannot remove an old checkpoint")
    }

    /// The newest that is whole, and the damaged ones that are newer.
    pub fn newest(folder: &Path, blueprints: &[Blueprint]) -> Result<(Option<Self>, Vec<Damaged>), Refusal> {
        let mut damaged = Vec::new();
        for (number, path) in files(folder, "") {
            let bytes = fs::read(&path).map_err(|error| Refusal(format!("cannot read {}: {error}", path.display())))?;
            match Self::decode(&bytes, blueprints) {
                // A user's copy of another.
                Ok(checkpoint) if checkpoint.state.progress.updates != number => {}
                Ok(checkpoint) => return Ok((Some(checkpoint), damaged)),
                Err(error) if error.is::<Refusal>() => refuse!("cannot resume from {}: {error}", path.display()),
                Err(error) => damaged.push((path, format!("{error:#}"))),
            }
        }
        if let Some((path, why)) = damaged.first() {
            refuse!(
                "every checkpoint is damaged; the newest is {}: {why}\n  fix: restore one, or start a new run with --init-from {} and another --out",
                path.display(),
                folder.display()
            );
        }
        Ok((None, damaged))
    }

    /// The newest that is whole. Damaged ones are renamed, or rotation would keep them in place of good ones.
    pub fn resume(folder: &Path, blueprints: &[Blueprint]) -> Result<Option<Self>> {
        let (checkpoint, damaged) = Self::newest(folder, blueprints)?;
        for (path, why) in damaged {
            say::warning(format_args!(
                "{} is damaged: {why}. It is set aside, and the checkpoint before it is used",
                path.display()
            ));
            fs::rename(&path, path.with_added_extension("damaged"))?;
        }
        Ok(checkpoint)
    }
}

fn name(updates: u64) -> String {
    format!("update-{updates:09}.ckpt")
}

/// Those that troupe named, with this added, and their updates. Newest first.
fn files(folder: &Path, ending: &str) -> Vec<(u64, PathBuf)> {
    let ours = |entry: fs::DirEntry| {
        let found = entry.file_name().into_string().ok()?;
        let updates = found.strip_prefix("update-")?.split('.').next()?.parse().ok()?;
        (found == name(updates) + ending && entry.path().is_file()).then(|| (updates, entry.path()))
    };
    let mut found: Vec<_> =
        fs::read_dir(folder.join("checkpoints")).into_iter().flatten().flatten().filter_map(ours).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
}

/// Opens a policy file, a checkpoint or the policy in a run's folder, and says which file that was.
pub fn open_policy(path: &Path, blueprints: &[Blueprint]) -> Result<(Policy, PathBuf), Refusal> {
    let file = if path.is_dir() { path.join("policy.safetensors") } else { path.into() };
    let read = || match fs::read(&file) {
        Ok(bytes) if bytes.starts_with(MAGIC.as_bytes()) => Ok(Checkpoint::decode(&bytes, blueprints)?.state.policy),
        Ok(bytes) => Policy::from_bytes(&bytes, blueprints),
        Err(error) => {
            let fix = match files(path, "").first() {
                Some((_, newest)) => format!("name the checkpoint {}", newest.display()),
                None if super::is_run_folder(path) => "wait for the run's first checkpoint".into(),
                None => "name a run's folder, a policy file or a checkpoint".into(),
            };
            anyhow::bail!("{error}\n  fix: {fix}")
        }
    };
    let policy = read().with_context(|| format!("cannot use the policy {}", file.display())).map_err(Refusal::of)?;
    Ok((policy, file))
}

#[cfg(test)]
mod tests {
    use troupe_common::config::Config;
    use troupe_common::seed::Rng;
    use troupe_common::space::{Space, Spaces};
    use troupe_policy::{Moments, Network};

    use super::*;

    fn encoded() -> (String, Vec<u8>) {
        let config = Config::from_toml("network.hidden = [2]\nenvs = 2", "").unwrap();
        let network = Arc::new(
            Network::new(
                &Spaces::new(Space::discrete(2), Space::discrete(2)),
                &config.network,
                Default::default(),
                &[],
            )
            .unwrap(),
        );
        let parameters = network.initial_parameters(0);
        let moments = [parameters.clone(), parameters.clone()];
        let policy = Policy {
            network,
            parameters,
            observations: Some(Moments::new(2)),
            returns: Moments::new(1),
            config: String::new(),
            score: None,
            origin: Default::default(),
            step: None,
        };
        Checkpoint { state: State::new(policy.clone(), &config), moments }.encode(&policy.to_bytes().unwrap()).unwrap()
    }

    #[test]
    fn a_cut_or_altered_checkpoint_is_an_error() {
        let ((line, body), mut rng) = (encoded(), Rng(1));
        let whole = [line.as_bytes(), &body].concat();
        assert_eq!(Checkpoint::decode(&whole, &[]).unwrap().state.snapshots.len(), 2);
        for _ in 0..1000 {
            let (mut altered, at) = (whole.clone(), rng.below(whole.len()));
            altered[at] ^= 0x40;
            assert!(
                Checkpoint::decode(&altered, &[]).is_err() && Checkpoint::decode(&whole[..at], &[]).is_err(),
                "byte {at}"
            );
        }
    }

    #[test]
    fn an_altered_body_under_a_matching_checksum_is_refused_or_consistent() {
        let ((_, body), mut rng) = (encoded(), Rng(2));
        for _ in 0..3000 {
            let mut altered = body.clone();
            altered[rng.below(body.len())] = b"0123456789\"{}[],:x\0\xff"[rng.below(20)];
            let whole = [format!("{MAGIC} {FORMAT} {}\n", sha256(&altered)).as_bytes(), &altered].concat();
            if let Ok(Checkpoint { state, moments }) = Checkpoint::decode(&whole, &[]) {
                assert_eq!([state.policy.parameters.len(), moments[1].len()], [state.policy.network.len(); 2]);
            }
        }
    }
}
