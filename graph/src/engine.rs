//! What runs a plan, whatever computes it and on whichever device.

use anyhow::Result;
use troupe_kernels::{Courier, Later, Parcel};

use crate::{Column, Parameters, Scalar, Scalars, Task};

/// The sequences that a task runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Selection {
    /// So many, from this row on.
    Range { first: usize, count: usize },
    /// The next so many of the shuffle.
    Shuffled(usize),
    /// Those that the last task drew, which were so many.
    Again(usize),
}

impl Selection {
    pub fn first(count: usize) -> Self {
        Self::Range { first: 0, count }
    }

    pub(crate) fn count(self) -> usize {
        let (Self::Range { count, .. } | Self::Shuffled(count) | Self::Again(count)) = self;
        count
    }
}

/// The flat vectors that go with one [`Parameters`]. Only those that are trained have any but their values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vector {
    Values,
    Gradient,
    /// The first or the second of one of the Adams that train them.
    Moment {
        optimiser: usize,
        which: usize,
    },
}

/// One part of a parcel, and the row of a column where it is to start.
pub struct Delivery<'a> {
    pub parcel: &'a Parcel,
    pub part: usize,
    pub column: Column,
    pub row: usize,
}

impl<'a> Delivery<'a> {
    pub(crate) fn in_bytes(&self) -> troupe_kernels::Delivery<'a> {
        let at = self.row * self.column.row_bytes();
        troupe_kernels::Delivery { parcel: self.parcel, part: self.part, buffer: self.column.id, at }
    }
}

/// Holds a plan's columns, scalars and parameters, and runs its tasks. Only reading waits for a device.
pub trait Engine {
    /// Whether a row's results have the same bits whichever rows come with it.
    fn keeps_rows_apart(&self) -> bool;

    fn courier(&self) -> Courier;

    /// Makes room for so many rows. A column that has to grow becomes zeros.
    fn reserve(&mut self, column: Column, rows: usize) -> Result<()>;

    /// Replaces a column's first rows, and makes room for them if need be.
    fn write(&mut self, column: Column, bytes: &[u8]) -> Result<()>;

    /// The parcels must be from this engine's courier, and the columns must have room.
    fn unpack(&mut self, deliveries: &[Delivery]) -> Result<()>;

    /// Fills `to` from a column's first rows.
    fn read(&self, column: Column, to: &mut [f32]) -> Result<()>;

    fn write_scalars(&mut self, scalars: &Scalars);

    fn read_scalars(&self, scalars: &mut Scalars) -> Result<()>;

    /// A scalar's value, on a device that can give it with no waiting.
    fn peek(&self, scalar: Scalar) -> Option<f32>;

    fn load(&mut self, parameters: Parameters, vector: Vector, values: &[f32]) -> Result<()>;

    fn fetch(&self, parameters: Parameters, vector: Vector) -> Result<Later<Vec<f32>>>;

    /// Starts a shuffle of so many sequences. Once all have been drawn, they come again in another order.
    fn shuffle(&mut self, key: u64, sequences: usize);

    fn run(&mut self, task: Task, selection: Selection) -> Result<()>;
}
