//! Maths within a row, as a list of steps that each device compiles in its own way.

use serde::{Deserialize, Serialize};

use crate::{Words, WordsMut};

/// Values that one program can add up over rows. A GPU's block has shared memory for so many.
pub const MOST_SUMMARIES: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unary {
    Negate,
    /// It may give 0 below e⁻⁶⁰, so that no gradient is a denormal number.
    Exp,
    Ln,
    Sqrt,
    Tanh,
}

/// A comparison gives 1 or 0. `Min` and `Max` give their first operand unless the second beats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
    Less,
    Equal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    Sum,
    Max,
    /// The position of the largest in its group. Of equal ones, the first.
    ArgMax,
}

/// From values that each have some columns to another. Where widths matter, they say the rest.
///
/// Policy files hold these by their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maths {
    /// An `f32` with these bits.
    Constant(u32),
    /// Each column's number, modulo this.
    Counting(usize),
    Unary(Unary),
    Binary(Binary),
    /// The second where the first is not 0, and else the third.
    Select,
    /// One column from each group of consecutive ones.
    Reduce(Reduction),
    /// Each column several times.
    Repeat,
    /// The columns from this one on.
    Slice(usize),
    Join,
    /// Each group of columns is a matrix with so many rows and columns, and becomes its transpose.
    Transpose(usize, usize),
}

/// The column of its input that this column of a [`Maths::Transpose`] has.
pub fn transposed(column: usize, rows: usize, columns: usize) -> usize {
    let inside = column % (rows * columns);
    column - inside + inside % rows * columns + inside / rows
}

/// What is added up of a value over rows.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Totals {
    pub sum: f64,
    pub squares: f64,
    pub count: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Statistic {
    Mean,
    Variance,
    /// The root of the sum of squares.
    Norm,
}

impl Totals {
    pub const WORDS: usize = size_of::<Self>() / 4;

    pub fn get(self, statistic: Statistic) -> f32 {
        let mean = self.sum / self.count;
        match statistic {
            Statistic::Mean => mean as f32,
            Statistic::Variance => (self.squares / self.count - mean * mean).max(0.0) as f32,
            Statistic::Norm => self.squares.sqrt() as f32,
        }
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.squares += other.squares;
        self.count += other.count;
    }
}

/// Row `r` of a value starts at `offset + r × stride` in a call's buffer of this number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub buffer: usize,
    pub offset: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Maths(Maths),
    /// [`RowCall::share`].
    Share,
    /// This row. With a stride of 0, all rows read the same.
    Read(Place),
    /// The row whose number its input has, in a table of floats or of bytes.
    Look {
        buffer: usize,
        is_bytes: bool,
    },
    /// Of the `index`th [`Totals`] there.
    Statistic {
        buffer: usize,
        index: usize,
        statistic: Statistic,
    },
}

#[derive(Clone, Debug)]
pub struct Step {
    pub source: Source,
    /// Earlier steps.
    pub inputs: Vec<usize>,
    pub width: usize,
}

/// A row's writes come after all its reads.
#[derive(Clone, Debug, Default)]
pub struct RowProgram {
    pub steps: Vec<Step>,
    pub writes: Vec<(usize, Place)>,
    /// Steps of one column, which each have their [`Totals`].
    pub summaries: Vec<usize>,
}

pub struct RowCall<'c, 'a, K> {
    pub rows: usize,
    /// One over the rows of the whole mean, of which these may be a part.
    pub share: f32,
    /// The program numbers its buffers through these, and then on through `reads`.
    pub writes: &'c mut [WordsMut<'a, K>],
    pub reads: &'c [Words<'a, K>],
    /// One [`Totals`] for each summary.
    pub totals: WordsMut<'a, K>,
    /// Whether the totals are added to, or replaced.
    pub accumulate: bool,
    pub spare: WordsMut<'a, K>,
}

impl<K> RowCall<'_, '_, K> {
    #[inline(always)]
    pub(crate) fn buffer(&self, number: usize) -> Words<'_, K> {
        self.writes.get(number).map_or_else(|| self.reads[number - self.writes.len()], Words::shared)
    }
}
