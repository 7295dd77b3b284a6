//! Writing formulas. A number, or a value of one column, stands for the same in every column.

use std::ops::Range;

use troupe_kernels::rows::{Binary, Maths, Reduction, Unary};
use troupe_kernels::{Activation, Affine, Convolution, Picture, Recurrence};

use crate::node::Op;
use crate::{Column, Normaliser, Parameters, Var};

impl From<f32> for Var {
    fn from(number: f32) -> Self {
        Self::maths(Maths::Constant(number.to_bits()), &[], 1)
    }
}

/// A setting, as the config has it.
impl From<f64> for Var {
    fn from(number: f64) -> Self {
        (number as f32).into()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $binary:ident;)*) => {$(
        impl<T: Into<Var>> std::ops::$trait<T> for Var {
            type Output = Var;

            fn $method(self, other: T) -> Var {
                self.binary(Binary::$binary, other.into())
            }
        }

        impl std::ops::$trait<Var> for f64 {
            type Output = Var;

            fn $method(self, other: Var) -> Var {
                Var::from(self).binary(Binary::$binary, other)
            }
        }
    )*};
}

operators!(Add add Add; Sub sub Subtract; Mul mul Multiply; Div div Divide;);

impl std::ops::Neg for Var {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Negate)
    }
}

/// Maths within a row.
impl Var {
    fn maths(maths: Maths, inputs: &[Self], width: usize) -> Self {
        Self::new(Op::Maths(maths), inputs, width)
    }

    fn elementwise<const N: usize>(maths: Maths, inputs: [Self; N]) -> Self {
        let width = inputs.iter().map(|input| input.width()).max().unwrap_or(1);
        let widened = inputs.map(|input| if input.width() == 1 { input.repeat(width) } else { input });
        assert!(widened.iter().all(|input| input.width() == width), "{maths:?} of values whose widths differ");
        Self::maths(maths, &widened, width)
    }

    fn unary(self, unary: Unary) -> Self {
        Self::elementwise(Maths::Unary(unary), [self])
    }

    fn binary(self, binary: Binary, other: Self) -> Self {
        Self::elementwise(Maths::Binary(binary), [self, other])
    }

    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    pub fn ln(self) -> Self {
        self.unary(Unary::Ln)
    }

    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn abs(self) -> Self {
        self.max(-self)
    }

    /// Where both are equal, the gradient goes to `self`.
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.binary(Binary::Min, other.into())
    }

    /// Where both are equal, the gradient goes to `self`.
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.binary(Binary::Max, other.into())
    }

    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    /// 1 where it holds, and else 0, as for all comparisons.
    pub fn is_below(self, other: impl Into<Self>) -> Self {
        self.binary(Binary::Less, other.into())
    }

    pub fn is_above(self, other: impl Into<Self>) -> Self {
        other.into().is_below(self)
    }

    pub fn equals(self, other: impl Into<Self>) -> Self {
        self.binary(Binary::Equal, other.into())
    }

    pub fn is_finite(self) -> Self {
        self.abs().is_below(f32::INFINITY)
    }

    /// `yes` where this is not 0, and else `no`.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::elementwise(Maths::Select, [self, yes.into(), no.into()])
    }

    /// The same value, through which no gradient flows.
    pub fn detach(self) -> Self {
        Self::new(Op::Detach, &[self], self.width())
    }

    fn reduce(self, reduction: Reduction, group: usize) -> Self {
        assert!(self.width().is_multiple_of(group));
        Self::maths(Maths::Reduce(reduction), &[self], self.width() / group)
    }

    /// The sum of its columns.
    pub fn sum(self) -> Self {
        self.sums(self.width())
    }

    /// The sum of each group of so many consecutive columns.
    pub fn sums(self, group: usize) -> Self {
        if group == 1 { self } else { self.reduce(Reduction::Sum, group) }
    }

    /// The largest of each group. Equal ones share its gradient.
    pub fn maxima(self, group: usize) -> Self {
        self.reduce(Reduction::Max, group)
    }

    /// The position of the largest in each group. Of equal ones, the first.
    pub fn argmax(self, group: usize) -> Self {
        self.reduce(Reduction::ArgMax, group)
    }

    /// Each column so many times: `a b` becomes `a a b b`.
    pub fn repeat(self, times: usize) -> Self {
        if times == 1 { self } else { Self::maths(Maths::Repeat, &[self], self.width() * times) }
    }

    /// For each column, a group of `n` with a 1 at the position that it names.
    pub fn one_hot(self, n: usize) -> Self {
        self.repeat(n).equals(Self::maths(Maths::Counting(n), &[], self.width() * n))
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.width());
        if range.len() == self.width() { self } else { Self::maths(Maths::Slice(range.start), &[self], range.len()) }
    }

    /// Takes each group of `rows × columns` columns as a matrix, and transposes it.
    pub fn transposed(self, rows: usize, columns: usize) -> Self {
        assert!(self.width().is_multiple_of(rows * columns));
        if rows.min(columns) == 1 { self } else { Self::maths(Maths::Transpose(rows, columns), &[self], self.width()) }
    }

    /// All its columns so many times: `a b` becomes `a b a b`.
    pub fn tile(self, times: usize) -> Self {
        self.repeat(times).transposed(self.width(), times)
    }

    /// 0, 1, 2 and so on, in so many columns.
    pub fn counting(width: usize) -> Self {
        Self::maths(Maths::Counting(width), &[], width)
    }

    pub fn join(parts: &[Self]) -> Self {
        Self::joined(Op::Maths(Maths::Join), parts)
    }

    fn joined(op: Op, parts: &[Self]) -> Self {
        match parts {
            [only] => *only,
            _ => Self::new(op, parts, parts.iter().map(|part| part.width()).sum()),
        }
    }

    /// `sum[t] = self[t] + factor[t] × sum[t + 1]` along each sequence, with 0 after its end. It has no gradient.
    pub fn discounted_sum(self, factor: Self) -> Self {
        assert_eq!([self.width(), factor.width()], [1; 2]);
        Self::new(Op::Scan, &[self, factor], 1)
    }
}

/// Layers.
impl Var {
    /// As [`Var::join`], for wide values that a layer is to read.
    pub fn side_by_side(parts: &[Self]) -> Self {
        Self::joined(Op::SideBySide, parts)
    }

    pub fn dense(self, parameters: Parameters, layer: Affine, activation: Activation) -> Self {
        assert_eq!(self.width(), layer.inputs);
        Self::new(Op::Dense { parameters, layer, activation }, &[self], layer.outputs)
    }

    /// Its input is an image or another convolution's result.
    pub fn convolve(self, parameters: Parameters, convolution: Convolution) -> Self {
        assert_eq!(self.width(), convolution.window.image_len());
        Self::new(Op::Convolution { parameters, convolution }, &[self], convolution.map_len())
    }

    /// Takes this as the input's share of each gate, and gives each step's output and its whole state after it.
    ///
    /// A sequence starts from the `first` of its first row, and its state is multiplied by `keep` after each step.
    pub fn recur(self, parameters: Parameters, core: Recurrence, keep: Self, first: Self) -> (Self, Self) {
        assert_eq!([self.width(), keep.width(), first.width()], [core.gate_width(), 1, core.state_width()]);
        let output = Self::new(Op::Recurrence { parameters, core }, &[self, keep, first], core.size());
        (output, Self::new(Op::State, &[output], core.state_width()))
    }

    /// The result of the user's network that the engine was given.
    pub fn custom(parameters: Parameters, inputs: &[Self], width: usize) -> Self {
        Self::new(Op::Custom(parameters), inputs, width)
    }
}

/// For each row of a pass, the number of a row in the engine's columns.
#[derive(Clone, Copy)]
pub struct Rows(Var);

impl Rows {
    /// Those that the task was given.
    pub fn listed() -> Self {
        Self(Var::new(Op::Listed, &[], 1))
    }

    pub fn get(self, column: Column) -> Var {
        Var::new(Op::Look(column), &[self.0], column.width)
    }

    /// The rows that a column of `u32`s names for these.
    pub fn follow(self, links: Column) -> Self {
        assert!(links.width == 1 && !links.is_bytes);
        Self(self.get(links))
    }

    /// As [`Rows::get`], for a wide value that a layer is to read.
    pub fn gather(self, column: Column, range: Range<usize>, normaliser: Option<Normaliser>) -> Var {
        assert!(range.end <= column.width && !column.is_bytes);
        Var::new(Op::Gather { column, start: range.start, normaliser }, &[self.0], range.len())
    }

    /// The images for a convolution. Each row of `stacks` has the `u32` numbers of an image's rows in `frames`.
    pub fn image(self, picture: Picture, frames: Column, stacks: Column) -> Var {
        assert!(frames.is_bytes && [frames.width, stacks.width] == [picture.frame_len(), picture.planes]);
        Var::new(Op::Frames { picture, frames, stacks }, &[self.0], picture.image_len())
    }
}
