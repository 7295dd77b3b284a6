//! Vectors of `f32`s for each instruction set, and the choice among those at run time.
#![allow(unsafe_code, reason = "vector instructions")]

mod pairs;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// An instruction set that this CPU has. Only [`Isa::available`] makes one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// Work that is written once for every vector type. `run` must be `#[inline(always)]`.
pub(super) trait Vectorised {
    fn run<V: Vector>(self);
}

impl Isa {
    /// The best first. The last is plain Rust, which the compiler turns into NEON or SSE.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            if is_x86_feature_detected!("avx512f") {
                let has_bf16 = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw");
                all.extend(has_bf16.then_some(Self(Kind::Avx512Bf16)));
                all.push(Self(Kind::Avx512));
            }
            all.push(Self(Kind::Avx2));
        }
        all.push(Self(Kind::Portable));
        all
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            Kind::Portable if cfg!(target_arch = "aarch64") => "neon",
            Kind::Portable => "portable",
        }
    }

    pub(super) fn run(self, work: impl Vectorised) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx2,fma")]
        fn avx512(work: impl Vectorised) {
            work.run::<Avx512>();
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn avx2(work: impl Vectorised) {
            work.run::<Avx2>();
        }
        match self.0 {
            // SAFETY: `available` made this value only after it detected these features.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 | Kind::Avx512Bf16 => unsafe { avx512(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2(work) },
            Kind::Portable => work.run::<Portable>(),
        }
    }

    /// Its [`Vector::PANEL`].
    pub(super) fn panel(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 | Kind::Avx512Bf16 => Avx512::PANEL,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => Avx2::PANEL,
            Kind::Portable => Portable::PANEL,
        }
    }

    /// Runs plain loops, compiled for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn loops(self, loops: impl FnOnce()) {
        struct Loops<F>(F);
        impl<F: FnOnce()> Vectorised for Loops<F> {
            #[inline(always)]
            fn run<V: Vector>(self) {
                (self.0)();
            }
        }
        self.run(Loops(loops));
    }
}

/// Asks for `len` floats to be brought into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn prefetch(from: *const f32, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..len.div_ceil(16) {
        // SAFETY: a prefetch reads nothing, and ignores an address that is not mapped.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(16 * line).cast()) }
    }
}

/// Arithmetic on one `f32` or on a vector of them.
pub(super) trait Lanes: Copy {
    fn splat(x: f32) -> Self;
    fn plus(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    /// `self × factor + addend`.
    fn times_plus(self, factor: Self, addend: Self) -> Self;
    /// A NaN stays one, here and in `at_most`, so that it reaches the loss and stops the run.
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;

    /// The order-[9/8] Padé approximant, clamped where it reaches ±1: within 7e-6 of `tanh`, and
    /// within 4e-7 below |x| = 4.
    #[inline(always)]
    fn tanh(self) -> Self {
        const EDGE: f32 = 6.297;
        const SCALE: f32 = 34_459_425.0;
        let x = self.at_least(Self::splat(-EDGE)).at_most(Self::splat(EDGE));
        let square = x.times(x);
        let (mut above, mut below) = (Self::splat(1.0 / SCALE), Self::splat(45.0 / SCALE));
        for (a, b) in [(990.0, 13_860.0), (135_135.0, 945_945.0), (4_729_725.0, 16_216_200.0), (SCALE, SCALE)] {
            above = above.times_plus(square, Self::splat(a / SCALE));
            below = below.times_plus(square, Self::splat(b / SCALE));
        }
        x.times(above).over(below)
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        let half = Self::splat(0.5);
        self.times(half).tanh().times_plus(half, half)
    }
}

/// The types behind this trait are private to this file, and reach other code only through
/// [`Isa::run`]. That is what makes their methods safe to call.
pub(super) trait Vector: Lanes {
    const LANES: usize;
    /// Whether there are registers for a tile four vectors wide.
    const WIDE: bool;
    /// Columns in the widest tile.
    const PANEL: usize = Self::LANES * if Self::WIDE { 4 } else { 2 };

    /// # Safety
    /// `from` must be readable for `lanes` floats, and `lanes` at most `LANES`. The rest are zero.
    unsafe fn load(from: *const f32, lanes: usize) -> Self;
    /// # Safety
    /// `to` must be writable for `lanes` floats, and `lanes` at most `LANES`.
    unsafe fn store(self, to: *mut f32, lanes: usize);
    /// Zero wherever `gate` is not positive.
    fn where_positive(self, gate: Self) -> Self;
    fn sum(self) -> f32;
    /// The lanes of both in turn.
    fn zip(self, other: Self) -> [Self; 2];

    /// One step of a matrix product.
    #[inline(always)]
    fn dot(self, factor: Self, sum: Self) -> Self {
        self.times_plus(factor, sum)
    }
}

/// Of the square that the first [`Vector::LANES`] vectors make.
#[inline(always)]
pub(super) fn transpose<V: Vector>(mut square: [V; 16]) -> [V; 16] {
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for i in 0..V::LANES / 2 {
            [square[2 * i], square[2 * i + 1]] = before[i].zip(before[i + V::LANES / 2]);
        }
    }
    square
}

/// Implements [`Lanes`] from one expression for each method.
macro_rules! lanes {
    ($type:ty; $($name:ident($($argument:ident),*) => $body:expr;)* @splat $splat:expr) => {
        #[allow(unused_unsafe)]
        impl Lanes for $type {
            #[inline(always)]
            fn splat(x: f32) -> Self {
                // SAFETY: see `Vector`.
                unsafe { $splat(x) }
            }
            $(lanes!(@method $name($($argument),*) => $body);)*
        }
    };
    (@method $name:ident($first:ident $(, $rest:ident)*) => $body:expr) => {
        #[inline(always)]
        fn $name(self $(, $rest: Self)*) -> Self {
            let $first = self;
            // SAFETY: see `Vector`.
            unsafe { $body }
        }
    };
}

lanes!(f32;
    plus(a, b) => a + b;
    negated(a) => -a;
    times(a, b) => a * b;
    over(a, b) => a / b;
    times_plus(a, b, c) => if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c };
    at_least(a, floor) => if a < floor { floor } else { a };
    at_most(a, ceiling) => if a > ceiling { ceiling } else { a };
    @splat std::convert::identity
);

#[derive(Clone, Copy)]
struct Portable([f32; 4]);

macro_rules! each_lane {
    ($method:ident, $first:ident $(, $rest:ident)*) => {
        Portable(std::array::from_fn(|i| $first.0[i].$method($($rest.0[i]),*)))
    };
}

lanes!(Portable;
    plus(a, b) => each_lane!(plus, a, b);
    negated(a) => each_lane!(negated, a);
    times(a, b) => each_lane!(times, a, b);
    over(a, b) => each_lane!(over, a, b);
    times_plus(a, b, c) => each_lane!(times_plus, a, b, c);
    at_least(a, b) => each_lane!(at_least, a, b);
    at_most(a, b) => each_lane!(at_most, a, b);
    @splat |x| Portable([x; 4])
);

impl Vector for Portable {
    const LANES: usize = 4;
    const WIDE: bool = cfg!(target_arch = "aarch64");

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: only the first `lanes` floats are read.
        Self(std::array::from_fn(|i| if i < lanes { unsafe { *from.add(i) } } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: only the first `lanes` floats are written.
        unsafe { to.copy_from_nonoverlapping(self.0.as_ptr(), lanes) }
    }

    #[inline(always)]
    fn where_positive(self, gate: Self) -> Self {
        Self(std::array::from_fn(|i| if gate.0[i] > 0.0 { self.0[i] } else { 0.0 }))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn zip(self, Self(b): Self) -> [Self; 2] {
        let a = self.0;
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Avx2(__m256);

#[cfg(target_arch = "x86_64")]
lanes!(Avx2;
    plus(a, b) => Avx2(_mm256_add_ps(a.0, b.0));
    negated(a) => Avx2(_mm256_sub_ps(Self::splat(-0.0).0, a.0));
    times(a, b) => Avx2(_mm256_mul_ps(a.0, b.0));
    over(a, b) => Avx2(_mm256_div_ps(a.0, b.0));
    times_plus(a, b, c) => Avx2(_mm256_fmadd_ps(a.0, b.0, c.0));
    at_least(a, floor) => Avx2(_mm256_max_ps(floor.0, a.0));
    at_most(a, ceiling) => Avx2(_mm256_min_ps(ceiling.0, a.0));
    @splat |x: f32| std::mem::transmute::<[f32; 8], Avx2>([x; 8])
);

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    #[inline(always)]
    fn mask(lanes: usize) -> __m256i {
        // SAFETY: see `Vector`.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Vector for Avx2 {
    const LANES: usize = 8;
    const WIDE: bool = false;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: a masked load touches only the first `lanes` floats.
        Self(unsafe { if lanes == 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, Self::mask(lanes)) } })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: a masked store touches only the first `lanes` floats.
        unsafe {
            if lanes == 8 { _mm256_storeu_ps(to, self.0) } else { _mm256_maskstore_ps(to, Self::mask(lanes), self.0) }
        }
    }

    #[inline(always)]
    fn where_positive(self, gate: Self) -> Self {
        // SAFETY: see `Vector`.
        Self(unsafe { _mm256_and_ps(self.0, _mm256_cmp_ps::<_CMP_GT_OQ>(gate.0, _mm256_setzero_ps())) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: see `Vector`.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        // SAFETY: see `Vector`.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Avx512(__m512);

#[cfg(target_arch = "x86_64")]
lanes!(Avx512;
    plus(a, b) => Avx512(_mm512_add_ps(a.0, b.0));
    negated(a) => Avx512(_mm512_sub_ps(Self::splat(-0.0).0, a.0));
    times(a, b) => Avx512(_mm512_mul_ps(a.0, b.0));
    over(a, b) => Avx512(_mm512_div_ps(a.0, b.0));
    times_plus(a, b, c) => Avx512(_mm512_fmadd_ps(a.0, b.0, c.0));
    at_least(a, floor) => Avx512(_mm512_max_ps(floor.0, a.0));
    at_most(a, ceiling) => Avx512(_mm512_min_ps(ceiling.0, a.0));
    @splat |x: f32| std::mem::transmute::<[f32; 16], Avx512>([x; 16])
);

#[cfg(target_arch = "x86_64")]
impl Vector for Avx512 {
    const LANES: usize = 16;
    const WIDE: bool = true;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: a masked load touches only the first `lanes` floats.
        Self(unsafe { _mm512_maskz_loadu_ps(((1u32 << lanes) - 1) as u16, from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: a masked store touches only the first `lanes` floats.
        unsafe { _mm512_mask_storeu_ps(to, ((1u32 << lanes) - 1) as u16, self.0) }
    }

    #[inline(always)]
    fn where_positive(self, gate: Self) -> Self {
        // SAFETY: see `Vector`.
        Self(unsafe { _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(gate.0, _mm512_setzero_ps()), self.0) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: see `Vector`.
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        // SAFETY: see `Vector`.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Lanes;

    #[test]
    fn tanh_is_as_close_as_its_comment_says() {
        for x in (-100_000..100_000).map(|i| i as f32 / 5000.0) {
            let (ours, exact) = (Lanes::tanh(x), f64::from(x).tanh());
            assert!((f64::from(ours) - exact).abs() < if x.abs() < 4.0 { 4e-7 } else { 7e-6 }, "{x}: {ours}");
        }
        assert!(Lanes::tanh(f32::NAN).is_nan());
    }
}
