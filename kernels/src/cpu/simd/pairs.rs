//! Vectors whose every lane holds two bf16s. A product on them takes two steps of its sum at once, and adds in f32.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use super::Avx512;
use super::{Isa, Kind, Lanes, Portable, Vector, Vectorised};

/// Rounding is to the nearest, and to the even one of two. A denormal number becomes 0.
trait Bf16: Vector {
    /// Adds the products of the high halves, and then those of the low ones.
    fn dot_pairs(self, factor: Self, sum: Self) -> Self;
    /// Each two neighbouring lanes of this and then of `next`.
    fn pair_neighbours(self, next: Self) -> Self;
    /// Each lane of this with the same lane of `other`.
    fn pair_with(self, other: Self) -> Self;
}

/// Its [`Vector::dot`] reads each lane as a pair, and its [`Vector::zip`] makes pairs: of neighbours, and across the two.
#[derive(Clone, Copy)]
struct Paired<V>(V);

macro_rules! delegate {
    ($($name:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $name(self $(, $argument: Self)*) -> Self {
            Self(self.0.$name($($argument.0),*))
        }
    )*};
}

impl<V: Bf16> Lanes for Paired<V> {
    #[inline(always)]
    fn splat(x: f32) -> Self {
        Self(V::splat(x))
    }

    delegate!(plus(a); negated(); times(a); over(a); times_plus(a, b); at_least(a); at_most(a););
}

impl<V: Bf16> Vector for Paired<V> {
    const LANES: usize = V::LANES;
    const WIDE: bool = V::WIDE;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: the caller's promise is the same.
        Self(unsafe { V::load(from, lanes) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.store(to, lanes) }
    }

    delegate!(where_positive(a););

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.sum()
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        [Self(self.0.pair_neighbours(other.0)), Self(self.0.pair_with(other.0))]
    }

    #[inline(always)]
    fn dot(self, factor: Self, sum: Self) -> Self {
        Self(self.0.dot_pairs(factor.0, sum.0))
    }
}

impl Isa {
    /// Whether it has instructions for bf16. The portable set has a slow model of them, for tests.
    pub fn has_bf16(self) -> bool {
        self.name().ends_with("bf16")
    }

    pub fn can_round(self) -> bool {
        self.has_bf16() || self.0 == Kind::Portable
    }

    /// As [`Isa::run`], on vectors of pairs.
    pub(in crate::cpu) fn run_on_pairs(self, work: impl Vectorised) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16,avx2,fma")]
        fn avx512(work: impl Vectorised) {
            work.run::<Paired<Avx512>>();
        }
        #[cfg(target_arch = "x86_64")]
        if self.0 == Kind::Avx512Bf16 {
            // SAFETY: `available` made this value only after it detected these features.
            return unsafe { avx512(work) };
        }
        assert_eq!(self.0, Kind::Portable);
        work.run::<Paired<Portable>>();
    }
}

#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    let round = |x: f32| match x.to_bits() {
        bits if x.is_nan() => bits >> 16 | 0x40,
        bits if x.is_subnormal() => bits >> 16 & 0x8000,
        bits => (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
    };
    f32::from_bits(round(low) | round(high) << 16)
}

impl Bf16 for Portable {
    #[inline(always)]
    fn dot_pairs(self, factor: Self, sum: Self) -> Self {
        let low = |all: Self| Self(all.0.map(|pair| f32::from_bits(pair.to_bits() << 16)));
        let high = |all: Self| Self(all.0.map(|pair| f32::from_bits(pair.to_bits() & 0xffff_0000)));
        low(self).times_plus(low(factor), high(self).times_plus(high(factor), sum))
    }

    #[inline(always)]
    fn pair_neighbours(self, Self(b): Self) -> Self {
        let a = self.0;
        Self([pair(a[0], a[1]), pair(a[2], a[3]), pair(b[0], b[1]), pair(b[2], b[3])])
    }

    #[inline(always)]
    fn pair_with(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| pair(self.0[i], other.0[i])))
    }
}

#[cfg(target_arch = "x86_64")]
impl Bf16 for Avx512 {
    #[inline(always)]
    fn dot_pairs(self, factor: Self, sum: Self) -> Self {
        use std::mem::transmute;
        // SAFETY: only `run_on_pairs` reaches this, and any 64 bytes are either type.
        unsafe {
            Self(_mm512_dpbf16_ps(
                sum.0,
                transmute::<__m512, __m512bh>(factor.0),
                transmute::<__m512, __m512bh>(self.0),
            ))
        }
    }

    #[inline(always)]
    fn pair_neighbours(self, next: Self) -> Self {
        // SAFETY: as above.
        unsafe { Self(std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(next.0, self.0))) }
    }

    #[inline(always)]
    fn pair_with(self, other: Self) -> Self {
        let halves: [u16; 32] = std::array::from_fn(|i| (i / 2 + i % 2 * 16) as u16);
        // SAFETY: as above.
        unsafe {
            let (order, both) = (_mm512_loadu_si512(halves.as_ptr().cast()), self.pair_neighbours(other).0);
            Self(_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, _mm512_castps_si512(both))))
        }
    }
}
