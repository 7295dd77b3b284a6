//! What a step of Adam or of Muon is, on any device.

/// One step of Adam (Kingma and Ba, 2015). It is read from the device's memory, where a graph has worked it out.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct AdamStep {
    /// With 0, nothing changes.
    pub is_taken: f32,
    /// The gradient is multiplied by this first, to clip it.
    pub gradient_scale: f32,
    pub beta1: f32,
    pub beta2: f32,
    /// The learning rate over the first moment's bias correction.
    pub rate: f32,
    /// One over the root of the second moment's bias correction.
    pub root_correction: f32,
    pub epsilon: f32,
    /// The parameters are multiplied by this first, as in AdamW (Loshchilov and Hutter, 2019).
    pub decay: f32,
}

/// An unused weight's moments would decay into denormal numbers, which many CPUs are slow on.
#[inline(always)]
pub(crate) fn flushed(moment: f32) -> f32 {
    if moment.abs() < 1e-30 { 0.0 } else { moment }
}

impl AdamStep {
    /// The step on host memory.
    #[inline(always)]
    pub fn apply(self, gradient: &[f32], first: &mut [f32], second: &mut [f32], parameters: &mut [f32]) {
        if self.is_taken == 0.0 {
            return;
        }
        for ((parameter, gradient), (first, second)) in
            parameters.iter_mut().zip(gradient).zip(first.iter_mut().zip(second))
        {
            let gradient = gradient * self.gradient_scale;
            *first = flushed(self.beta1 * *first + (1.0 - self.beta1) * gradient);
            *second = flushed(self.beta2 * *second + (1.0 - self.beta2) * gradient * gradient);
            *parameter =
                self.decay * *parameter - self.rate * *first / (second.sqrt() * self.root_correction + self.epsilon);
        }
    }
}

/// Each step takes a singular value `s` to `a s + b s³ + c s⁵`, and so all of them towards 1 (Jordan et al., 2024).
pub const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
pub const NEWTON_SCHULZ_STEPS: usize = 5;

/// A matrix of weights that Muon trains: it steps along its Nesterov momentum, made nearly orthogonal.
///
/// Of an [`AdamStep`], Muon reads `is_taken`, `gradient_scale`, `rate`, `decay`, and `beta1` as its momentum.
#[derive(Clone, Copy, Debug)]
pub struct MuonMatrix {
    pub rows: usize,
    pub cols: usize,
}

impl MuonMatrix {
    /// A smaller momentum is not scaled up to a whole step.
    pub const LEAST_NORM: f32 = 1e-12;

    /// It makes a step about as large as Adam's at the same learning rate (Liu et al., 2025).
    pub fn rate_factor(self) -> f32 {
        0.2 * (self.rows.max(self.cols) as f32).sqrt()
    }

    /// Room for the matrix twice and for its Gram matrix twice, each aligned.
    pub(crate) fn spare_parts(self) -> [usize; 4] {
        let (whole, gram) = (self.rows * self.cols, self.rows.min(self.cols).pow(2));
        [whole, whole, gram, gram].map(|len| len.next_multiple_of(32))
    }

    pub fn spare_words(self) -> usize {
        self.spare_parts().iter().sum::<usize>() + crate::rows::Totals::WORDS
    }
}
