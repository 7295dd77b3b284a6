//! Your own network, written with candle-nn and trained by its autograd.
//!
//!     cargo build --release --example residual
//!     mpiexec -np 4 target/release/examples/residual train --set network.custom=residual --stop-at-return 475

use troupe::candle_core::{Result, Tensor};
use troupe::candle_nn::{Linear, Module, VarBuilder, linear};
use troupe::{CustomNetwork, Sizes, Troupe};

const WIDTH: usize = 32;

struct Residual {
    input: Linear,
    block: Linear,
    policy: Linear,
    value: Linear,
}

impl Residual {
    /// troupe seeds, optimises, sends and saves whatever is taken from `variables`.
    fn new(sizes: &Sizes, variables: VarBuilder) -> Result<Self> {
        Ok(Self {
            input: linear(sizes.features, WIDTH, variables.pp("input"))?,
            block: linear(WIDTH, WIDTH, variables.pp("block"))?,
            policy: linear(WIDTH, sizes.policy, variables.pp("policy"))?,
            value: linear(WIDTH, 1, variables.pp("value"))?,
        })
    }
}

impl CustomNetwork for Residual {
    fn forward(&self, features: &Tensor, _images: &[Tensor]) -> Result<(Tensor, Tensor)> {
        let hidden = self.input.forward(features)?.tanh()?;
        let hidden = (&hidden + self.block.forward(&hidden)?.relu()?)?;
        // Small logits start the policy near uniform.
        Ok(((self.policy.forward(&hidden)? * 0.1)?, self.value.forward(&hidden)?))
    }
}

fn main() -> std::process::ExitCode {
    Troupe::new().network("residual", Residual::new).main()
}
