//! Muon's step, on candle's tensors.

use candle_core::{Device, Result, Tensor};
use troupe_kernels::optimisers::{AdamStep, MuonMatrix, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS};

pub(super) fn step(
    step: AdamStep,
    shape @ MuonMatrix { rows, cols }: MuonMatrix,
    gradient: &[f32],
    momentum: &mut [f32],
    weights: &mut [f32],
) -> Result<()> {
    if step.is_taken == 0.0 {
        return Ok(());
    }
    let nesterov = momentum.iter_mut().zip(gradient).map(|(momentum, gradient)| {
        let gradient = step.gradient_scale * gradient;
        *momentum += (1.0 - step.beta1) * (gradient - *momentum);
        gradient + step.beta1 * (*momentum - gradient)
    });
    let widened = |matrix: Tensor| if rows > cols { matrix.t()?.contiguous() } else { Ok(matrix) };
    let x = widened(Tensor::from_iter(nesterov, &Device::Cpu)?.reshape((rows, cols))?)?;
    let mut x = x.broadcast_div(&x.sqr()?.sum_all()?.sqrt()?.maximum(MuonMatrix::LEAST_NORM)?)?;
    let [a, b, c] = NEWTON_SCHULZ.map(f64::from);
    for _ in 0..NEWTON_SCHULZ_STEPS {
        let gram = x.matmul(&x.t()?)?;
        x = ((&x * a)? + ((&gram * b)? + (gram.matmul(&gram)? * c)?)?.matmul(&x)?)?;
    }
    for (weight, x) in weights.iter_mut().zip(widened(x)?.flatten_all()?.to_vec1::<f32>()?) {
        *weight = step.decay * *weight - step.rate * shape.rate_factor() * x;
    }
    Ok(())
}
