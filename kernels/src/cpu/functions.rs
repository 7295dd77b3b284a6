//! `exp` and `ln` with no branch and no call, so that loops over them become vector instructions.
//!
//! Both reduce their argument by a power of two, and then sum a series.

/// The two parts of ln 2. The first has so few bits that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LOWEST: f32 = -60.0;
    const HIGHEST: f32 = 88.3;
    /// Adding this leaves a number rounded to a whole one, in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let held = if x < LOWEST { LOWEST } else { x };
    let rounded = held * std::f32::consts::LOG2_E + ROUNDER;
    let exponent = rounded - ROUNDER;
    let r = held - exponent * LN_2[0] - exponent * LN_2[1];
    let tail = [720.0, 120.0, 24.0, 6.0, 2.0].iter().fold(1.0 / 5040.0, |sum, factorial| sum * r + 1.0 / factorial);
    let result = (tail * r * r + r + 1.0) * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    let result = if x < LOWEST { 0.0 } else { result };
    if x > HIGHEST { f32::INFINITY } else { result }
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    // x = m × 2^exponent, with m between √½ and √2, and ln m = 2 artanh((m − 1) ÷ (m + 1)).
    let exponent = (x.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_sub((exponent << 23) as u32));
    let s = (m - 1.0) / (m + 1.0);
    let series = [7.0, 5.0, 3.0, 1.0].iter().fold(2.0 / 9.0, |sum, odd| sum * (s * s) + 2.0 / odd);
    let result = s * series + exponent as f32 * LN_2[1] + exponent as f32 * LN_2[0];
    let result = if x < f32::INFINITY { result } else { x };
    let result = if x == 0.0 { f32::NEG_INFINITY } else { result };
    if x < 0.0 { f32::NAN } else { result }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_are_within_a_few_roundings_and_keep_their_edges() {
        for x in (-59_000..88_000).map(|i| i as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "exp({x})");
            let exact = f64::from(x.exp()).ln();
            assert!((f64::from(ln(x.exp())) - exact).abs() <= 3e-7 * exact.abs(), "ln(exp({x}))");
        }
        assert_eq!([0.0, -1e20, f32::NEG_INFINITY, 100.0].map(exp), [1.0, 0.0, 0.0, f32::INFINITY]);
        assert_eq!([1.0, 0.0, f32::INFINITY].map(ln), [0.0, f32::NEG_INFINITY, f32::INFINITY]);
        assert!([exp(f32::NAN), ln(f32::NAN), ln(-1.0)].iter().all(|x| x.is_nan()));
    }
}
