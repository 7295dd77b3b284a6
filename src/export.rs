//! Handing a trained policy to other programs: `troupe export`, and the description that `troupe.load` asks for.

use std::io::Write;

use anyhow::Result;
use troupe_common::{refuse, say};
use troupe_runs::is_policy_name;

use crate::stored::Stored;
use crate::torch::{Processor, Torch, encoder_request};
use crate::{Troupe, cli};

pub fn main(program: &Troupe, options: &cli::Export) -> Result<u8> {
    let stored = Stored::open(program, &options.policy.file)?;
    let policy = stored.policies.pick(options.policy.policy.as_deref())?;
    if is_policy_name(&options.onnx) {
        refuse!(
            "{} has the name of a policy file, and could overwrite one\n  fix: end it in .onnx",
            options.onnx.display()
        );
    }
    let mut model = policy.to_onnx(options.int64)?;
    if policy.network.encoder.is_some() {
        let torch = Torch::new(options.python.resolve(), Processor::ONE_CORE, false);
        torch.revive(policy, &stored.config()?, stored.directory(false).as_deref())?;
        model = torch.splice(&model, policy)?;
    }
    crate::output::write(&options.onnx, &model)?;
    say::result(format_args!("wrote {}: {}", options.onnx.display(), policy.network.spaces.without_state())).map(|()| 0)
}

/// Prints a line of JSON, and then the flat parameters.
pub fn describe(program: &Troupe, options: &cli::OnePolicy) -> Result<u8> {
    let stored = Stored::open(program, &options.file)?;
    let (policy, config) = (stored.policies.pick(options.policy.as_deref())?, stored.config()?);
    let network = &policy.network;
    if let Some(name) = &network.settings.custom {
        refuse!("the network `{name}` is a Rust program's own, which Python cannot run\n  fix: use troupe.evaluate");
    }
    let reward_scale = if config.normalize.rewards { policy.returns.scale(0, policy.origin.rules) } else { 1.0 };
    let mut description = policy.describe(reward_scale);
    if network.encoder.is_some() {
        let directory = stored.directory(false);
        description["encoder"] = encoder_request(&config, &network.spaces, policy.origin.rules, directory.as_deref());
    }
    say::result(description)?;
    let mut stdout = std::io::stdout();
    Ok(stdout.write_all(bytemuck::cast_slice(policy.parameters.get()?)).and_then(|()| stdout.flush()).map(|()| 0)?)
}
